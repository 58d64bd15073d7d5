"""Shares a fixed pool of LoRA ranks among adapters, so that loading one changes no shape.

Each linear layer has two pools, A as [ranks, inputs] and B transposed as [ranks, outputs]. An
adapter owns the same rows in every pool, which need not be adjacent. A step lists each token's
adapter and each row's owner, and a layer adds where(owner == adapter, x A^T, 0) B^T to its output.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from arriero.backends.paged.packing import Int32Buffer
from arriero.errors import ModelError
from arriero.model.adapters.adapter import Adapter

BLOCK_RANKS = 16  # Rows in each write. Fixed, so that loading compiles nothing and sends little.

_BASE, _FREE = 0, -1
# 0 where a step's message has its bucket; the bytes of the name; the inputs; the outputs.
_HEADER = struct.Struct("<4I")


class LoraBlock(NamedTuple):
    """New values for some rows of one linear layer's pools, before any sharding."""

    name: str
    rows: Int32Buffer
    """[BLOCK_RANKS]. A row may be repeated, with the same values."""
    a: NDArray[np.float32]
    """[BLOCK_RANKS, inputs]"""
    b: NDArray[np.float32]
    """[BLOCK_RANKS, outputs]"""


class LoraPools(Protocol):
    @property
    def targets(self) -> Mapping[str, tuple[int, int]]:
        """The inputs and outputs of each linear layer that has pools, by transformers' name."""

    def write(self, block: LoraBlock) -> None:
        """Takes effect after the steps that have been launched, and before any other."""


class LoadedAdapters:
    def __init__(self, pools: LoraPools, ranks: int) -> None:
        self._pools = pools
        self._owners = np.full(ranks, _FREE, np.int32)
        # An id may outgrow int32, so a step calls an adapter by its first row plus 1.
        self._tags = {0: _BASE}
        self._written = {name: np.zeros(ranks, bool) for name in pools.targets}

    def add(self, adapter_id: int, adapter: Adapter) -> None:
        targets, modules = self._pools.targets, {each.name: each for each in adapter.modules}
        for name, each in modules.items():
            if targets.get(name) != (each.inputs, each.outputs):
                raise ModelError(
                    f"The adapter changes {name}, which here is not a linear layer of that size "
                    "that every token passes through; merge the adapter into its base model."
                )
        rows = np.flatnonzero(self._owners == _FREE)[: adapter.rank].astype(np.int32)
        assert 0 < len(rows) == adapter.rank
        for name, written in self._written.items():
            rank = 0
            if module := modules.get(name):
                rank, (a, b) = module.rank, map(np.asarray, adapter.read(module))
                written[rows[:rank]] = True
                self._write(name, rows[:rank], a, b.T)
            unused = rows[rank:]
            if len(stale := unused[written[unused]]):  # An earlier owner's weights.
                a, b = (np.zeros((len(stale), size), np.float32) for size in targets[name])
                self._write(name, stale, a, b)
                written[stale] = False
        # Last, so that the rows stay free if a module cannot be read.
        self._owners[rows] = self._tags[adapter_id] = int(rows[0]) + 1

    def _write(
        self, name: str, rows: Int32Buffer, a: NDArray[np.float32], b: NDArray[np.float32]
    ) -> None:
        for first in range(0, len(rows), BLOCK_RANKS):
            taken = np.arange(first, first + BLOCK_RANKS).clip(max=len(rows) - 1)
            self._pools.write(LoraBlock(name, rows[taken], a[taken], b[taken]))

    def remove(self, adapter_id: int) -> None:
        self._owners[self._owners == self._tags.pop(adapter_id)] = _FREE

    def mark(self, step: Mapping[str, Int32Buffer], ids: Sequence[int]) -> None:
        """Fills in a step's parts for LoRA, from the adapter of each of its sequences."""
        counts = np.diff(step["starts"][: len(ids) + 1])
        tags = np.repeat([self._tags[each] for each in ids], counts)
        step["adapters"][: len(tags)] = tags
        step["owners"][:] = self._owners


def pack_block(block: LoraBlock) -> bytes:
    name, (_, *arrays) = block.name.encode(), block
    header = _HEADER.pack(0, len(name), block.a.shape[1], block.b.shape[1])
    return b"".join([header, *(array.tobytes() for array in arrays), name])


def unpack_block(message: bytes) -> LoraBlock | None:
    """None if the message is a step."""
    bucket, length, inputs, outputs = _HEADER.unpack_from(message)
    if bucket:
        return None
    words = np.frombuffer(message[_HEADER.size : -length], np.float32).copy()
    rows, a, b = np.split(words, [BLOCK_RANKS, BLOCK_RANKS * (1 + inputs)])
    name = message[-length:].decode()
    return LoraBlock(name, rows.view(np.int32), a.reshape(-1, inputs), b.reshape(-1, outputs))
