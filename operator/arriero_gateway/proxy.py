"""Forwards one request to a replica, and retries or resumes it on others if that replica fails."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from arriero.net.adapter_headers import FAILED, LOADING, MISSING, PHASE_HEADER, READY
from arriero.net.budget import Lease
from arriero_gateway import journal
from arriero_gateway.catalog import Target
from arriero_gateway.errors import GatewayError
from arriero_gateway.hold_budget import HoldBudget
from arriero_gateway.rejections import OUTDATED, Rejections
from arriero_gateway.request import ProxyRequest
from arriero_gateway.response_writer import KEEP_ALIVE_SECONDS, ResponseWriter, forwarded_headers
from arriero_gateway.settings import Settings

_MAX_UNAVAILABLE_ATTEMPTS = 32  # A replica may pass /health and still refuse every request.
_BUSY_PAUSE_SECONDS = 1
# Less than for a replica, as requests for an adapter that never loads would take others' room.
_ADAPTER_SECONDS = 60
_MAX_BUFFERED_BYTES = 1 << 20  # A longer response is forwarded as it arrives, and not retried.
_MIN_BUFFERED_BYTES = 1 << 16  # Takes its place while the buffers are full.


class _ReplicaUnavailableError(Exception):
    """The replica is down or draining, and has not accepted the request."""


class _ReplicaLostError(Exception):
    """The replica may have accepted the request, and will not finish it."""


class Proxy:
    def __init__(
        self,
        target: Target,
        request: ProxyRequest,
        writer: ResponseWriter,
        lease: Lease,
        hold_budget: HoldBudget,
        settings: Settings,
    ) -> None:
        self._target, self._model = target, target.model
        self._request, self._writer = request.to(target), writer
        self._lease, self._hold_budget, self._settings = lease, hold_budget, settings
        self._journal = journal.Journal()
        self._hold_seconds_left = float(settings.hold_seconds)
        self._adapter_deadline: float | None = None
        self._rejections = Rejections()
        self._reasons: dict[int, str] = {}  # By status, as any of the rejections may be returned.

    def reason_for(self, response: web.StreamResponse) -> str | None:
        """For the log, if `run` has returned a replica's error. Its message may quote a prompt."""
        return self._reasons.get(response.status)

    async def run(self) -> web.StreamResponse:
        replicas, losses, unavailable = self._model.replicas, 0, 0
        while unavailable < _MAX_UNAVAILABLE_ATTEMPTS:
            if not replicas.up:
                await self._hold()
            url = replicas.choose(
                self._request.key, self._rejections.urls, follow_up=self._request.follow_up
            )
            if url is None:
                if rejection := await self._on_all_rejected():
                    return rejection
                continue
            try:
                with replicas.track_request(url):
                    if response := await self._attempt(url):
                        return response
            except _ReplicaUnavailableError as error:
                unavailable += 1
                replicas.mark_unhealthy(url, str(error))
            except _ReplicaLostError as error:
                replicas.mark_unhealthy(url, str(error))
                # Retries are limited, as the request itself may be crashing the replicas.
                if (losses := losses + 1) > self._settings.max_retries:
                    raise _replica_lost("and no retries are left") from None
                if not self._journal.can_retry:
                    raise _replica_lost("which cannot be resumed") from None
                self._model.retries += 1
        raise GatewayError(
            503, f"No replica took the request in {_MAX_UNAVAILABLE_ATTEMPTS} tries; retry."
        )

    async def _hold(self) -> None:
        """Waits until the model has a replica that is up."""
        model, settings = self._model, self._settings
        if self._request.stored and not model.replicas.urls:
            message = f"{model.id} has no replica, and so no stored response; create it again."
            raise GatewayError(404, message)
        if not self._writer.started:
            await model.check_key(self._request.headers)
        reservation = self._reservation()
        deadline = time.monotonic() + self._hold_seconds_left
        model.check_replica_expected()
        with reservation, model.holding():
            while not model.replicas.up:
                if (left := deadline - time.monotonic()) <= 0:
                    waited = f"after {settings.hold_seconds} s"
                    raise GatewayError(503, f"No replica of {model.id} is ready {waited}; retry.")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(left, KEEP_ALIVE_SECONDS)):
                        await model.replicas.changed()
                model.check_replica_expected()
                await self._writer.keep_alive()
        self._hold_seconds_left = deadline - time.monotonic()

    def _reservation(self) -> contextlib.AbstractContextManager[None]:
        """Room to hold the request. A started stream has been admitted already."""
        if self._writer.started:
            return contextlib.nullcontext()
        if (held := self._model.held) >= self._settings.max_held:
            raise GatewayError(429, f"{held} requests already wait for {self._model.id}; retry.")
        return self._hold_budget.reserve(self._lease.size)

    async def _on_all_rejected(self) -> web.Response | None:
        """Returns a rejection. A started stream cannot get one, so it waits to retry."""
        rejections = self._rejections
        rejection, busy, phases = rejections.most_telling(), rejections.any_busy, rejections.phases
        rejections.clear()
        if not busy and await self._wait_for_adapter(phases):
            return None
        if not self._writer.started:
            return rejection
        if self._journal.discard_ticket():  # The ticket may not suit their model or limits.
            return None
        if not busy:
            raise _replica_lost(f"and the others refuse to go on (status {rejection.status})")
        if self._hold_seconds_left <= 0:
            raise _replica_lost(f"and the others have no room in {self._settings.hold_seconds} s")
        await self._pause()
        return None

    async def _wait_for_adapter(self, phases: set[str | None]) -> bool:
        """Pauses if a replica may soon have the adapter, and returns whether it did."""
        # Only in a cluster is a missing adapter known to be on its way.
        coming = {LOADING, MISSING, OUTDATED} if self._target.adapter else {LOADING}
        if phases.isdisjoint(coming):
            return False
        if self._adapter_deadline is None:
            seconds = min(_ADAPTER_SECONDS, self._hold_seconds_left)
            self._adapter_deadline = time.monotonic() + seconds
        if time.monotonic() >= self._adapter_deadline:
            if phases <= coming:
                raise _adapter_not_ready(self._target, outdated=phases == {OUTDATED})
            return False  # A replica has given a better reason.
        with self._reservation(), self._model.holding():  # A replica has checked the API key.
            await self._pause()
        return True

    async def _pause(self) -> None:
        self._hold_seconds_left -= _BUSY_PAUSE_SECONDS
        await self._writer.keep_alive()
        await asyncio.sleep(_BUSY_PAUSE_SECONDS)

    async def _attempt(self, url: str) -> web.StreamResponse | None:
        """Returns None if this replica rejects the request and another might accept it."""
        request = self._request
        try:
            async with self._timeout_if_stalled(url):
                upstream = await self._model.replicas.session.request(
                    request.method,
                    url + request.path,
                    data=request.body and self._journal.request(request.body),
                    headers=request.headers,
                    allow_redirects=False,
                )
            async with upstream:  # Closing it early frees the replica's slot.
                return await self._forward_response(url, upstream)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise _ReplicaUnavailableError("it takes no connection") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _ReplicaLostError(type(error).__name__) from None

    @contextlib.asynccontextmanager
    async def _timeout_if_stalled(self, url: str) -> AsyncIterator[None]:
        """Limits the wait for headers. A non-streamed request may wait while /health responds."""
        stall = self._settings.stall_seconds

        async def watch(deadline: asyncio.Timeout) -> None:
            alive = True
            while alive:
                await asyncio.sleep(stall)
                alive = not self._request.stream and bool(await self._model.replicas.health(url))
            deadline.reschedule(0)

        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                yield
            finally:
                watcher.cancel()

    async def _forward_response(
        self, url: str, upstream: aiohttp.ClientResponse
    ) -> web.StreamResponse | None:
        phase = upstream.headers.get(PHASE_HEADER)
        if upstream.ok and self._target.adapter and self._request.body and phase != READY:
            # Such a replica takes any name, so this is the base model's answer.
            refusal = _adapter_not_ready(self._target, outdated=True)
            self._rejections.add(url, refusal.response(self._request.path), OUTDATED)
            return None
        lack = phase if phase in (LOADING, FAILED, MISSING) else None
        if upstream.status == 503 and not lack:
            raise _ReplicaUnavailableError("it is unavailable")
        resumable = upstream.headers.get(journal.HEADER) == journal.VERSION
        if upstream.status == 200 and upstream.content_type == "text/event-stream":
            if resumable or not self._journal.delivered:
                return await self._stream(upstream, resumable)
            body = b""  # The replica ignored the resume field, and would repeat the answer.
        elif upstream.ok and not self._writer.started:
            return await self._forward_answer(upstream)
        else:
            body = await self._read(upstream, _MAX_BUFFERED_BYTES)
        response = web.Response(
            body=body, status=upstream.status, headers=forwarded_headers(upstream)
        )
        code = _error_code(body) if upstream.status >= 400 else None
        if upstream.status >= 400:
            self._note_failure(upstream, f"answered {code or upstream.reason}")
        # The replica lacks a stored response or, being of an older release, the route.
        is_miss = upstream.status == 404 or code == "previous_response_not_found"
        if upstream.status == 429 or is_miss or lack or self._writer.started:
            self._rejections.add(url, response, lack)
            return None
        return response if len(body) < _MAX_BUFFERED_BYTES else await self._relay(upstream, body)

    async def _forward_answer(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        """Buffers what there is room for, so that a short answer that breaks off is retried."""
        request_bytes, length = len(self._request.body or b""), upstream.content_length
        limit = _MAX_BUFFERED_BYTES if length is None else min(length + 1, _MAX_BUFFERED_BYTES)
        if not self._lease.resize(request_bytes + limit):
            limit = min(limit, _MIN_BUFFERED_BYTES)
            self._lease.force(request_bytes + limit)
        body = await self._read(upstream, limit)
        if len(body) == limit:
            return await self._relay(upstream, body)
        self._lease.force(request_bytes)  # The writer adds the response to the lease.
        return web.Response(body=body, status=upstream.status, headers=forwarded_headers(upstream))

    async def _read(self, upstream: aiohttp.ClientResponse, limit: int) -> bytes:
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                return await upstream.content.readexactly(limit)
        except asyncio.IncompleteReadError as end:
            return end.partial

    async def _relay(self, upstream: aiohttp.ClientResponse, body: bytes) -> web.StreamResponse:
        """Forwards `body` and then the rest, as fast as the client reads."""
        self._journal.delivered = True
        await self._writer.begin(upstream)
        while body:
            await self._writer.write(body)
            async with asyncio.timeout(self._settings.stall_seconds):
                body = await upstream.content.readany()
        return self._writer.response

    async def _stream(
        self, upstream: aiohttp.ClientResponse, resumable: bool
    ) -> web.StreamResponse:
        log, writer = self._journal, self._writer
        log.begin(resumable)
        await writer.begin(upstream)
        while not log.done:
            async with asyncio.timeout(self._settings.stall_seconds):
                data = await upstream.content.readany()
            if ready := log.feed(data):
                await writer.write(ready)
            else:  # The replica sends only comments while it buffers a tool call.
                await writer.keep_alive()
            if not data or log.handed_over:
                raise _ReplicaLostError("it ended a stream early")
            self._resize_lease()
        if log.failed:
            self._note_failure(upstream, "ended the stream with an error")
        # Read to the end of the body, or aiohttp will not reuse the connection.
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_BUSY_PAUSE_SECONDS):
                await upstream.content.readany()
        return writer.response

    def _note_failure(self, upstream: aiohttp.ClientResponse, what: str) -> None:
        self._reasons[upstream.status] = f"The replica {upstream.url.host_port_subcomponent} {what}"

    def _resize_lease(self) -> None:
        body, log = len(self._request.body or b""), self._journal
        if not self._lease.resize(body + log.size):
            log.drop_resume_state()
            if not self._lease.resize(body + log.size):
                raise GatewayError(503, "The gateway's buffers are full; retry.")


def _error_code(body: bytes) -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if re.fullmatch("[a-z_]{1,40}", code := json.loads(body)["error"]["code"]):
            return str(code)
    return None


def _adapter_not_ready(target: Target, *, outdated: bool) -> GatewayError:
    message = f"No replica has loaded {target.id} yet; retry, or see the model's status."
    if outdated:
        message = f"The replicas' release cannot serve {target.id}; upgrade the runtime image."
    elif not target.adapter:
        message = "No replica has loaded the adapter yet; retry."
    return GatewayError(503, message, "adapter_not_ready", "model")


def _replica_lost(why: str) -> GatewayError:
    return GatewayError(502, f"A replica failed during the answer, {why}; retry.", "replica_lost")
