"""Takes one request to a replica, and to others for as long as they fail it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from arriero.net.budget import Lease
from arriero_gateway import journal
from arriero_gateway.call import Call
from arriero_gateway.catalog import Model
from arriero_gateway.errors import GatewayError
from arriero_gateway.reply import KEEP_ALIVE_SECONDS, Reply, forwarded_headers
from arriero_gateway.settings import Settings
from arriero_gateway.waiting_room import WaitingRoom

_MAX_AWAY = 32  # For a replica whose /health says yes, and which then says no.
_BUSY_PAUSE_SECONDS = 1
_WHOLE_REPLY_BYTES = 1 << 20  # A longer one is passed on as it comes, and so cannot be retried.


class _AwayError(Exception):
    """The replica is gone or leaving, and has not taken the request."""


class _LostError(Exception):
    """It may have taken the request, and will not finish it."""


class Relay:
    def __init__(
        self,
        model: Model,
        call: Call,
        reply: Reply,
        lease: Lease,
        room: WaitingRoom,
        settings: Settings,
    ) -> None:
        self._model, self._call, self._reply = model, call, reply
        self._lease, self._room, self._settings = lease, room, settings
        self._journal = journal.Journal()
        self._patience = float(settings.hold_seconds)
        self._refusals: dict[str, web.Response] = {}

    async def run(self) -> web.StreamResponse:
        replicas, losses, away = self._model.replicas, 0, 0
        while away < _MAX_AWAY:
            if not replicas.up:
                await self._hold()
            url = replicas.choose(self._call.key, self._refusals, warm=self._call.warm)
            if url is None:
                if last_word := await self._after_all_refused():
                    return last_word
                continue
            try:
                with replicas.using(url):
                    if response := await self._attempt(url):
                        return response
            except _AwayError as error:
                away += 1
                replicas.suspect(url, str(error))
            except _LostError as error:
                replicas.suspect(url, str(error))
                # Bounded, as the request itself may be what kills them.
                if (losses := losses + 1) > self._settings.max_retries:
                    raise _cannot_go_on("and no retries are left") from None
                if not self._journal.can_go_on:
                    raise _cannot_go_on("which cannot be resumed") from None
                self._model.retries += 1
        raise GatewayError(503, f"No replica took the request in {_MAX_AWAY} tries; retry.")

    async def _hold(self) -> None:
        model, settings = self._model, self._settings
        seat: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if not self._reply.begun:  # Otherwise a replica has accepted it.
            await model.check_key(self._call.headers.get("Authorization", ""))
            if model.held >= settings.max_held:
                raise GatewayError(
                    429, f"{model.held} requests already wait for {model.id}; retry."
                )
            seat = self._room.seat(self._lease.size)
        deadline = time.monotonic() + self._patience
        model.check_expected()
        with seat, model.holding():
            while not model.replicas.up:
                if (left := deadline - time.monotonic()) <= 0:
                    waited = f"after {settings.hold_seconds} s"
                    raise GatewayError(503, f"No replica of {model.id} is ready {waited}; retry.")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(left, KEEP_ALIVE_SECONDS)):
                        await model.replicas.changed()
                model.check_expected()
                await self._reply.keep_alive()
        self._patience = deadline - time.monotonic()

    async def _after_all_refused(self) -> web.Response | None:
        """A new request gets the refusal. A stream has no way to retry, so it waits for room."""
        refusals, self._refusals = list(self._refusals.values()), {}
        if not self._reply.begun:
            return refusals[-1]
        if self._journal.start_afresh():  # The others may have another model, or lower limits.
            return None
        if not any(refusal.status == 429 for refusal in refusals):
            raise _cannot_go_on(f"and the others refuse to go on (status {refusals[-1].status})")
        if self._patience <= 0:
            raise _cannot_go_on(f"and the others have no room in {self._settings.hold_seconds} s")
        self._patience -= _BUSY_PAUSE_SECONDS
        await self._reply.keep_alive()
        await asyncio.sleep(_BUSY_PAUSE_SECONDS)
        return None

    async def _attempt(self, url: str) -> web.StreamResponse | None:
        """None if the replica refuses, and another might not."""
        call = self._call
        try:
            async with self._until_frozen(url):
                upstream = await self._model.replicas.session.request(
                    "GET" if call.body is None else "POST",
                    url + call.path,
                    data=call.body and self._journal.request(call.body),
                    headers=call.headers,
                    allow_redirects=False,
                )
            async with upstream:  # Closing it early frees the replica's slot.
                return await self._pass_on(url, upstream)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise _AwayError("it takes no connection") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _LostError(type(error).__name__) from None

    @contextlib.asynccontextmanager
    async def _until_frozen(self, url: str) -> AsyncIterator[None]:
        """A stream begins at once. A whole reply may take long, so ask if its replica lives."""
        stall = self._settings.stall_seconds

        async def watch(deadline: asyncio.Timeout) -> None:
            alive = True
            while alive:
                await asyncio.sleep(stall)
                alive = not self._call.streams and bool(await self._model.replicas.health(url))
            deadline.reschedule(0)

        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                yield
            finally:
                watcher.cancel()

    async def _pass_on(
        self, url: str, upstream: aiohttp.ClientResponse
    ) -> web.StreamResponse | None:
        if upstream.status == 503:
            raise _AwayError("it is unavailable")
        resumable = upstream.headers.get(journal.HEADER) == journal.VERSION
        if upstream.status == 200 and upstream.content_type == "text/event-stream":
            if resumable or not self._journal.delivered:
                return await self._stream(upstream, resumable)
            body = b""  # It has ignored our field, and would start again.
        else:
            try:
                async with asyncio.timeout(self._settings.stall_seconds):
                    body = await upstream.content.readexactly(_WHOLE_REPLY_BYTES)
            except asyncio.IncompleteReadError as whole:
                body = whole.partial
        response = web.Response(
            body=body, status=upstream.status, headers=forwarded_headers(upstream)
        )
        if upstream.status == 429 or self._reply.begun:
            self._refusals[url] = response
            return None
        if len(body) < _WHOLE_REPLY_BYTES:
            return response
        self._journal.delivered = True
        await self._reply.begin(upstream)
        while body:
            await self._reply.write(body)
            async with asyncio.timeout(self._settings.stall_seconds):
                body = await upstream.content.readany()
        return self._reply.response

    async def _stream(
        self, upstream: aiohttp.ClientResponse, resumable: bool
    ) -> web.StreamResponse:
        log, reply = self._journal, self._reply
        log.begin(resumable)
        await reply.begin(upstream)
        while not log.done:
            async with asyncio.timeout(self._settings.stall_seconds):
                data = await upstream.content.readany()
            if due := log.feed(data):
                await reply.write(due)
            else:  # The replica is not silent while it holds back a tool call's text.
                await reply.keep_alive()
            if not data or log.handed_over:
                raise _LostError("it ended a stream early")
            self._account()
        # Only a connection that was read to its end is used again.
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_BUSY_PAUSE_SECONDS):
                await upstream.content.readany()
        return reply.response

    def _account(self) -> None:
        body, log = len(self._call.body or b""), self._journal
        if not self._lease.resize(body + log.size):
            log.forget()
            if not self._lease.resize(body + log.size):
                raise GatewayError(503, "The gateway's buffers are full; retry.")


def _cannot_go_on(why: str) -> GatewayError:
    return GatewayError(502, f"A replica failed during the answer, {why}; retry.", "replica_lost")
