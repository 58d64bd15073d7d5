"""Implements `Backend` with a paged KV cache, for any device that launches steps asynchronously.

When every sequence is decoding, the next step is known except for its input tokens, and those are
already on the device. So the next step is prefetched: it is laid out while this one runs. With
`run_ahead` it is also launched, so the device works while the engine detokenizes and schedules. If
the engine then schedules something else, the prefetched step is discarded. That is safe, because
it wrote KV only past the end of each sequence.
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
from arriero.backends.paged.layout import Shapes, Span, advance_step, lay_out
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.pages import Pages
from arriero.backends.paged.sampling_metadata import (
    SampleRow,
    SamplingMetadata,
    advance_sampling,
    lay_out_sampling,
)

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
    ) -> None:
        self.capacity = capacity = replace(shapes.capacity, shares_pages=True)
        self.description = description
        self._runner = runner
        self._shapes = shapes
        self._vocab_size = vocab_size
        self._run_ahead = run_ahead
        page = capacity.page_tokens
        self._pages = Pages(capacity.all_slots, capacity.total_tokens // page, page)
        self._prefetched_step: _InFlightStep[Launched] | None = None

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        steps, remaining = [], chunks
        if prefetched := self._take_prefetched(chunks):
            steps = [prefetched]
            remaining = [c for c in chunks if c.slot not in prefetched.first_row]
        if remaining:
            spans = [Span(c.slot, c.start, c.tokens, c.outputs) for c in remaining]
            steps.append(self._lay_out(spans, [row for c in remaining for row in _sample_rows(c)]))
        launches = [self._launch(current) for current in steps]
        if not remaining or (not prefetched and all(map(_is_plain_decode, chunks))):
            self._prefetched_step = self._prefetch_next(chunks, steps[0])
            if self._prefetched_step and self._run_ahead:
                self._launch(self._prefetched_step)

        results = {}
        for current, launched in zip(steps, launches, strict=True):
            output = self._runner.fetch(launched)
            tokens = output[:, 0].tolist()
            for chunk in chunks:
                if (first := current.first_row.get(chunk.slot)) is None:
                    continue
                if (
                    current is prefetched
                    and tokens[first] >= 0
                    and chunk.sampling.logprobs == "none"
                ):
                    results[chunk.slot] = ChunkResult([Choice(tokens[first])])
                else:
                    results[chunk.slot] = _result(chunk, output[first:])
                if self._prefetched_step:
                    self._prefetched_step.input_tokens[chunk.slot] = tokens[first]
        return [results[chunk.slot] for chunk in chunks]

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

    def _launch(self, current: _InFlightStep[Launched]) -> Launched:
        if current.launched is None:
            current.launched = self._runner.launch(current.bucket, current.step, current.sampling)
        return current.launched

    def _lay_out(self, spans: list[Span], rows: list[SampleRow]) -> _InFlightStep[Launched]:
        first_row, count = {}, 0
        for span in spans:
            self._pages.extend(span.slot, span.start + len(span.tokens))
            first_row[span.slot], count = count, count + len(span.outputs)
        bucket, step = lay_out(spans, self._pages, self._shapes)
        sampling = (
            lay_out_sampling(rows, self._pages, self._shapes, self._vocab_size) if rows else None
        )
        return _InFlightStep(bucket, step, sampling, rows, first_row)

    def _prefetch_next(
        self, chunks: Sequence[Chunk], current: _InFlightStep[Launched]
    ) -> _InFlightStep[Launched] | None:
        """Lays out the decode step that would follow `current`, if it fits."""
        pages, limit = self._pages, self.capacity.sequence_tokens
        rows = [SampleRow(c.slot, c.end + 1, c.prompt_length, c.sampling) for c in chunks]
        new_page_rows = [n for n, c in enumerate(chunks) if not c.end % pages.page_tokens]
        if len(new_page_rows) > pages.free or any(row.length > limit for row in rows):
            return None
        first_row = {row.slot: number for number, row in enumerate(rows)}
        if first_row != current.first_row or len(rows) != len(current.rows) or not current.sampling:
            spans = [Span(c.slot, c.end, [-1 - current.first_row[c.slot]], [c.end]) for c in chunks]
            return self._lay_out(spans, rows)
        # The same sequences are in the same rows, so the previous buffers need only an update.
        for number in new_page_rows:
            pages.extend(rows[number].slot, rows[number].length)
        tables = {number: pages.of_slot[rows[number].slot] for number in new_page_rows}
        step = advance_step(current.step, self._shapes, current.bucket, len(rows), tables)
        sampling = advance_sampling(current.sampling, self._shapes, tables)
        return _InFlightStep(current.bucket, step, sampling, rows, first_row)

    def share(self, source: int, target: int, length: int) -> int:
        return self._pages.share(source, target, length)

    def truncate(self, slot: int, length: int) -> int:
        if self._prefetched_step:
            self._prefetched_step.first_row.pop(slot, None)
        return self._pages.truncate(slot, length)

    def release(self, slot: int) -> None:
        self.truncate(slot, 0)

    def close(self) -> None:
        self._prefetched_step = None
        self._runner.close()


def _is_plain_decode(chunk: Chunk) -> bool:
    """Whether the chunk decodes one token, with no host input that depends on the previous one."""
    plain = not (chunk.drafts or chunk.scored or chunk.allowed or chunk.sampling.watermark)
    return plain and chunk.draw and chunk.prompt_length < chunk.end == chunk.start + 1


def _matches_prefetched(chunk: Chunk, prefetched: _InFlightStep[Launched]) -> bool:
    if chunk.slot not in prefetched.first_row or not _is_plain_decode(chunk):
        return False
    row = prefetched.rows[prefetched.first_row[chunk.slot]]
    same_token = prefetched.input_tokens.get(chunk.slot) == chunk.history[chunk.start]
    return same_token and row[1:4] == (chunk.end, chunk.prompt_length, chunk.sampling)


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
