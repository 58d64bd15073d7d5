"""Runs the draft model's steps, and manages its slots and KV cache.

The draft model may have fewer slots, less KV and a shorter context than the target. Sequences get
them in order of arrival, and the others go without its drafts.
"""

import time
from dataclasses import dataclass, replace

from arriero.backends.contract import Backend, Choice, Chunk, ChunkResult, Sampling
from arriero.engine.generation import Generation
from arriero.engine.kv_cache_manager import KVCacheManager
from arriero.engine.prefill_budget import PrefillBudget
from arriero.engine.spec_decode.draft_budget import StepTimes

_MAX_LAG_TOKENS = 9  # So few are computed in the step that draws, and need no prefill of their own.


@dataclass(frozen=True)
class DraftModel:
    backend: Backend
    vocab_size: int
    """The width of its logits. Padding may make it differ from the target's."""


@dataclass(slots=True)
class _DraftSequence:
    slot: int
    sampling: Sampling
    tokens: list[int]
    """The sequence's tokens, then those that the draft model has drawn after them."""
    verified: int
    """How many of `tokens` are the sequence's own."""


class DraftRunner:
    def __init__(self, model: DraftModel, max_drafts: int) -> None:
        self._backend, self._capacity = model.backend, model.backend.capacity
        self._vocab_size = model.vocab_size
        self._max_drafts = max_drafts
        self._max_lag = min(_MAX_LAG_TOKENS, self._capacity.step_tokens)
        self._kv_cache = KVCacheManager(model.backend)
        self._running: dict[Generation, _DraftSequence] = {}  # In order of admission.
        self.step_times = StepTimes()
        self.prefill_budget = PrefillBudget()

    def max_drafts(self, sequence: Generation) -> int:
        """How many more tokens the draft model's context holds."""
        return max(0, self._capacity.sequence_tokens - len(sequence.tokens))

    def uncomputed_tokens(self, sequence: Generation) -> int:
        if own := self._running.get(sequence):
            return len(sequence.tokens) - self._kv_cache.lengths[own.slot]
        return len(sequence.tokens) - self._cached_prefix(sequence)[1]

    def is_ready(self, sequence: Generation) -> bool:
        """Whether `draw` may take the sequence."""
        return sequence in self._running and self.uncomputed_tokens(sequence) <= self._max_lag

    def prefill(self, sequence: Generation, max_tokens: int) -> int:
        """Admits the sequence if there is room, and works to make it ready. Returns the tokens."""
        if sequence not in self._running and not self._admit(sequence):
            return 0
        own, computed = self._running[sequence], 0
        while computed < max_tokens and not self.is_ready(sequence):
            start = self._kv_cache.lengths[own.slot]
            count = min(max_tokens - computed, self._capacity.step_tokens)
            chunk = self._chunk(sequence, min(start + count, len(own.tokens) - 1))
            self.prefill_budget.record(chunk.end - start, self._step([chunk])[1])
            computed += chunk.end - start
        return computed

    def draw(self, sequences: list[Generation]) -> dict[Generation, Choice | None]:
        """One more token for as many as fit in a step. None means that the model gave no token."""
        chunks: dict[Generation, Chunk] = {}
        tokens = 0
        for sequence in sequences[: self._capacity.step_outputs]:
            chunk = self._chunk(sequence, len(self._running[sequence].tokens))
            if tokens + chunk.end - chunk.start <= self._capacity.step_tokens:
                chunks[sequence], tokens = chunk, tokens + chunk.end - chunk.start
        results, seconds = self._step(list(chunks.values()))
        self.step_times.record(len(chunks), seconds)
        drawn: dict[Generation, Choice | None] = {}
        for sequence, result in zip(chunks, results, strict=True):
            own = self._running[sequence]
            if result.error:
                self._kv_cache.discard(own.slot)
                drawn[sequence] = None
            else:
                own.tokens.append(result.drawn[0].token)
                drawn[sequence] = result.drawn[0]
        return drawn

    def follow_target(self) -> None:
        """After each of the target's steps: drops rejected drafts, and frees what is not needed."""
        for sequence, own in list(self._running.items()):
            self._roll_back(sequence, own)
            stalled = sequence.paused and not sequence.lockstep
            if sequence.slot is None or stalled or not self.max_drafts(sequence):
                self._remove(sequence)
        while self._held_tokens() > self._capacity.total_tokens:
            self._remove(next(reversed(self._running)))
        self._shrink_cache()

    def _roll_back(self, sequence: Generation, own: _DraftSequence) -> None:
        new, kept = self._in_vocabulary(sequence.tokens[own.verified :]), own.verified
        for drafted, token in zip(own.tokens[own.verified :], new, strict=False):
            if drafted != token:
                break
            kept += 1
        own.tokens[own.verified :] = new
        own.verified = len(own.tokens)
        # A draw needs the logits of the last token, so that one must be left to compute.
        self._kv_cache.truncate(own.slot, min(kept, own.verified - 1))

    def _admit(self, sequence: Generation) -> bool:
        if len(self._running) == self._capacity.slots:
            return False
        source, length = self._cached_prefix(sequence)
        needed = self._reserved_tokens(sequence) - self._kv_cache.shared_with_running(
            source, length
        )
        if self._held_tokens() + needed > self._capacity.total_tokens:
            return False
        slot = self._kv_cache.acquire(sequence.key(), source, length)
        # With the request's own seed and settings, both models see the same Gumbel noise.
        sampling = sequence.request.sampling
        bias = {token: b for token, b in sampling.logit_bias.items() if token < self._vocab_size}
        sampling = replace(sampling, logit_bias=bias, logprobs="processed", top_logprobs=0)
        tokens = self._in_vocabulary(sequence.tokens[:])
        self._running[sequence] = _DraftSequence(slot, sampling, tokens, len(tokens))
        # The prefix may not have been shared after all, if its window was gone.
        if not (fits := self._held_tokens() <= self._capacity.total_tokens):
            self._remove(sequence)
        self._shrink_cache()
        return fits

    def _remove(self, sequence: Generation) -> None:
        self._kv_cache.mark_cached(self._running.pop(sequence).slot, sequence.key())

    def _cached_prefix(self, sequence: Generation) -> tuple[int | None, int]:
        self._kv_cache.index_progress()
        return self._kv_cache.best_prefix(sequence.key(), len(sequence.tokens) - 1)

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        """Any token can stand in for one that the draft model lacks, as drafts are verified."""
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _reserved_tokens(self, sequence: Generation) -> int:
        length = min(len(sequence.tokens) + self._max_drafts, self._capacity.sequence_tokens)
        return self._kv_cache.padded_tokens(length)

    def _held_tokens(self) -> int:
        return sum(map(self._reserved_tokens, self._running)) - self._kv_cache.running_overlap

    def _shrink_cache(self) -> None:
        self._kv_cache.shrink_cache(self._capacity.total_tokens - self._held_tokens())

    def _chunk(self, sequence: Generation, end: int) -> Chunk:
        own, prompt_length = self._running[sequence], len(sequence.request.prompt)
        start, draw = self._kv_cache.lengths[own.slot], end == len(own.tokens)
        return Chunk(own.slot, own.tokens, start, end, prompt_length, own.sampling, draw)

    def _step(self, chunks: list[Chunk]) -> tuple[list[ChunkResult], float]:
        started = time.perf_counter()
        results = self._backend.step(chunks)
        for chunk in chunks:
            self._kv_cache.lengths[chunk.slot] = chunk.end
        return results, time.perf_counter() - started
