"""Implements `Backend` with a paged KV cache, for any device that launches steps asynchronously.

When every sequence is decoding, the next step is known except for its input tokens, and those are
already on the device. So the next step is prefetched: it is laid out while this one runs. With
`run_ahead` it is also launched, so the device works while the engine detokenizes and schedules. If
the engine then schedules something else, the prefetched step is discarded. That is safe, because
it wrote KV only past the end of each sequence.

A prompt that arrives meanwhile joins the step that is launched early, as its caller needs no result
before its last token (see `Capacity.runs_ahead`). So arrivals do not leave the device idle.

A step changes a recurrent state for good, so none is prefetched for a model that has one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import numpy as np

from arriero.backends.contract import (
    MAX_TOP_LOGPROBS,
    NO_TOKEN,
    Choice,
    Chunk,
    ChunkResult,
    Description,
)
from arriero.backends.paged.adapters import LoadedAdapters, LoraPools
from arriero.backends.paged.layout import (
    Shapes,
    Span,
    advance_step,
    lay_out,
    step_packing,
    with_window_pages,
)
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.pages import Pages
from arriero.backends.paged.sampling_metadata import (
    SampleRow,
    SamplingMetadata,
    advance_sampling,
    lay_out_sampling,
)
from arriero.backends.paged.states import StateRows
from arriero.backends.paged.window_pages import Extent, WindowedPages
from arriero.model.adapters.adapter import Adapter

Launched = TypeVar("Launched")


class Runner(Protocol[Launched]):
    def launch(self, bucket: int, step: Int32Buffer, sampling: SamplingMetadata | None) -> Launched:
        """Starts a step without waiting for it. Steps run in the order of their launch."""

    def fetch(self, launched: Launched) -> Int32Buffer:
        """Waits for a step, and returns one int32 row for each `SampleRow`.

        A row has the token (-1 if none has a finite score) and the bits of its float32 logprob.
        If any row wants top logprobs, MAX_TOP_LOGPROBS tokens follow, and then their logprobs.
        """

    def close(self) -> None: ...


@dataclass(slots=True)
class _InFlightStep(Generic[Launched]):
    """A step that has been laid out, and whose output has not been fetched."""

    bucket: int
    step: Int32Buffer
    sampling: SamplingMetadata | None
    rows: list[SampleRow]
    first_row: dict[int, int]
    """Each slot's first index in `rows`. A slot is removed if its result must not be used."""
    only_decodes: bool
    extents: Sequence[Extent] = ()
    """Only with recurrent states or a pool for windows."""
    launched: Launched | None = None
    input_tokens: dict[int, int] = field(default_factory=dict)
    """In a prefetched step, each slot's input token, once the step before has been fetched."""


