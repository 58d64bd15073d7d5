"""The state of one HTTP request to a model that generates text."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

from arriero.api.http.base_context import BaseContext, InFlight, Usage
from arriero.api.request_memory import RequestMemory
from arriero.api.served_model import ServedModel
from arriero.engine.generation import Generation
from arriero.engine.request import Finish, Request, Update
from arriero.errors import OverloadedError, UnavailableError


class RequestContext(BaseContext):
    model: ServedModel

    def __init__(
        self,
        model: ServedModel,
        in_flight: InFlight,
        memory: RequestMemory,
        path: str,
        headers: Mapping[str, str],
    ) -> None:
        super().__init__(model, in_flight, memory, path, headers)
        self.finishes: dict[int, Finish] = {}
        self.requests: Sequence[Request] = ()
        self._generations: list[Generation] = []
        self._updates: asyncio.Queue[Update] = asyncio.Queue()

    @property
    def usage(self) -> Usage | None:
        if not self.finishes:
            return None
        output = sum(finish.generated_tokens for finish in self.finishes.values())
        return Usage(sum(len(request.prompt) for request in self.requests), output)

    @property
    def is_complete(self) -> bool:
        return bool(self.requests) and len(self.finishes) == len(self.requests)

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
        self._in_flight.sequences += len(requests)
        self._submitted()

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

    def close(self) -> None:
        self.model.engine.cancel(self._generations)
        if self._acquired:
            self._in_flight.sequences -= len(self.requests)
        super().close()
