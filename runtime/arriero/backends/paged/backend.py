"""The backend contract on any device that can launch a step without waiting for it.

While sequences only decode, the next step is known but for its tokens, and those are on the device.
So it is laid out while this one runs. With `run_ahead` it is launched then too, and the device
works while the engine detokenizes and schedules. If the engine then asks for something else, that
guess is dropped: it wrote only past the end of each sequence.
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
    def launch(self, bucket: int, step: Int32Buffer, draws: SamplingMetadata | None) -> Launched:
        """Returns at once. Steps run in the order of their launch."""

    def fetch(self, launched: Launched) -> Int32Buffer:
        """Waits. For each row: its token, or -1 if no token has a finite score; the bits of its
        logprob; and, if any row wants them, MAX_TOP_LOGPROBS tokens and then their logprobs."""

    def close(self) -> None: ...


@dataclass(slots=True)
class _Flight(Generic[Launched]):
    bucket: int
    step: Int32Buffer
    draws: SamplingMetadata | None
    rows: list[SampleRow]
    first_row: dict[int, int]
    """By slot. A slot that changes is taken out."""
    launched: Launched | None = None
    fed: dict[int, int] = field(default_factory=dict)
    """Of a guess: the token that each slot got, once it is known."""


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
        self._guess: _Flight[Launched] | None = None

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        flights, fresh = [], chunks
        if guess := self._confirmed(chunks):
            flights, fresh = [guess], [c for c in chunks if c.slot not in guess.first_row]
        if fresh:
            spans = [Span(c.slot, c.start, c.tokens, c.outputs) for c in fresh]
            flights.append(self._lay_out(spans, [row for c in fresh for row in _rows(c)]))
        launches = [self._launch(flight) for flight in flights]
        if not fresh or (not guess and all(map(_only_decodes, chunks))):
            self._guess = self._following(chunks, flights[0])
            if self._guess and self._run_ahead:
                self._launch(self._guess)

        results = {}
        for flight, launched in zip(flights, launches, strict=True):
            words = self._runner.fetch(launched)
            tokens = words[:, 0].tolist()
            for chunk in chunks:
                if (first := flight.first_row.get(chunk.slot)) is None:
                    continue
                if flight is guess and tokens[first] >= 0 and chunk.sampling.logprobs == "none":
                    results[chunk.slot] = ChunkResult([Choice(tokens[first])])
                else:
                    results[chunk.slot] = _result(chunk, words[first:])
                if self._guess:
                    self._guess.fed[chunk.slot] = tokens[first]
        return [results[chunk.slot] for chunk in chunks]

    def _confirmed(self, chunks: Sequence[Chunk]) -> _Flight[Launched] | None:
        """The guess, cut down to the chunks that it got right."""
        guess, self._guess = self._guess, None
        if guess is None:
            return None
        right = {chunk.slot for chunk in chunks if _was_guessed(chunk, guess)}
        if guess.launched is None and not len(right) == len(chunks) == len(guess.rows):
            right = set()  # Nothing is spent yet, and one step costs less than two.
        for slot in guess.first_row.keys() - right:
            self._pages.truncate(slot, guess.rows[guess.first_row.pop(slot)].length - 1)
        return guess if right else None

    def _launch(self, flight: _Flight[Launched]) -> Launched:
        if flight.launched is None:
            flight.launched = self._runner.launch(flight.bucket, flight.step, flight.draws)
        return flight.launched

    def _lay_out(self, spans: list[Span], rows: list[SampleRow]) -> _Flight[Launched]:
        first_row, count = {}, 0
        for span in spans:
            self._pages.extend(span.slot, span.start + len(span.tokens))
            first_row[span.slot], count = count, count + len(span.outputs)
        bucket, step = lay_out(spans, self._pages, self._shapes)
        draws = (
            lay_out_sampling(rows, self._pages, self._shapes, self._vocab_size) if rows else None
        )
        return _Flight(bucket, step, draws, rows, first_row)

    def _following(
        self, chunks: Sequence[Chunk], flight: _Flight[Launched]
    ) -> _Flight[Launched] | None:
        pages, limit = self._pages, self.capacity.sequence_tokens
        rows = [SampleRow(c.slot, c.end + 1, c.prompt_length, c.sampling) for c in chunks]
        turning = [n for n, c in enumerate(chunks) if not c.end % pages.page_tokens]
        if len(turning) > pages.free or any(row.length > limit for row in rows):
            return None
        first_row = {row.slot: number for number, row in enumerate(rows)}
        if first_row != flight.first_row or len(rows) != len(flight.rows) or not flight.draws:
            spans = [Span(c.slot, c.end, [-1 - flight.first_row[c.slot]], [c.end]) for c in chunks]
            return self._lay_out(spans, rows)
        # The same sequences in the same rows, so nearly all of the arrays stay as they are.
        for number in turning:
            pages.extend(rows[number].slot, rows[number].length)
        tables = {number: pages.of_slot[rows[number].slot] for number in turning}
        step = advance_step(flight.step, self._shapes, flight.bucket, len(rows), tables)
        draws = advance_sampling(flight.draws, self._shapes, tables)
        return _Flight(flight.bucket, step, draws, rows, first_row)

    def share(self, source: int, target: int, length: int) -> int:
        return self._pages.share(source, target, length)

    def truncate(self, slot: int, length: int) -> int:
        if self._guess:
            self._guess.first_row.pop(slot, None)
        return self._pages.truncate(slot, length)

    def save(self, slot: int) -> object:
        raise NotImplementedError("A paged backend's capacity has no host_tokens.")

    def restore(self, slot: int, saved: object) -> bool:
        return False

    def release(self, slot: int) -> None:
        self.truncate(slot, 0)

    def close(self) -> None:
        self._guess = None
        self._runner.close()


def _only_decodes(chunk: Chunk) -> bool:
    """And needs nothing from the host that depends on the token before."""
    plain = not (chunk.drafts or chunk.scored or chunk.allowed or chunk.sampling.watermark)
    return plain and chunk.draw and chunk.prompt_length < chunk.end == chunk.start + 1


def _was_guessed(chunk: Chunk, guess: _Flight[Launched]) -> bool:
    if chunk.slot not in guess.first_row or not _only_decodes(chunk):
        return False
    row = guess.rows[guess.first_row[chunk.slot]]
    same_token = guess.fed.get(chunk.slot) == chunk.history[chunk.start]
    return same_token and row[1:4] == (chunk.end, chunk.prompt_length, chunk.sampling)


def _rows(chunk: Chunk) -> list[SampleRow]:
    slot, history, prompt, sampling = chunk.slot, chunk.history, chunk.prompt_length, chunk.sampling
    rows = [SampleRow(slot, at + 1, prompt, sampling, given=history[at + 1]) for at in chunk.scored]
    if chunk.draw:
        for offset, last in enumerate([history[chunk.end - 1], *chunk.drafts]):
            rows.append(
                SampleRow(slot, chunk.end + offset, prompt, sampling, last, -1, chunk.allowed)
            )
    return rows


def _result(chunk: Chunk, words: Int32Buffer) -> ChunkResult:
    result, scored = ChunkResult(), len(chunk.scored)
    for number in range(len(chunk.outputs)):
        if words[number, 0] < 0:
            return ChunkResult(error=NO_TOKEN)
        drawn = number - scored
        if drawn >= 0 and chunk.sampling.logprobs == "none":
            choice = Choice(int(words[number, 0]))
        else:
            choice = _choice(words[number], chunk.sampling.top_logprobs)
        (result.scored if drawn < 0 else result.drawn).append(choice)
        if 0 <= drawn < len(chunk.drafts) and choice.token != chunk.drafts[drawn]:
            break
    return result


def _choice(words: Int32Buffer, top: int) -> Choice:
    floats = words.view(np.float32)
    tokens, logprobs = words[2:][:top].tolist(), floats[2 + MAX_TOP_LOGPROBS :][:top].tolist()
    best = [pair for pair in zip(tokens, logprobs, strict=True) if math.isfinite(pair[1])]
    return Choice(int(words[0]), float(floats[1]), best)
