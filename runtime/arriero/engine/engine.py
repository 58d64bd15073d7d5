"""The engine as the event loop sees it. No method here waits for the model."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence

from arriero.backends.contract import Backend
from arriero.engine.core import EngineCore, StepOutputs
from arriero.engine.generation import Generation
from arriero.engine.output_queue import OutputQueue
from arriero.engine.prompt import Prompt
from arriero.engine.request import Request, Update
from arriero.engine.sequence import SequenceGroup
from arriero.engine.spec_decode.ngram_proposer import AcceptanceStats
from arriero.engine.stats import EngineStats, StepStats
from arriero.errors import RequestError, UnavailableError
from arriero.model.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

SHUTTING_DOWN = "The server is shutting down."


class Engine:
    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        max_drafts: int | None = 0,
        step_timeout: float = 600.0,
    ) -> None:
        """With `max_drafts` None, each step gets as many drafts as pay."""
        self.capacity = backend.capacity
        self.description = backend.description
        self.failure: str | None = None
        """Why the engine has stopped for good, once it has."""
        self.on_step: Callable[[StepStats], None] = lambda _: None
        """Called on the engine's thread."""
        self._tokenizer = tokenizer
        self._step_timeout = step_timeout
        self._greedy_odds, self._sampled_odds = AcceptanceStats(), AcceptanceStats()
        self._live: set[Generation] = set()
        self._outputs = OutputQueue(self._deliver)
        self._core = EngineCore(
            backend,
            max_drafts,
            on_updates=self._outputs.post,
            on_step=lambda report: self.on_step(report),
            on_failure=lambda reason: self._outputs.call(lambda: self._fail(reason)),
        )

    @property
    def stats(self) -> EngineStats:
        return self._core.stats

    @property
    def in_flight(self) -> int:
        return len(self._live)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._outputs.loop = asyncio.get_running_loop()
        self._core.thread.start()
        watchdog = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watchdog.cancel()
            self.stop()
            await asyncio.to_thread(self._core.thread.join, 5)

    def stop(self, reason: str = SHUTTING_DOWN) -> None:
        """Ends whatever is still in flight, with an error."""
        self._fail(reason)

    def submit(
        self, requests: Sequence[Request], deliver: Callable[[Update], None]
    ) -> list[Generation]:
        """Starts all of them or none. Each one's last update has a finish or an error.

        Together they get one request's share of the engine, unless they are lock-step.
        """
        return self.start(self.prepare(requests, deliver))

    def prepare(
        self, requests: Sequence[Request], deliver: Callable[[Update], None]
    ) -> list[Generation]:
        """The first half of `submit`, safe on any thread. Replaying `resumed_tokens` is slow."""
        # The choices of a prompt come with the same list, which is checked and kept once.
        choices = Counter(id(request.prompt) for request in requests)
        prompts: dict[tuple[int, str], Prompt] = {}
        groups: dict[int, SequenceGroup[Generation]] = {}
        generations = []
        for index, request in enumerate(requests):
            self._check(request)
            name = id(request.prompt), request.cache_salt
            if name not in prompts:
                self._check_ids(request.prompt, "prompt")
                prompts[name] = Prompt(request.prompt, request.cache_salt, choices[name[0]])
            lockstep = request.output_kind == "lockstep"
            group = SequenceGroup[Generation](request.priority, lockstep)
            group = group if lockstep else groups.setdefault(request.priority, group)
            odds = self._sampled_odds if request.sampling.temperature else self._greedy_odds
            generations.append(
                Generation(request, index, prompts[name], group, deliver, self._tokenizer, odds)
            )
        return generations

    def start(self, generations: list[Generation]) -> list[Generation]:
        if self.failure:
            raise UnavailableError(self.failure)
        self._live.update(generations)
        self._deliver([(g, g.replayed) for g in generations if g.replayed])
        self._core.add([g for g in generations if g in self._live])
        return generations

    def pause(self, generations: Iterable[Generation]) -> None:
        """For a client that has fallen behind. Until `resume`, others may take their room."""
        self._core.pause(list(generations))

    def resume(self, generations: Iterable[Generation]) -> None:
        """Lets paused requests go on, and lock-step ones make one more update each."""
        if self.failure:
            raise UnavailableError(self.failure)
        self._core.resume(list(generations))

    def cancel(self, generations: Iterable[Generation]) -> None:
        """No further update is delivered. Harmless for a request that has ended."""
        if live := [generation for generation in generations if generation in self._live]:
            self._live.difference_update(live)
            self._core.remove(live)

    def _check(self, request: Request) -> None:
        """What would make a step fail, and with it the other requests."""
        if not request.prompt:
            raise RequestError("The prompt is empty; give at least one token.", "prompt")
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        self._check_ids(request.resumed_tokens or (), "said")
        if not 0 <= request.max_new_tokens <= self.capacity.sequence_tokens - len(request.prompt):
            raise RequestError(f"The request exceeds {self.capacity.sequence_tokens} tokens.")

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = self._tokenizer.size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"Token ids in {param} must be from 0 to {size - 1}.", param)

    def _deliver(self, delivery: StepOutputs) -> None:
        for generation, update in delivery:
            if generation in self._live:
                if update.finish or update.error:
                    self._live.remove(generation)
                generation.deliver(update)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._core.stop()
        self._outputs.flush()
        self._deliver([(g, Update(g.index, error=UnavailableError(reason))) for g in self._live])

    async def _watch(self) -> None:
        while not self.failure:
            await asyncio.sleep(min(1.0, self._step_timeout / 4))
            since = self._core.busy_since
            if since is not None and time.monotonic() - since > self._step_timeout:
                self._fail(f"The engine is stuck: a step took over {self._step_timeout:g} s.")
                log.error("%s Raise --step-timeout if that is normal here.", self.failure)
