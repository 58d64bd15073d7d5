"""The state of one HTTP request. `close` releases what it holds, however the request ends."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request as HttpRequest

from arriero.api.http.bodies import B, parse
from arriero.api.http.errors import Failure, describe
from arriero.api.request_memory import RequestMemory
from arriero.api.served_model import ServedModel
from arriero.engine.generation import Generation
from arriero.engine.request import Finish, Request, Update
from arriero.errors import OverloadedError, UnavailableError


@dataclass
class InFlight:
    max_requests: int
    requests: int = 0
    """All admitted HTTP requests, whether preparing, waiting or running."""
    sequences: int = 0
    """The sequences of the requests that have started."""


class RequestContext:
    def __init__(
        self,
        model: ServedModel,
        in_flight: InFlight,
        memory: RequestMemory,
        path: str,
        headers: Mapping[str, str],
    ) -> None:
        self.model = model
        self.memory = memory
        self.headers = headers
        self.body = b""
        self.failure: Failure | None = None
        self.finishes: dict[int, Finish] = {}
        self.requests: Sequence[Request] = ()
        self.arrived = time.monotonic()
        self.validation_seconds = 0.0
        self._in_flight = in_flight
        self._path = path
        self._acquired = False
        self._generates = False
        self._counted = False  # In tgi_request_count.
        self._generations: list[Generation] = []
        self._updates: asyncio.Queue[Update] = asyncio.Queue()

    @staticmethod
    def of(request: HttpRequest) -> "RequestContext":
        context: RequestContext = request.scope["arriero.context"]
        return context

    def admit(self) -> None:
        """Admits a generation request. Call it before parsing, so that rejection is cheap."""
        self._generates = True
        self.acquire()

    def count_as_lookup(self) -> None:
        """Keeps a miss in the store out of the metrics, as the gateway asks each replica."""
        self._generates = False

    def acquire(self) -> None:
        """Takes a place among the requests in flight, or raises if the server is full."""
        self._acquired = True
        self._in_flight.requests += 1
        self.model.check_available()
        limit = self._in_flight.max_requests
        if self._in_flight.requests > limit:
            raise OverloadedError(f"Model is overloaded: {limit} requests are in flight; retry.")

    async def parsed(self, body_type: type[B]) -> B:
        """Parses the body, and frees its bytes."""
        self.memory.reserve_body(self.body)
        work, self.body = partial(parse, self.body, body_type), b""
        return await self.model.large_executor.run(work) if self.memory.is_large else work()

    def start(self, requests: Sequence[Request]) -> None:
        """Submits the request's sequences to the engine."""
        self._check_capacity(requests)
        self._start(requests, self.model.engine.prepare(requests, self._updates.put_nowait))

    async def start_resumed(self, requests: Sequence[Request]) -> None:
        """Like `start`, for requests with `resumed_tokens`, which are slow to prepare."""
        prepare = self.model.engine.prepare
        generations = await asyncio.to_thread(prepare, requests, self._updates.put_nowait)
        self._check_capacity(requests)
        self._start(requests, generations)

    def _check_capacity(self, requests: Sequence[Request]) -> None:
        limit = self.model.limits.max_concurrent_sequences
        if self._in_flight.sequences + len(requests) > limit:
            raise OverloadedError(
                f"Model is overloaded: this would put over {limit} sequences in flight; retry."
            )

    def _start(self, requests: Sequence[Request], generations: list[Generation]) -> None:
        self._generations = self.model.engine.start(generations)
        self.requests = requests
        self._count()
        self.memory.release_body()
        self._in_flight.sequences += len(requests)
        self.validation_seconds = time.monotonic() - self.arrived
        self.model.metrics.validation.observe(self.validation_seconds)

    async def updates(self) -> AsyncIterator[Update]:
        while len(self.finishes) < len(self.requests):
            update = await self._updates.get()
            if update.error:
                raise update.error
            if update.finish:
                self.finishes[update.index] = update.finish
            if update.finish and not update.replayed:
                self.model.metrics.observe_sequence(self.requests[update.index], update.finish)
            yield update

    async def results(self) -> list[Update]:
        """Waits for the one update of each "final_only" request, and returns them in order."""
        return sorted([update async for update in self.updates()], key=lambda u: u.index)

    def set_paused(self, stalled: bool) -> None:
        """Pauses generation while the client is behind in reading."""
        engine = self.model.engine
        with contextlib.suppress(UnavailableError):  # `updates` raises the same error.
            (engine.pause if stalled else engine.resume)(self._generations)

    def fail(self, error: Exception) -> Failure:
        self.failure = describe(error, self._path)
        return self.failure

    def close(self) -> None:
        self.model.engine.cancel(self._generations)
        self._count_outcome()
        if self._acquired:
            self._in_flight.requests -= 1
            self._in_flight.sequences -= len(self.requests)
        self._acquired = self._generates = False

    def _count(self) -> None:
        if not self._counted:
            self._counted = True
            self.model.metrics.requests.inc()

    def _count_outcome(self) -> None:
        metrics, failure = self.model.metrics, self.failure
        # A request whose body found no memory never reached `admit`.
        if not (self._generates or (failure and failure.status == 429 and not self._acquired)):
            return
        self._count()
        if failure:
            metrics.count_failure(failure.metric)
        elif self.requests and len(self.finishes) == len(self.requests):
            metrics.count_success()
        else:
            metrics.count_failure("dropped")
