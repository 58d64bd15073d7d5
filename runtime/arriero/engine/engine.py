"""The engine's interface for the event loop. No method here waits for the model."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import cast

from arriero.backends.contract import Backend, SupportsAdapters
from arriero.engine.core import EngineCore, StepOutputs
from arriero.engine.generation import Generation
from arriero.engine.lifecycle import SHUTTING_DOWN, BaseEngine
from arriero.engine.output_queue import OutputQueue
from arriero.engine.prompt import Prompt
from arriero.engine.request import Request, Update
from arriero.engine.sequence import SequenceGroup
from arriero.engine.spec_decode.draft_budget import MAX_DRAFTS
from arriero.engine.spec_decode.draft_model_proposer import DraftModelProposer
from arriero.engine.spec_decode.draft_runner import DraftModel
from arriero.engine.spec_decode.ngram_proposer import AcceptanceStats
from arriero.engine.stats import EngineStats, StepStats
from arriero.engine.stop_strings import StopStrings
from arriero.errors import ArrieroError, OptionError, RequestError, Setting, UnavailableError
from arriero.model.adapters.adapter import Adapter
from arriero.model.tokenizer.base import Tokenizer

__all__ = ["SHUTTING_DOWN", "Engine"]


def _settle(outcome: asyncio.Future[ArrieroError | None], error: ArrieroError | None) -> None:
    if not outcome.done():
        outcome.set_result(error)


class Engine(BaseEngine):
    _core: EngineCore

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        max_drafts: int | None = 0,
        step_timeout: float = 600.0,
        draft_model: DraftModel | None = None,
    ) -> None:
        """If `max_drafts` is None, it is chosen for each step from acceptance rates and costs."""
        super().__init__(backend.description, step_timeout)
        self.capacity = backend.capacity
        self.on_step: Callable[[StepStats], None] = lambda _: None
        """Called on the engine's thread."""
        self._tokenizer = tokenizer
        self._greedy_acceptance, self._sampled_acceptance = AcceptanceStats(), AcceptanceStats()
        self._active: set[Generation] = set()
        self._some_ended = asyncio.Event()
        self._outputs = OutputQueue(self._deliver)
        self._lora = cast(SupportsAdapters, backend)
        self._adapter_ids = itertools.count(1)  # Never reused, as cached prefixes outlive adapters.
        self._adapters: set[int] = set()  # Those that a request may name.
        self._adapter_ranks: dict[int, int] = {}  # Of those that the backend holds, or soon will.
        self._changes: set[asyncio.Future[ArrieroError | None]] = set()
        proposer = None
        if backend.capacity.recurrent:  # A state cannot be cut back to before a wrong draft.
            max_drafts = 0
        elif draft_model and not draft_model.backend.capacity.recurrent:
            proposer = DraftModelProposer(draft_model, tokenizer.size, max_drafts or MAX_DRAFTS)
        self._core = EngineCore(
            backend,
            max_drafts,
            on_updates=self._outputs.put,
            on_step=lambda stats: self.on_step(stats),
            on_failure=lambda reason: self._outputs.call_on_loop(lambda: self._fail(reason)),
            draft_model=proposer,
        )

    @property
    def stats(self) -> EngineStats:
        return self._core.stats

    @property
    def in_flight(self) -> int:
        return len(self._active)

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._outputs.loop = loop

    def submit(
        self, requests: Sequence[Request], deliver: Callable[[Update], None]
    ) -> list[Generation]:
        """Starts all the requests or none. Each one's last update has a finish or an error.

        They are scheduled as one `SequenceGroup`, unless they are lock-step.
        """
        return self.start(self.prepare(requests, deliver))

    def prepare(
        self, requests: Sequence[Request], deliver: Callable[[Update], None]
    ) -> list[Generation]:
        """The first half of `submit`, safe on any thread. Replaying `resumed_tokens` is slow."""
        # The n choices of a prompt share one list object, so it is checked and stored once.
        choices = Counter(id(request.prompt) for request in requests)
        prompts: dict[tuple[int, str], Prompt] = {}
        stops: dict[int, StopStrings] = {}
        groups: dict[int, SequenceGroup[Generation]] = {}
        generations = []
        for index, request in enumerate(requests):
            self._check(request)
            key = id(request.prompt), request.namespace
            if key not in prompts:
                self._check_ids(request.prompt, "prompt")
                prompts[key] = Prompt(request.prompt, request.namespace, choices[key[0]])
            if id(request.stop) not in stops:
                stops[id(request.stop)] = StopStrings(request.stop)
            lockstep = request.output_kind == "lockstep"
            group = SequenceGroup[Generation](request.priority, lockstep)
            group = group if lockstep else groups.setdefault(request.priority, group)
            sampled = request.sampling.temperature
            acceptance = self._sampled_acceptance if sampled else self._greedy_acceptance
            shared = prompts[key], stops[id(request.stop)], group
            generations.append(
                Generation(request, index, *shared, deliver, self._tokenizer, acceptance)
            )
        return generations

    def start(self, generations: list[Generation]) -> list[Generation]:
        if self.failure:
            raise UnavailableError(self.failure)
        if any(g.request.adapter and g.request.adapter not in self._adapters for g in generations):
            raise RequestError("The adapter is not loaded; name another model.", "model")
        self._active.update(generations)
        self._deliver([(g, g.replayed) for g in generations if g.replayed])
        self._core.add([g for g in generations if g in self._active])
        return generations

    def pause(self, generations: Iterable[Generation]) -> None:
        """Stops generating for a client that reads slowly. Paused sequences can be preempted."""
        self._core.pause(list(generations))

    def resume(self, generations: Iterable[Generation]) -> None:
        """Unpauses the generations. A lock-step one makes one more update for each call."""
        if self.failure:
            raise UnavailableError(self.failure)
        self._core.resume(list(generations))

    def cancel(self, generations: Iterable[Generation]) -> None:
        """Aborts the generations, with no further update. Those that have ended are ignored."""
        if active := [generation for generation in generations if generation in self._active]:
            self._active.difference_update(active)
            self._core.remove(active)
            self._some_ended.set()

    async def add_adapter(self, adapter: Adapter) -> int:
        """Loads an adapter between two steps, and returns the id for `Request.adapter`."""
        free = self.capacity.lora_ranks - sum(self._adapter_ranks.values())
        if adapter.rank > free:
            raise OptionError(
                f"The adapter has rank {adapter.rank}, and the backend has room for {free}; raise ",
                Setting("max_total_lora_rank"),
                ".",
            )
        adapter_id = next(self._adapter_ids)
        self._adapter_ranks[adapter_id] = adapter.rank
        try:
            await self._between_steps(lambda: self._lora.add_adapter(adapter_id, adapter))
        except ArrieroError:
            del self._adapter_ranks[adapter_id]
            raise
        self._adapters.add(adapter_id)
        return adapter_id

    async def remove_adapter(self, adapter_id: int) -> None:
        """Refuses new requests for it, and unloads it when the last of the others has ended."""
        self._adapters.remove(adapter_id)
        while any(generation.request.adapter == adapter_id for generation in self._active):
            self._some_ended.clear()
            await self._some_ended.wait()
        await self._between_steps(lambda: self._lora.remove_adapter(adapter_id))
        del self._adapter_ranks[adapter_id]

    def adapters_in_use(self) -> tuple[set[int], set[int]]:
        """The adapters of the running sequences, and those of the waiting ones."""
        uses = {(g.request.adapter, g.slot is not None) for g in self._active if g.request.adapter}
        return {id for id, runs in uses if runs}, {id for id, runs in uses if not runs}

    async def _between_steps(self, change: Callable[[], None]) -> None:
        """Raises an `ArrieroError` of `change`. Any other error stops the engine."""
        if self.failure:
            raise UnavailableError(self.failure)
        outcome: asyncio.Future[ArrieroError | None] = self._outputs.loop.create_future()

        def apply() -> None:
            refusal = None
            try:
                change()
            except ArrieroError as error:
                refusal = error
            self._outputs.call_on_loop(lambda: _settle(outcome, refusal))

        self._changes.add(outcome)
        outcome.add_done_callback(self._changes.discard)
        self._core.between_steps(apply)
        if error := await outcome:
            raise error

    def _check(self, request: Request) -> None:
        """Rejects a request that would make a step fail, and so end the other requests too."""
        if not request.prompt:
            raise RequestError("The prompt is empty; give at least one token.", "prompt")
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        self._check_ids(request.stop_token_ids, "stop_token_ids")
        self._check_ids(request.resumed_tokens or (), "said")
        if not 0 <= request.max_new_tokens <= self.capacity.sequence_tokens - len(request.prompt):
            raise RequestError(f"The request exceeds {self.capacity.sequence_tokens} tokens.")

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = self._tokenizer.size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"Token ids in {param} must be from 0 to {size - 1}.", param)

    def _deliver(self, outputs: StepOutputs) -> None:
        for generation, update in outputs:
            if generation in self._active:
                if update.finish or update.error:
                    self._active.remove(generation)
                    self._some_ended.set()
                generation.deliver(update)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._core.stop()
        self._outputs.flush()
        self._deliver([(g, Update(g.index, error=UnavailableError(reason))) for g in self._active])
        for outcome in self._changes:
            _settle(outcome, UnavailableError(reason))
