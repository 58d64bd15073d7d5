"""The gateway's routes, with admission, access logging and draining."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from arriero.net.budget import Budget
from arriero.net.log_text import unknown_path
from arriero_gateway import metrics, routes
from arriero_gateway.catalog import Catalog, StaticCatalog, Target
from arriero_gateway.errors import GatewayError
from arriero_gateway.hold_budget import HoldBudget
from arriero_gateway.proxy import Proxy
from arriero_gateway.request import models_request, read_request, stored_response_request
from arriero_gateway.response_writer import ClientDisconnectedError, ResponseWriter
from arriero_gateway.settings import Settings

logger = logging.getLogger(__name__)

_CLIENT_CLOSED_REQUEST = 499  # nginx's code, for the log and the metrics.
_SLOW_UPLOAD_SECONDS = 1
_POSTS = (*routes.GENERATION, *routes.POOLING)
_STORED = "/v1/responses/{response:resp_[A-Za-z0-9_-]+}"


class Gateway:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        self._buffers = Budget(settings.buffer_bytes)
        self._hold_budget = HoldBudget(settings)
        self._metrics = metrics.Metrics(catalog)
        self._deadlines: set[asyncio.Timeout] = set()  # One for each request in flight.
        self._draining = False
        self.app = web.Application(middlewares=[_api_errors])
        # With static upstreams, only a replica knows the model's name and whether it needs a key.
        models = self._proxy if isinstance(catalog, StaticCatalog) else self._models
        self.app.add_routes(
            [
                *(web.post(path, self._proxy) for path in _POSTS),
                *(web.post(routes.TEI_PREFIX + path, self._proxy) for path in routes.TEI_TASKS),
                web.get(_STORED, self._proxy, allow_head=False),
                web.delete(_STORED, self._proxy),
                web.get("/v1/models", models),
                web.get("/v1/models/{id:.+}", models),
                web.get("/health", self._health),
                web.get("/metrics", self._scrape),
            ]
        )

    async def drain(self) -> None:
        """Waits for the requests in flight. Those that outlast `drain_seconds` get an error."""
        self._draining = True
        logger.info("Draining %d requests.", len(self._deadlines))
        end = asyncio.get_running_loop().time() + self._settings.drain_seconds
        for deadline in self._deadlines:
            deadline.reschedule(end)
        for _ in range(20 * self._settings.drain_seconds + 20):
            if not self._deadlines:
                break
            await asyncio.sleep(0.05)

    async def _health(self, _: web.Request) -> web.Response:
        if self._draining:
            raise _shutting_down()
        return web.Response()

    async def _scrape(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=self._metrics.render(), headers=headers)

    async def _models(self, request: web.Request) -> web.Response:
        if name := request.match_info.get("id"):
            return web.json_response(_model_object(self._catalog.resolve(name)))
        entries = [
            _model_object(Target(model, adapter))
            for model in self._catalog.models()
            for adapter in (None, *model.adapters)
        ]
        return web.json_response({"object": "list", "data": entries})

    async def _proxy(self, request: web.Request) -> web.StreamResponse:
        started, writer = time.monotonic(), ResponseWriter(request)
        target, status = None, _CLIENT_CLOSED_REQUEST
        reason: str | None = "The client went away"
        try:
            with contextlib.suppress(ClientDisconnectedError), self._buffers.lease() as lease:
                try:
                    async with self._admitted():
                        if request.method == "POST":
                            proxied = await read_request(request, self._settings, lease)
                        elif "response" in request.match_info:
                            proxied = stored_response_request(request)
                        else:
                            proxied = models_request(request)
                        task = routes.TEI_TASKS.get(proxied.path)
                        target = self._catalog.resolve(proxied.model, task)
                        proxy = Proxy(
                            target, proxied, writer, lease, self._hold_budget, self._settings
                        )
                        response = await proxy.run()
                        if self._draining:
                            response.force_close()
                        await writer.finish(response, lease)
                    status, reason = response.status, proxy.reason_for(response)
                except GatewayError as error:
                    response = await writer.fail(error)
                    status, reason = error.status, error.reason
                if self._draining:
                    response.force_close()
                return response
            return writer.response
        except Exception as error:  # aiohttp logs its traceback.
            status, reason = 500, f"Internal error ({type(error).__name__})"
            raise
        finally:
            if target:
                target.model.statuses[status] += 1
            _log(request, status, reason, target, time.monotonic() - started)

    @contextlib.asynccontextmanager
    async def _admitted(self) -> AsyncIterator[None]:
        if self._draining:
            raise _shutting_down()
        full = len(self._deadlines) >= (limit := self._settings.max_concurrent_requests)
        if full and not self._buffers.revoke_upload(_SLOW_UPLOAD_SECONDS):
            raise GatewayError(429, f"The gateway has {limit} requests in flight; retry.")
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            raise _shutting_down() from None


def _model_object(target: Target) -> dict[str, object]:
    model = target.model
    entry = {"id": target.id, "object": "model", "created": model.created, "owned_by": "arriero"}
    return entry | {"parent": model.id if target.adapter else None}


def _shutting_down() -> GatewayError:
    return GatewayError(503, "The gateway is shutting down; retry.")


def _log(
    request: web.Request,
    status: int,
    reason: str | None,
    target: Target | None = None,
    seconds: float = 0,
) -> None:
    name, ending = target.id if target else "-", f": {reason}" if reason else ""
    path = _logged_path(request)
    logger.info("%s %s %s %d in %.2f s%s", request.method, path, name, status, seconds, ending)


def _logged_path(request: web.Request) -> str:
    """A route's parameters are left out, as an id may give access to a conversation."""
    if request.match_info.http_exception:
        token = request.headers.get("Authorization", "").rpartition(" ")[2]
        return unknown_path(request.path, token, request.headers.get("X-Api-Key"))
    if "response" in request.match_info:
        return "/v1/responses/ID"
    return "/v1/models" if "id" in request.match_info else routes.replica_path(request.path)


@web.middleware
async def _api_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except GatewayError as error:
        if request.path != "/health":  # Probes would repeat it all through a drain.
            _log(request, error.status, error.reason)
        return error.response(request.path)
    except web.HTTPClientError as error:
        _log(request, error.status, error.reason)
        known = f"POST {', '.join(_POSTS)}; GET and DELETE /v1/responses/ID; and GET /v1/models"
        rejection = GatewayError(error.status, f"{error.reason}: the gateway has {known}.")
        headers = {"Allow": error.headers["Allow"]} if error.status == 405 else None
        return rejection.response(request.path, headers)
