"""The engine's thread, which schedules and runs steps. No other thread calls the backend."""

import time
from collections.abc import Callable, Iterable

from arriero.backends.contract import Backend
from arriero.engine.generation import Generation
from arriero.engine.lifecycle import Core
from arriero.engine.request import Update
from arriero.engine.scheduler import STALLED_SECONDS, Scheduler
from arriero.engine.spec_decode.draft_budget import MAX_DRAFTS, DraftBudget
from arriero.engine.spec_decode.draft_model_proposer import DraftModelProposer
from arriero.engine.spec_decode.draft_scheduler import Batch, schedule_drafts
from arriero.engine.stats import EngineStats, StepStats
from arriero.engine.update_pacer import UpdatePacer
from arriero.errors import GenerationError

StepOutputs = list[tuple[Generation, Update]]


def _flushed(generations: Iterable[Generation]) -> StepOutputs:
    return [(generation, update) for generation in generations if (update := generation.flush())]


class EngineCore(Core):
    def __init__(
        self,
        backend: Backend,
        max_drafts: int | None,
        on_updates: Callable[[StepOutputs], None],
        on_step: Callable[[StepStats], None],
        on_failure: Callable[[str], None],
        draft_model: DraftModelProposer | None = None,
    ) -> None:
        """The callbacks run on the engine's thread."""
        super().__init__(on_failure)
        self._backend = backend
        self._max_drafts = MAX_DRAFTS if max_drafts is None else max_drafts
        self._scheduler = Scheduler[Generation](backend, self._max_drafts)
        self._pacer = UpdatePacer()
        self._draft_budget = DraftBudget(draft_model is not None) if max_drafts is None else None
        self._draft_model = draft_model
        self._on_updates = on_updates
        self._on_step = on_step
        self.stats = EngineStats()

    def add(self, generations: list[Generation]) -> None:
        self._post(self._scheduler.add, generations)

    def remove(self, generations: list[Generation]) -> None:
        self._post(self._scheduler.remove, generations)

    def pause(self, generations: list[Generation]) -> None:
        self._post(self._scheduler.pause, generations)

    def resume(self, generations: list[Generation]) -> None:
        self._post(self._scheduler.resume, generations)

    def between_steps(self, action: Callable[[], None]) -> None:
        """Runs after all earlier messages. It counts as a step for the watchdog."""

        def apply() -> None:
            self.busy_since = time.monotonic()
            action()
            self.busy_since = None

        self._input_queue.put(apply)

    def _post(self, action: Callable[[Generation], None], generations: list[Generation]) -> None:
        """Queues one message for all the generations, so that no step sees only some of them."""

        def apply() -> None:
            for generation in generations:
                action(generation)

        self._input_queue.put(apply)

    def _idle_seconds(self) -> float | None:
        # Wake up periodically, to admit waiting sequences if a lock-step client has stalled.
        return STALLED_SECONDS / 4 if self._scheduler.waiting else None

    def _step(self) -> bool:
        started = time.perf_counter()
        step = self._scheduler.schedule()
        has_preempted = self._scheduler.preemptions > self.stats.preemptions
        self._publish_stats(self._scheduler.scheduled_tokens)
        outputs = _flushed(self._scheduler.waiting if has_preempted else ())
        batch: Batch = []
        for scheduled in step:
            try:
                batch.append((scheduled, scheduled.sequence.chunk(scheduled)))
            except GenerationError as error:
                outputs += _flushed([scheduled.sequence])
                outputs.append((scheduled.sequence, Update(scheduled.sequence.index, error=error)))
        if batch:
            self._run_batch(batch, outputs, started)

        ended = [generation for generation, update in outputs if update.finish or update.error]
        for generation in ended:
            self._scheduler.remove(generation)
        if ended:
            self._publish_stats(self._scheduler.held_tokens())
        if outputs:
            self._on_updates(outputs)
        if self._draft_model:
            self._draft_model.follow_target()
        return bool(step)

    def _run_batch(self, batch: Batch, outputs: StepOutputs, started: float) -> None:
        kv_cache, chunks = self._scheduler.kv_cache, [chunk for _, chunk in batch]
        tokens = sum([chunk.end - chunk.start for chunk in chunks])
        only_decodes = tokens == len(chunks)
        before, limit = time.perf_counter(), self._scheduler.draft_limit
        if self._max_drafts:
            budget, model = self._draft_budget, self._draft_model
            schedule_drafts(batch, self._max_drafts, limit, budget, only_decodes, model)
        # The draft model's steps are measured apart from the cost of verifying its drafts.
        drafting_seconds = time.perf_counter() - before if self._draft_model else 0.0
        # A backend without `shares_pages` needs `history` as a list. The KV size bounds the copies.
        for chunk in () if self._backend.capacity.shares_pages else chunks:
            if not isinstance(chunk.history, list):
                chunk.history = chunk.history[:]
        before = time.perf_counter()
        results = self._backend.step(chunks)
        forward_seconds = time.perf_counter() - before
        drafts = accepted = 0
        turns = self._pacer.due(chunks, forward_seconds)
        for (scheduled, chunk), result, due in zip(batch, results, turns, strict=True):
            generation = scheduled.sequence
            kv_cache.lengths[chunk.slot] = chunk.end + len(chunk.drafts)
            try:
                update = generation.advance(chunk, result, due)
            except GenerationError as error:
                outputs += _flushed([generation])
                update = Update(generation.index, error=error)
            if result.error:
                kv_cache.discard(chunk.slot)
            elif chunk.drafts:
                drafts, accepted = drafts + len(chunk.drafts), accepted + len(result.drawn) - 1
                kv_cache.truncate(chunk.slot, len(generation.tokens) - 1)
            if update:
                outputs.append((generation, update))
        prefill = any(chunk.start < chunk.prompt_length for chunk in chunks)
        total_seconds = time.perf_counter() - started
        # A backend that runs ahead computes a prompt during the step of its last token.
        if not only_decodes or (prefill and self._backend.capacity.runs_ahead):
            self._scheduler.prefill_budget.record(tokens, forward_seconds)
        elif self._draft_budget and not prefill:
            self._draft_budget.record(len(chunks), drafts, total_seconds - drafting_seconds)
        stats = StepStats(len(batch), prefill, forward_seconds, total_seconds, drafts, accepted)
        self._on_step(stats)

    def _publish_stats(self, held_tokens: int) -> None:
        scheduler = self._scheduler
        self.stats = EngineStats(
            len(scheduler.running),
            len(scheduler.waiting),
            held_tokens,
            scheduler.kv_cache.cached_tokens,
            scheduler.preemptions,
            scheduler.kv_cache.host.tokens,
        )
