"""The HTTP application: the APIs, health, metrics and the OpenAPI document."""

import functools
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from arriero import __version__
from arriero.api import adapter_routes, metrics, tokenize
from arriero.api.anthropic import routes as anthropic_routes
from arriero.api.http import pages
from arriero.api.http.bodies import openapi_body
from arriero.api.http.context import InFlight, RequestContext
from arriero.api.http.middleware import BodyLimits, RequestMiddleware
from arriero.api.openai import routes as openai_routes
from arriero.api.served_model import ServedModel
from arriero.api.tgi import routes as tgi_routes
from arriero.errors import UnavailableError

_APIS = (openai_routes, anthropic_routes, tgi_routes, tokenize, adapter_routes)
_operations = APIRouter(tags=["Operations"])


def _problem(model: ServedModel) -> str | None:
    try:
        model.check_available()
    except UnavailableError as error:
        return str(error)
    return None


@_operations.head("/health", include_in_schema=False)
@_operations.get("/ping", include_in_schema=False)
@_operations.get("/health")
async def health(request: Request) -> Response:
    """200 when a request would be served. 503 when draining, or the engine is dead or stuck."""
    if problem := _problem(RequestContext.of(request).model):
        body = {"error": "unhealthy", "error_type": "healthcheck", "reason": problem}
        return JSONResponse(body, 503)
    return Response()


@_operations.get("/", include_in_schema=False)
async def home(request: Request) -> Response:
    """A page for a browser, and /health for any other client. The status is the same."""
    if "text/html" in request.headers.get("accept", ""):
        model = RequestContext.of(request).model
        response: Response = pages.home_page(model, _problem(model))
    else:
        response = await health(request)
    response.headers["Vary"] = "Accept"
    return response


@_operations.get("/metrics")
async def prometheus_metrics(request: Request) -> Response:
    """Prometheus text."""
    return Response(
        RequestContext.of(request).model.metrics.render(), media_type=metrics.CONTENT_TYPE
    )


def create_app(
    model: ServedModel, in_flight: InFlight, limits: BodyLimits, cors_origins: Sequence[str]
) -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    routers = (*(api.router for api in _APIS), _operations)
    for router in routers:
        app.include_router(router)
    paths = {route.path for r in routers for route in r.routes if isinstance(route, Route)}

    @app.exception_handler(HTTPException)
    async def reject(request: Request, error: HTTPException) -> Response:
        return RequestContext.of(request).fail(error).response()

    app.add_middleware(RequestMiddleware, model, in_flight, limits, paths)
    app.add_middleware(
        CORSMiddleware, cors_origins, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"]
    )
    document = functools.cache(lambda: _document(app, model))  # It is slow, and needs no key.
    app.openapi = document  # type: ignore[method-assign]
    reference = functools.cache(lambda: pages.docs_page(document()))

    async def docs(request: Request) -> Response:
        return pages.html(reference())

    app.add_route("/docs", docs, include_in_schema=False)
    return app


def _document(app: FastAPI, model: ServedModel) -> dict[str, Any]:
    """The routes parse their own bodies, so their schemas are added here, when first asked for."""
    document = get_openapi(title="Arriero", version=__version__, routes=app.routes)
    components = document.setdefault("components", {})
    schemas = components.setdefault("schemas", {})
    for path, body_type in (item for api in _APIS for item in api.BODIES.items()):
        document["paths"][path]["post"]["requestBody"] = openapi_body(body_type, schemas)
    if model.api_keys:
        components["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"},
            "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        document["security"] = [{name: []} for name in components["securitySchemes"]]
    return document
