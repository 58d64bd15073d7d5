"""The HTTP application: the APIs, health, metrics and the OpenAPI document."""

import functools
from collections.abc import Sequence
from types import ModuleType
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
from arriero.api.http.base_context import BaseContext, InFlight
from arriero.api.http.bodies import openapi_body
from arriero.api.http.context import RequestContext
from arriero.api.http.middleware import BodyLimits, RequestMiddleware
from arriero.api.openai import routes as openai_routes
from arriero.api.pooling import embed_routes, info_routes, rerank_routes, token_routes
from arriero.api.pooling.context import PoolingContext
from arriero.api.pooling.errors import WrongTaskError
from arriero.api.routes_by_task import describe_task
from arriero.api.served_model import Served
from arriero.api.tgi import routes as tgi_routes
from arriero.errors import UnavailableError
from arriero.planning.facts import Task

_APIS: dict[Task, tuple[ModuleType, ...]] = {
    "generate": (openai_routes, anthropic_routes, tgi_routes, tokenize, adapter_routes),
    "embed": (embed_routes, info_routes, token_routes),
    "rerank": (rerank_routes, info_routes, token_routes),
}
"""Each module has a `router`, and the `BODIES` of its routes."""
_operations = APIRouter(tags=["Operations"])


def _problem(model: Served) -> str | None:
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
    if problem := _problem(BaseContext.of(request).model):
        body = {"error": "unhealthy", "error_type": "healthcheck", "reason": problem}
        return JSONResponse(body, 503)
    return Response()


@_operations.get("/", include_in_schema=False)
async def home(request: Request) -> Response:
    """A page for a browser, and /health for any other client. The status is the same."""
    if "text/html" in request.headers.get("accept", ""):
        model = BaseContext.of(request).model
        response: Response = pages.home_page(model, _problem(model))
    else:
        response = await health(request)
    response.headers["Vary"] = "Accept"
    return response


@_operations.get("/metrics")
async def prometheus_metrics(request: Request) -> Response:
    """Prometheus text."""
    return Response(BaseContext.of(request).model.metrics.render(), media_type=metrics.CONTENT_TYPE)


def _refusals(task: Task) -> APIRouter:
    """The routes of the other tasks, which say what to use instead."""

    async def refuse(request: Request) -> Response:
        raise WrongTaskError(f"This route is for another kind of model: {describe_task(task)}.")

    paths = {each: {path for api in apis for path in api.BODIES} for each, apis in _APIS.items()}
    router = APIRouter(include_in_schema=False)
    for path in sorted(set().union(*paths.values()) - paths[task]):
        router.post(path)(refuse)
    return router


def create_app(
    model: Served, in_flight: InFlight, limits: BodyLimits, cors_origins: Sequence[str]
) -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    routers = (*(api.router for api in _APIS[model.task]), _operations, _refusals(model.task))
    for router in routers:
        app.include_router(router)
    paths = {route.path for r in routers for route in r.routes if isinstance(route, Route)}

    @app.exception_handler(HTTPException)
    async def reject(request: Request, error: HTTPException) -> Response:
        return BaseContext.of(request).fail(error).response()

    context_type = RequestContext if model.task == "generate" else PoolingContext
    app.add_middleware(RequestMiddleware, model, context_type, in_flight, limits, paths)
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


def _document(app: FastAPI, model: Served) -> dict[str, Any]:
    """The routes parse their own bodies, so their schemas are added here, when first asked for."""
    document = get_openapi(title="Arriero", version=__version__, routes=app.routes)
    components = document.setdefault("components", {})
    schemas = components.setdefault("schemas", {})
    for path, body_type in (item for api in _APIS[model.task] for item in api.BODIES.items()):
        document["paths"][path]["post"]["requestBody"] = openapi_body(body_type, schemas)
    if model.api_keys:
        components["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"},
            "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        document["security"] = [{name: []} for name in components["securitySchemes"]]
    return document