class PagedBackend(Generic[Launched]):
    def __init__(
        self,
        runner: Runner[Launched],
        shapes: Shapes,
        description: Description,
        vocab_size: int,
        run_ahead: bool,
        pools: LoraPools | None = None,
    ) -> None:
        """`pools` is required if the capacity has LoRA ranks."""
        run_ahead = run_ahead and not shapes.capacity.recurrent
        self.capacity = capacity = replace(shapes.capacity, shares_pages=True, runs_ahead=run_ahead)
        self.description = description
        self._runner = runner
        self._shapes = shapes
        self._vocab_size = vocab_size
        self._run_ahead = run_ahead
        sizes, window = (capacity.all_slots, shapes.pages - 1, shapes.page_tokens), None
        if capacity.window_tokens:
            window = WindowedPages(*sizes, capacity.window_tokens, shapes.window_pages - 1)
        self._window_pages = window
        self._pages = window or Pages(*sizes)
        self._states = StateRows(capacity.all_slots) if capacity.recurrent else None
        self._prefetched_step: _InFlightStep[Launched] | None = None
        self._adapters = LoadedAdapters(pools, capacity.lora_ranks) if pools else None

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        steps, remaining = [], chunks
        if prefetched := self._take_prefetched(chunks):
            steps = [self._launch(prefetched)]
            remaining = [c for c in chunks if c.slot not in prefetched.first_row]
            needs_results = any(c.draw or c.scored for c in remaining)
            if not needs_results and self._prefetch_next(chunks, prefetched, add_prompts=True):
                remaining = ()
        if self._states:
            steps = [self._launch_chunks(turn) for turn in self._states.in_turns(chunks)]
        elif remaining:
            steps.append(self._launch_chunks(remaining))
            if not prefetched and self._is_predictable(chunks):
                self._prefetch_next(chunks, steps[0], add_prompts=False)

        results: dict[int, ChunkResult] = {}
        for current in steps:
            self._read_results(current, chunks, results)
        return [results.get(chunk.slot) or ChunkResult() for chunk in chunks]

    def _launch_chunks(self, chunks: Sequence[Chunk]) -> _InFlightStep[Launched]:
        spans = [Span(c.slot, c.start, c.tokens, c.outputs) for c in chunks]
        rows = [row for chunk in chunks for row in _sample_rows(chunk)]
        return self._launch(self._lay_out(spans, rows, chunks))

    def _is_predictable(self, chunks: Sequence[Chunk]) -> bool:
        """Whether the next step is likely to be known before this one's results are."""
        decodes = [c.prompt_length < c.end == c.start + 1 and c.draw for c in chunks]
        return (any if self._run_ahead else all)(decodes) and all(map(_is_plain, chunks))

    def _read_results(
        self,
        current: _InFlightStep[Launched],
        chunks: Sequence[Chunk],
        results: dict[int, ChunkResult],
    ) -> None:
        assert current.launched is not None
        output = self._runner.fetch(current.launched)
        tokens, logprobs = output[:, 0].tolist(), output[:, 1].view(np.float32).tolist()
        inputs = self._prefetched_step.input_tokens if self._prefetched_step else {}
        for chunk in chunks:
            if (row := current.first_row.get(chunk.slot)) is None:
                continue
            inputs[chunk.slot] = token = tokens[row]
            if token < 0 or chunk.drafts or chunk.scored or chunk.sampling.top_logprobs:
                results[chunk.slot] = _result(chunk, output[row:])
            else:
                logprob = None if chunk.sampling.logprobs == "none" else logprobs[row]
                results[chunk.slot] = ChunkResult([Choice(token, logprob)], [])

    def _take_prefetched(self, chunks: Sequence[Chunk]) -> _InFlightStep[Launched] | None:
        """Returns the prefetched step, with only the slots whose chunks it predicted correctly."""
        prefetched, self._prefetched_step = self._prefetched_step, None
        if prefetched is None:
            return None
        matching = {chunk.slot for chunk in chunks if _matches_prefetched(chunk, prefetched)}
        if prefetched.launched is None and not len(matching) == len(chunks) == len(prefetched.rows):
            matching = set()  # It has not run yet, and one new step costs less than two.
        for slot in prefetched.first_row.keys() - matching:
            self._pages.truncate(slot, prefetched.rows[prefetched.first_row.pop(slot)].length - 1)
        return prefetched if matching else None

    def _launch(self, current: _InFlightStep[Launched]) -> _InFlightStep[Launched]:
        if current.launched is None:
            bucket, step = current.bucket, current.step
            if window := self._window_pages:  # Not earlier, as the step might never have run.
                window.start_step(current.extents)
                step = with_window_pages(step, self._shapes, bucket, window.twin_of)
            current.launched = self._runner.launch(bucket, step, current.sampling)
        return current

    def _lay_out(
        self, spans: list[Span], rows: list[SampleRow], chunks: Sequence[Chunk]
    ) -> _InFlightStep[Launched]:
        first_row, count, only_decodes = {}, 0, True
        for slot, start, tokens, outputs in spans:
            self._pages.extend(slot, start + len(tokens))
            only_decodes = only_decodes and len(tokens) == len(outputs) == 1
            if outputs:
                first_row[slot], count = count, count + len(outputs)
        bucket, step = lay_out(spans, self._pages, self._shapes)
        if self._adapters:
            of_slot = {chunk.slot: chunk.adapter for chunk in chunks}
            parts = step_packing(self._shapes, bucket).parts(step)
            self._adapters.mark(parts, [of_slot[span.slot] for span in spans])
        extents: list[Extent] = []
        if self._states or self._window_pages:
            extents = [(slot, start, start + len(tokens)) for slot, start, tokens, _ in spans]
        if self._states:
            parts = step_packing(self._shapes, bucket).parts(step)
            moves = np.array([self._states.advance(slot, end) for slot, _, end in extents])
            parts["state_sources"][: len(spans)], parts["state_targets"][: len(spans)] = moves.T
        sampling = (
            lay_out_sampling(rows, self._pages, self._shapes, self._vocab_size) if rows else None
        )
        return _InFlightStep(bucket, step, sampling, rows, first_row, only_decodes, extents)

    def _prefetch_next(
        self, chunks: Sequence[Chunk], current: _InFlightStep[Launched], add_prompts: bool
    ) -> bool:
        """Lays out the step that would follow `current`. Returns whether it fits.

        With `add_prompts` it also computes the chunks that draw nothing, which `current` lacks.
        """
        pages, capacity = self._pages, self.capacity
        decodes = [c for c in chunks if c.draw]
        rows = [SampleRow(c.slot, c.end + 1, c.prompt_length, c.sampling) for c in decodes]
        new_page_rows = [n for n, c in enumerate(decodes) if not c.end % pages.page_tokens]
        prompts, inputs = [], {}
        for c in [c for c in chunks if not c.draw]:
            start = c.start if add_prompts else c.end
            if c.end + 1 == len(c.history) and not c.sampling.watermark:
                prompts.append(Span(c.slot, start, c.history[start:], [c.end]))
                rows.append(SampleRow(c.slot, c.end + 1, c.prompt_length, c.sampling))
                inputs[c.slot] = c.history[c.end]
            elif add_prompts:
                prompts.append(Span(c.slot, start, c.tokens, []))
        new_pages = sum([pages.pages_needed(s.slot, s.start + len(s.tokens)) for s in prompts])
        if (
            len(new_page_rows) + new_pages > pages.free
            or len(decodes) + sum([len(span.tokens) for span in prompts]) > capacity.step_tokens
            or len(rows) > capacity.step_outputs
            or max([row.length for row in rows]) > capacity.sequence_tokens
        ):
            return False

        same_rows = [row.slot for row in rows] == [row.slot for row in current.rows]
        if same_rows and current.only_decodes and not prompts:
            following = self._advance(current, rows, new_page_rows)
        else:
            row_of = current.first_row
            spans = [Span(c.slot, c.end, (-1 - row_of[c.slot],), (c.end,)) for c in decodes]
            following = self._lay_out(spans + prompts, rows, chunks)
        following.input_tokens = inputs
        self._prefetched_step = self._launch(following) if self._run_ahead else following
        return True

    def _advance(
        self, current: _InFlightStep[Launched], rows: list[SampleRow], new_page_rows: list[int]
    ) -> _InFlightStep[Launched]:
        """The same sequences are in the same rows, so the previous buffers need only an update."""
        assert current.sampling
        for number in new_page_rows:
            self._pages.extend(rows[number].slot, rows[number].length)
        tables = {number: self._pages.of_slot[rows[number].slot] for number in new_page_rows}
        step = advance_step(current.step, self._shapes, current.bucket, len(rows), tables)
        sampling = advance_sampling(current.sampling, self._shapes, tables)
        first_row = dict(current.first_row)
        extents = [(slot, end, end + 1) for slot, _, end in current.extents]
        return _InFlightStep(current.bucket, step, sampling, rows, first_row, True, extents)

    def share(self, source: int, target: int, length: int) -> int:
        if self._states is None:
            return self._pages.share(source, target, length)
        if length != self._states.lengths[source] or length % self.capacity.page_tokens:
            return 0
        self._states.share(source, target)
        return self._pages.share(source, target, length)

    def truncate(self, slot: int, length: int) -> int:
        if self._prefetched_step:
            self._prefetched_step.first_row.pop(slot, None)
        if self._states and length < self._states.lengths[slot]:
            self._states.release(slot)
            length = 0
        return self._pages.truncate(slot, length)

    def release(self, slot: int) -> None:
        self.truncate(slot, 0)

    def add_adapter(self, adapter_id: int, adapter: Adapter) -> None:
        """A prefetched step stays valid, as no sequence that goes on reads the rows that change."""
        assert self._adapters
        self._adapters.add(adapter_id, adapter)

    def remove_adapter(self, adapter_id: int) -> None:
        assert self._adapters
        self._adapters.remove(adapter_id)

    def close(self) -> None:
        self._prefetched_step = self._adapters = None
        self._runner.close()


