"""Implements `Backend` on a paged KV cache in host memory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from arriero.backends.contract import (
    MIN_TEMPERATURE,
    NO_TOKEN,
    Capacity,
    Choice,
    Chunk,
    ChunkResult,
    Description,
)
from arriero.backends.native.adapters import PackedAdapters
from arriero.backends.native.library import Draw, LoraRun
from arriero.backends.native.runner import Runner
from arriero.backends.paged.layout import Span
from arriero.backends.paged.pages import Pages
from arriero.backends.sampler import finish_chunk
from arriero.model.adapters.adapter import Adapter


class NativeBackend:
    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        weight_type: str,
        adapters: PackedAdapters | None = None,
    ) -> None:
        self.capacity = replace(capacity, shares_pages=True)
        self.description = Description("native", "cpu", weight_type)
        self._runner = runner
        self._adapters = adapters or PackedAdapters({}, parts=0, panel_rows=1)
        self._vocab_size = runner.program.logits.shape[1]
        page = capacity.page_tokens
        self._pages = Pages(capacity.all_slots, capacity.total_tokens // page, page)

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        if not any(chunk.adapter for chunk in chunks):
            return self._step(chunks, ())
        adapters = self._adapters  # Keeps their memory, even if `close` is called meanwhile.
        # With an adapter's rows side by side, the kernels read its weights once.
        order = sorted(range(len(chunks)), key=lambda n: chunks[n].adapter)
        grouped, runs, row = [chunks[n] for n in order], [], 0
        for adapter, group in groupby(grouped, lambda chunk: chunk.adapter):
            count = sum(len(chunk.tokens) for chunk in group)
            if adapter:
                runs.append(LoraRun(adapters.address(adapter), row, count))
            row += count
        results = dict(zip(order, self._step(grouped, runs), strict=True))
        return [results[n] for n in range(len(chunks))]

    def _step(self, chunks: Sequence[Chunk], lora_runs: Sequence[LoraRun]) -> list[ChunkResult]:
        spans = [Span(chunk.slot, chunk.start, chunk.tokens, chunk.outputs) for chunk in chunks]
        first_rows, draws, rows = [], [], 0
        for chunk, span in zip(chunks, spans, strict=True):
            if not 0 <= min(span.tokens) <= max(span.tokens) < self._vocab_size:
                raise ValueError("A token is outside the model's vocabulary.")
            self._pages.extend(span.slot, span.start + len(span.tokens))
            if _kernel_can_sample(chunk):
                draws += [self._draw(chunk, rows + n, at + 1) for n, at in enumerate(span.outputs)]
            first_rows.append(rows)
            rows += len(span.outputs)

        tokens = self._runner.run(spans, self._pages.of_slot, draws, lora_runs)
        drawn = {draw.row: token for draw, token in zip(draws, tokens, strict=True)}
        return [
            _accept(chunk, drawn, row) if _kernel_can_sample(chunk) else self._finish(chunk, row)
            for chunk, row in zip(chunks, first_rows, strict=True)
        ]

    def _draw(self, chunk: Chunk, row: int, position: int) -> Draw:
        s = chunk.sampling
        temperature = s.temperature if s.temperature >= MIN_TEMPERATURE else 0
        top_k = min(max(s.top_k, 0), self._vocab_size)
        return Draw(s.seed, position, temperature, s.top_p, s.min_p, top_k, row)

    def _finish(self, chunk: Chunk, first_row: int) -> ChunkResult:
        logits = self._runner.program.logits
        rows = {position: first_row + n for n, position in enumerate(chunk.outputs)}
        return finish_chunk(chunk, lambda position: logits[rows[position]])

    def share(self, source: int, target: int, length: int) -> int:
        return self._pages.share(source, target, length)

    def truncate(self, slot: int, length: int) -> int:
        return self._pages.truncate(slot, length)

    def release(self, slot: int) -> None:
        self.truncate(slot, 0)

    def add_adapter(self, adapter_id: int, adapter: Adapter) -> None:
        self._adapters.add(adapter_id, adapter)

    def remove_adapter(self, adapter_id: int) -> None:
        self._adapters.remove(adapter_id)

    def close(self) -> None:
        """The threads end and the memory is freed, once any step that is running returns."""
        self.__dict__.pop("_runner", None)
        self.__dict__.pop("_adapters", None)


def _kernel_can_sample(chunk: Chunk) -> bool:
    """The kernel has temperature, top-k, top-p and min-p. The rest is left to sampler.py."""
    s = chunk.sampling
    penalized = s.relative_frequency_penalty or s.frequency_penalty or s.presence_penalty
    changes_logits = penalized or s.repetition_penalty != 1 or s.logit_bias or s.watermark
    reports = chunk.scored or s.logprobs != "none"
    return chunk.draw and s.typical_p >= 1 and not (changes_logits or chunk.allowed or reports)


def _accept(chunk: Chunk, drawn: dict[int, int], first_row: int) -> ChunkResult:
    """Takes the chunk's tokens up to the first that differs from its draft."""
    choices = []
    for row, draft in enumerate([*chunk.drafts, None], first_row):
        if drawn[row] < 0:
            return ChunkResult(error=NO_TOKEN)
        choices.append(Choice(drawn[row]))
        if drawn[row] != draft:
            break
    return ChunkResult(choices)
