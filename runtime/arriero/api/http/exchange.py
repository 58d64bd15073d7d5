"""One HTTP request's share of the engine. However the request ends, `close` gives it back."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request as HttpRequest

from arriero.api.allowance import Allowance
from arriero.api.http.bodies import B, parse
from arriero.api.http.errors import Failure, describe
from arriero.api.served_model import ServedModel
from arriero.engine.generation import Generation
from arriero.engine.request import Finish, Request, Update
from arriero.errors import OverloadedError, UnavailableError

MAX_SEQUENCES = 256  # In one request: prompts times choices.


@dataclass
class Occupancy:
    max_requests: int
    requests: int = 0
    """All admitted HTTP requests, whether preparing, waiting or running."""
    sequences: int = 0
    """Of those that have started."""


class Exchange:
    def __init__(
        self,
        service: ServedModel,
        occupancy: Occupancy,
        allowance: Allowance,
        path: str,
        headers: Mapping[str, str],
    ) -> None:
        self.service = service
        self.allowance = allowance
        self.headers = headers
        self.body = b""
        self.failure: Failure | None = None
        self.finishes: dict[int, Finish] = {}
        self.requests: Sequence[Request] = ()
        self.arrived = time.monotonic()
        self.validation_seconds = 0.0
        self._occupancy = occupancy
        self._path = path
        self._occupying = False
        self._generations: list[Generation] = []
        self._updates: asyncio.Queue[Update] = asyncio.Queue()

    @staticmethod
    def of(request: HttpRequest) -> "Exchange":
        exchange: Exchange = request.scope["arriero.exchange"]
        return exchange

    def admit(self) -> None:
        """For a generation request. Comes before parsing, so that a full server refuses cheaply."""
        self.service.metrics.requests.inc()
        self.occupy()

    def occupy(self) -> None:
        self._occupying = True
        self._occupancy.requests += 1
        self.service.check_available()
        limit = self._occupancy.max_requests
        if self._occupancy.requests > limit:
            raise OverloadedError(f"Model is overloaded: {limit} requests are in flight; retry.")

    async def parsed(self, model: type[B]) -> B:
        """Uses up the body."""
        self.allowance.cover_body(self.body)
        work, self.body = partial(parse, self.body, model), b""
        return await self.service.heavy_work.run(work) if self.allowance.is_heavy else work()

    def start(self, requests: Sequence[Request]) -> None:
        self._check_room(requests)
        self._start(requests, self.service.engine.prepare(requests, self._updates.put_nowait))

    async def resume(self, requests: Sequence[Request]) -> None:
        """As `start`, for requests that have `said` something."""
        prepare = self.service.engine.prepare
        generations = await asyncio.to_thread(prepare, requests, self._updates.put_nowait)
        self._check_room(requests)
        self._start(requests, generations)

    def _check_room(self, requests: Sequence[Request]) -> None:
        limit = self.service.limits.max_concurrent_sequences
        if self._occupancy.sequences + len(requests) > limit:
            raise OverloadedError(
                f"Model is overloaded: this would put over {limit} sequences in flight; retry."
            )

    def _start(self, requests: Sequence[Request], generations: list[Generation]) -> None:
        self._generations = self.service.engine.start(generations)
        self.requests = requests
        self.allowance.settle()
        self._occupancy.sequences += len(requests)
        self.validation_seconds = time.monotonic() - self.arrived
        self.service.metrics.validation.observe(self.validation_seconds)

    async def updates(self) -> AsyncIterator[Update]:
        while len(self.finishes) < len(self.requests):
            update = await self._updates.get()
            if update.error:
                raise update.error
            if update.finish:
                self.finishes[update.index] = update.finish
            if update.finish and not update.replayed:
                self.service.metrics.finished(self.requests[update.index], update.finish)
            yield update

    async def results(self) -> list[Update]:
        """For requests at the pace "whole": each one's only update, in the requests' order."""
        return sorted([update async for update in self.updates()], key=lambda u: u.index)

    def hold_back(self, stalled: bool) -> None:
        """Makes no tokens for a client that has not taken the last ones."""
        engine = self.service.engine
        with contextlib.suppress(UnavailableError):  # Its updates say so too.
            (engine.pause if stalled else engine.resume)(self._generations)

    def fail(self, error: Exception) -> Failure:
        self.failure = describe(error, self._path)
        return self.failure

    def close(self) -> None:
        self.service.engine.cancel(self._generations)
        if not self._occupying:
            if self.failure and self.failure.status == 429:  # While its body was read.
                self.service.metrics.failed(self.failure.metric)
            return
        if self.failure or len(self.finishes) < len(self.requests):
            self.service.metrics.failed(self.failure.metric if self.failure else "dropped")
        self._occupying = False
        self._occupancy.requests -= 1
        self._occupancy.sequences -= len(self.requests)
