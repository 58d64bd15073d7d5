"""Implements `PoolingBackend`. A step's inputs are packed into one run of the program."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from arriero.backends.contract import Description
from arriero.backends.native.bert import EncoderInputs
from arriero.backends.native.library import PAGE_TOKENS
from arriero.backends.native.runner import Runner
from arriero.backends.paged.layout import Span
from arriero.backends.pooling import pooler
from arriero.backends.pooling.contract import PoolingCapacity
from arriero.model.pooling.config import Encoding, PoolingMode
from arriero.model.pooling.weights import Dense


def needs_one_row(modes: Sequence[PoolingMode]) -> bool:
    """If so, most of the last layer runs on only that row of each input."""
    return tuple(modes) in (("cls",), ("lasttoken",))


@dataclass(frozen=True)
class Network:
    runner: Runner
    hidden: pooler.Floats
    """The last hidden state: a row for each token, or for each input if it `needs_one_row`."""
    encoder_inputs: EncoderInputs | None
    vocab_size: int
    pages: int
    """Of attention's keys and values. Each input takes whole pages, until the next layer."""


class NativePoolingBackend:
    def __init__(
        self,
        network: Network,
        modes: Sequence[PoolingMode],
        head: Sequence[Dense],
        capacity: PoolingCapacity,
        weight_type: str,
    ) -> None:
        self.capacity = capacity
        self.description = Description("native", "cpu", weight_type)
        self._network, self._modes, self._head = network, modes, head

    def pool(self, inputs: Sequence[Encoding]) -> list["array[float]"]:
        network, capacity = self._network, self.capacity
        lengths = [len(each.tokens) for each in inputs]
        if sum(lengths) > capacity.step_tokens or len(inputs) > capacity.step_inputs:
            raise ValueError("The step is larger than the backend's capacity.")
        pooled = [self._run(network, part) for part in _within(network.pages, inputs)]
        return pooler.through_head(np.concatenate(pooled), self._head)

    def _run(self, network: Network, inputs: Sequence[Encoding]) -> pooler.Floats:
        spans, tables, row, page = [], [], 0, 0
        for slot, each in enumerate(inputs):
            if not 0 <= min(each.tokens) <= max(each.tokens) < network.vocab_size:
                raise ValueError("A token is outside the model's vocabulary.")
            if network.encoder_inputs:
                network.encoder_inputs.write(row, each)
            spans.append(Span(slot, 0, each.tokens, self._outputs(each)))
            tables.append(array("i", range(page, page + _pages(each))))
            row, page = row + len(each.tokens), page + _pages(each)
        network.runner.run(spans, tables)
        if needs_one_row(self._modes):
            return network.hidden[: len(inputs)].copy()
        return pooler.pool(network.hidden[:row], inputs, self._modes)

    def _outputs(self, encoding: Encoding) -> list[int]:
        if not needs_one_row(self._modes):
            return []
        last = len(encoding.tokens) - 1
        return [min(encoding.unpooled, last) if self._modes[0] == "cls" else last]

    def close(self) -> None:
        """The threads end and the memory is freed, once any step that is running returns."""
        self.__dict__.pop("_network", None)


def _pages(encoding: Encoding) -> int:
    return -(-len(encoding.tokens) // PAGE_TOKENS)


def _within(pages: int, inputs: Sequence[Encoding]) -> Iterator[Sequence[Encoding]]:
    """Splits a step whose inputs are so short that their pages would not fit."""
    first = used = 0
    for number, each in enumerate(inputs):
        if used + _pages(each) > pages:
            yield inputs[first:number]
            first, used = number, 0
        used += _pages(each)
    yield inputs[first:]
