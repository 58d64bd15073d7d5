"""The backend contract on any device that can launch a step without waiting for it.

While sequences only decode, the next step is known but for its tokens, and those are on the device.
So it is launched before this step's result is fetched, and the device works while the engine
detokenizes and schedules. If the engine then asks for something else, that guess is dropped: it
wrote only past the end of each sequence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from arriero.backends.paged.draws import Draws, Row, lay_out_draws
from arriero.backends.paged.layout import Shapes, Span, lay_out
from arriero.backends.paged.packing import Words
from arriero.backends.paged.pages import Pages

Launched = TypeVar("Launched")


class Runner(Protocol[Launched]):
    def launch(self, bucket: int, step: Words, draws: Draws | None) -> Launched:
        """Returns at once. Steps run in the order of their launch."""

    def fetch(self, launched: Launched) -> Words:
        """Waits. For each row: its token, or -1 if no token has a finite score; the bits of its
        logprob; and, if any row wants them, MAX_TOP_LOGPROBS tokens and then their logprobs."""

    def close(self) -> None: ...


@dataclass
class _Flight(Generic[Launched]):
    launched: Launched
    rows: list[Row]
    first_row: dict[int, int]
    """By slot. A slot that changes is taken out."""
    fed: dict[int, int] = field(default_factory=dict)
    """Of a step that ran ahead: the token that each slot got, once it is known."""


class PagedBackend(Generic[Launched]):
    def __init__(
        self,
        runner: Runner[Launched],
        shapes: Shapes,
        description: Description,
        vocab_size: int,
        run_ahead: bool,
    ) -> None:
        self.capacity = capacity = shapes.capacity
        self.description = description
        self._runner = runner
        self._shapes = shapes
        self._vocab_size = vocab_size
        self._run_ahead = run_ahead
        page = capacity.page_tokens
        self._pages = Pages(capacity.slots, capacity.total_tokens // page, page)
        self._ahead: _Flight[Launched] | None = None

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        ahead, self._ahead = self._ahead, None
        flights = []
        if ahead:
            guessed = {chunk.slot for chunk in chunks if _was_guessed(chunk, ahead)}
            for slot in ahead.first_row.keys() - guessed:
                self._pages.truncate(slot, ahead.rows[ahead.first_row.pop(slot)].length - 1)
            flights += [ahead] if guessed else []
        if fresh := [c for c in chunks if not (ahead and c.slot in ahead.first_row)]:
            spans = [Span(c.slot, c.start, c.tokens, c.outputs) for c in fresh]
            flights.append(self._launch(spans, [row for c in fresh for row in _rows(c)]))
        if self._run_ahead and len(flights) == 1 and all(map(_only_decodes, chunks)):
            self._ahead = self._launch_next(chunks, flights[0])

        results = {}
        for flight in flights:
            words = self._runner.fetch(flight.launched)
            for chunk in chunks:
                if (first := flight.first_row.get(chunk.slot)) is not None:
                    results[chunk.slot] = _result(chunk, words[first:])
        if self._ahead:
            self._ahead.fed = {slot: r.drawn[0].token for slot, r in results.items() if r.drawn}
        return [results[chunk.slot] for chunk in chunks]

    def _launch(self, spans: list[Span], rows: list[Row]) -> _Flight[Launched]:
        first_row, count = {}, 0
        for span in spans:
            self._pages.extend(span.slot, span.start + len(span.tokens))
            first_row[span.slot], count = count, count + len(span.outputs)
        bucket, step = lay_out(spans, self._pages, self._shapes)
        draws = lay_out_draws(rows, self._pages, self._shapes, self._vocab_size) if rows else None
        return _Flight(self._runner.launch(bucket, step, draws), rows, first_row)

    def _launch_next(
        self, chunks: Sequence[Chunk], flight: _Flight[Launched]
    ) -> _Flight[Launched] | None:
        if max(chunk.end for chunk in chunks) >= self.capacity.sequence_tokens:
            return None
        if sum(self._pages.lacking(c.slot, c.end + 1) for c in chunks) > self._pages.free:
            return None
        spans = [Span(c.slot, c.end, [-1 - flight.first_row[c.slot]], [c.end]) for c in chunks]
        rows = [Row(c.slot, c.end + 1, c.prompt_length, c.sampling) for c in chunks]
        return self._launch(spans, rows)

    def share(self, source: int, target: int, length: int) -> int:
        return self._pages.share(source, target, length)

    def truncate(self, slot: int, length: int) -> int:
        if self._ahead:
            self._ahead.first_row.pop(slot, None)
        return self._pages.truncate(slot, length)

    def release(self, slot: int) -> None:
        self.truncate(slot, 0)

    def close(self) -> None:
        self._ahead = None
        self._runner.close()


def _only_decodes(chunk: Chunk) -> bool:
    """And needs nothing from the host that depends on the token before."""
    plain = not (chunk.drafts or chunk.scored or chunk.allowed or chunk.sampling.watermark)
    return plain and chunk.draw and chunk.prompt_length < chunk.end == chunk.start + 1


def _was_guessed(chunk: Chunk, ahead: _Flight[Launched]) -> bool:
    if chunk.slot not in ahead.first_row or not _only_decodes(chunk):
        return False
    guess = Row(chunk.slot, chunk.end, chunk.prompt_length, chunk.sampling)
    same_token = ahead.fed.get(chunk.slot) == chunk.history[chunk.start]
    return same_token and ahead.rows[ahead.first_row[chunk.slot]] == guess


def _rows(chunk: Chunk) -> list[Row]:
    slot, history, prompt, sampling = chunk.slot, chunk.history, chunk.prompt_length, chunk.sampling
    rows = [Row(slot, at + 1, prompt, sampling, given=history[at + 1]) for at in chunk.scored]
    if chunk.draw:
        for offset, last in enumerate([history[chunk.end - 1], *chunk.drafts]):
            rows.append(Row(slot, chunk.end + offset, prompt, sampling, last, -1, chunk.allowed))
    return rows


def _result(chunk: Chunk, words: Words) -> ChunkResult:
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


def _choice(words: Words, top: int) -> Choice:
    floats = words.view(np.float32)
    tokens, logprobs = words[2:][:top].tolist(), floats[2 + MAX_TOP_LOGPROBS :][:top].tolist()
    best = [pair for pair in zip(tokens, logprobs, strict=True) if math.isfinite(pair[1])]
    return Choice(int(words[0]), float(floats[1]), best)