def _is_plain(chunk: Chunk) -> bool:
    """Whether the chunk draws at most one token, with no host input that depends on the last."""
    return not (chunk.drafts or chunk.scored or chunk.allowed or chunk.sampling.watermark)


def _matches_prefetched(chunk: Chunk, prefetched: _InFlightStep[Launched]) -> bool:
    if (number := prefetched.first_row.get(chunk.slot)) is None:
        return False
    return (
        chunk.draw
        and chunk.end == chunk.start + 1
        and prefetched.input_tokens.get(chunk.slot) == chunk.history[chunk.start]
        and prefetched.rows[number][1:4] == (chunk.end, chunk.prompt_length, chunk.sampling)
        and _is_plain(chunk)
    )


def _sample_rows(chunk: Chunk) -> list[SampleRow]:
    slot, history, prompt, sampling = chunk.slot, chunk.history, chunk.prompt_length, chunk.sampling
    rows = [SampleRow(slot, at + 1, prompt, sampling, given=history[at + 1]) for at in chunk.scored]
    if chunk.draw:
        for offset, last in enumerate([history[chunk.end - 1], *chunk.drafts]):
            rows.append(
                SampleRow(slot, chunk.end + offset, prompt, sampling, last, -1, chunk.allowed)
            )
    return rows


def _result(chunk: Chunk, output: Int32Buffer) -> ChunkResult:
    result, scored = ChunkResult(), len(chunk.scored)
    for number in range(len(chunk.outputs)):
        if output[number, 0] < 0:
            return ChunkResult(error=NO_TOKEN)
        drawn = number - scored
        if drawn >= 0 and chunk.sampling.logprobs == "none":
            choice = Choice(int(output[number, 0]))
        else:
            choice = _choice(output[number], chunk.sampling.top_logprobs)
        (result.scored if drawn < 0 else result.drawn).append(choice)
        if 0 <= drawn < len(chunk.drafts) and choice.token != chunk.drafts[drawn]:
            break
    return result


def _choice(output: Int32Buffer, top: int) -> Choice:
    floats = output.view(np.float32)
    tokens, logprobs = output[2:][:top].tolist(), floats[2 + MAX_TOP_LOGPROBS :][:top].tolist()
    best = [pair for pair in zip(tokens, logprobs, strict=True) if math.isfinite(pair[1])]
    return Choice(int(output[0]), float(floats[1]), best)
