"""The engine's thread: the only one that touches the scheduler and the backend."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from arriero.backends.contract import Backend, Chunk
from arriero.engine.batching import ScheduledSequence
from arriero.engine.generation import Generation
from arriero.engine.request import Update
from arriero.engine.scheduler import STALLED_SECONDS, Scheduler
from arriero.engine.spec_decode.draft_budget import MAX_DRAFTS, MAX_SEQUENCES, DraftBudget
from arriero.engine.stats import EngineStats, StepStats
from arriero.errors import GenerationError

log = logging.getLogger(__name__)

StepOutputs = list[tuple[Generation, Update]]
_Batch = list[tuple[ScheduledSequence[Generation], Chunk]]


class EngineCore:
    def __init__(
        self,
        backend: Backend,
        max_drafts: int | None,
        on_updates: Callable[[StepOutputs], None],
        on_step: Callable[[StepStats], None],
        on_failure: Callable[[str], None],
    ) -> None:
        """The callbacks run on the worker's thread."""
        self._backend = backend
        self._scheduler = Scheduler[Generation](
            backend, MAX_DRAFTS if max_drafts is None else max_drafts
        )
        self._speculation = DraftBudget() if max_drafts is None else None
        self._on_updates = on_updates
        self._on_step = on_step
        self._on_failure = on_failure
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.stats = EngineStats()
        self.busy_since: float | None = None

    def add(self, generations: list[Generation]) -> None:
        self._post(self._scheduler.add, generations)

    def remove(self, generations: list[Generation]) -> None:
        self._post(self._scheduler.remove, generations)

    def pause(self, generations: list[Generation]) -> None:
        self._post(lambda generation: self._scheduler.set_paused(generation, True), generations)

    def resume(self, generations: list[Generation]) -> None:
        self._post(lambda generation: self._scheduler.set_paused(generation, False), generations)

    def stop(self) -> None:
        self._inbox.put(None)

    def _post(self, action: Callable[[Generation], None], generations: list[Generation]) -> None:
        """One message for all of them, so that they take effect before the same step."""

        def apply() -> None:
            for generation in generations:
                action(generation)

        self._inbox.put(apply)

    def _run(self) -> None:
        try:
            idle = True
            while self._read_inbox(wait=idle):
                self.busy_since = time.monotonic()
                idle = not self._step()
                self.busy_since = None
        except Exception as error:
            log.exception("The engine has failed")
            self._on_failure(f"The engine has failed ({type(error).__name__}: {error}).")

    def _read_inbox(self, wait: bool) -> bool:
        # Those that wait behind a lock-step client get their turn if it does not call again.
        timeout = STALLED_SECONDS / 4 if self._scheduler.waiting else None
        while wait or not self._inbox.empty():
            try:
                message = self._inbox.get(timeout=timeout)
            except queue.Empty:
                break
            if message is None:
                return False
            message()
            wait = False
        return True

    def _step(self) -> bool:
        """Returns whether there was anything to do."""
        started = time.perf_counter()
        plan = self._scheduler.schedule()
        self._publish_load()
        delivery: StepOutputs = []
        batch: _Batch = []
        for work in plan:
            try:
                batch.append((work, work.sequence.chunk(work)))
            except GenerationError as error:
                delivery.append((work.sequence, Update(work.sequence.index, error=error)))
        if batch:
            self._run_batch(batch, delivery, started)

        ended = [generation for generation, update in delivery if update.finish or update.error]
        for generation in ended:
            self._scheduler.remove(generation)
        if ended:
            self._publish_load()
        if delivery:
            self._on_updates(delivery)
        return bool(plan)

    def _draft(self, batch: _Batch, only_decodes: bool) -> None:
        speculation, room = self._speculation, self._scheduler.draft_room
        if not room or (speculation and not (only_decodes and len(batch) <= MAX_SEQUENCES)):
            return
        for work, chunk in batch:
            # A lock-step client gets one token for each call, unless drafts were asked for.
            barred = chunk.allowed or (speculation and work.sequence.lockstep)
            if work.draft_room and not barred:
                work.sequence.drafter.look(chunk.history, work.draft_room)
                chunk.drafts = work.sequence.drafter.guess
        counts = [len(chunk.drafts) for _, chunk in batch]
        if speculation and any(counts):
            counts = speculation.choose([w.sequence.drafter.chances() for w, _ in batch], room)
        for (_, chunk), count in zip(batch, counts, strict=True):
            chunk.drafts = chunk.drafts[: min(count, room)]
            room -= len(chunk.drafts)

    def _run_batch(self, batch: _Batch, delivery: StepOutputs, started: float) -> None:
        slots, chunks = self._scheduler.kv_cache, [chunk for _, chunk in batch]
        tokens = sum([chunk.end - chunk.start for chunk in chunks])
        only_decodes = tokens == len(chunks)
        self._draft(batch, only_decodes)
        # Without shared pages the KV cache bounds all histories together, so copies are cheap.
        for chunk in () if self._backend.capacity.shares_pages else chunks:
            if not isinstance(chunk.history, list):
                chunk.history = chunk.history[:]
        before = time.perf_counter()
        results = self._backend.step(chunks)
        forward_seconds = time.perf_counter() - before
        drafts = accepted = 0
        for (work, chunk), result in zip(batch, results, strict=True):
            generation = work.sequence
            slots.lengths[chunk.slot] = chunk.end + len(chunk.drafts)
            try:
                update = generation.advance(chunk, result)
            except GenerationError as error:
                update = Update(generation.index, error=error)
            if result.error:
                slots.truncate(chunk.slot, 0)  # What gave bad logits must not be reused.
            elif chunk.drafts:
                drafts, accepted = drafts + len(chunk.drafts), accepted + len(result.drawn) - 1
                slots.truncate(chunk.slot, len(generation.tokens) - 1)
            if update:
                delivery.append((generation, update))
        prefill = any(chunk.start < chunk.prompt_length for chunk in chunks)
        total_seconds = time.perf_counter() - started
        if not only_decodes:
            self._scheduler.pacing.record(tokens, forward_seconds)
        elif self._speculation and not prefill:
            self._speculation.record(len(chunks), drafts, total_seconds)
        report = StepStats(len(batch), prefill, forward_seconds, total_seconds, drafts, accepted)
        self._on_step(report)

    def _publish_load(self) -> None:
        scheduler = self._scheduler
        self.stats = EngineStats(
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.held_tokens(),
            scheduler.kv_cache.cached_tokens,
            scheduler.preemptions,
            scheduler.kv_cache.host.tokens,
        )
