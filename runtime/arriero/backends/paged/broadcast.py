"""Broadcasts the leader's steps and adapters to the followers, for programs that span all hosts."""

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any, Generic

import numpy as np

from arriero.backends.contract import MAX_LOGIT_BIASES
from arriero.backends.group.group import Group
from arriero.backends.paged.adapters import LoraBlock, LoraPools, pack_block, unpack_block
from arriero.backends.paged.backend import Launched, Runner
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.sampling_metadata import SamplingMetadata
from arriero.backends.paged.sparse import deflate, inflate

# The bucket; the metadata's rows, bucket and wants_top; the sizes of the four deflated arrays.
_HEADER = struct.Struct("<8I")


class BroadcastRunner(Generic[Launched]):
    def __init__(self, runner: Runner[Launched], group: Group) -> None:
        self._runner, self._group = runner, group

    def launch(self, bucket: int, step: Int32Buffer, metadata: SamplingMetadata | None) -> Launched:
        self._group.send(pack(bucket, step, metadata))
        return self._runner.launch(bucket, step, metadata)

    def fetch(self, launched: Launched) -> Int32Buffer:
        return self._runner.fetch(launched)

    def close(self) -> None:
        self._runner.close()


class BroadcastPools:
    """Sends each write to the others too, as only the leader reads an adapter."""

    def __init__(self, pools: LoraPools, send: Callable[[bytes], None]) -> None:
        self.targets = pools.targets
        self._pools, self._send = pools, send

    def write(self, block: LoraBlock) -> None:
        self._send(pack_block(block))
        self._pools.write(block)


def steps_among(messages: Iterable[bytes], pools: LoraPools | None) -> Iterator[bytes]:
    """Yields the messages that are steps, and writes those between them into the pools."""
    for message in messages:
        if pools and (block := unpack_block(message)):
            pools.write(block)
        else:
            yield message


def follow(runner: Runner[Any], messages: Iterable[bytes]) -> None:
    """A follower's loop: launches each step that the leader sends."""
    launched = None
    for message in messages:
        before, launched = launched, runner.launch(*unpack(message))
        # Fetching raises if a step failed. It lags one step, so that the device is never idle.
        if before is not None:
            runner.fetch(before)


def pack(bucket: int, step: Int32Buffer, metadata: SamplingMetadata | None) -> bytes:
    arrays = (
        (step, metadata.options, metadata.biases, metadata.masks)
        if metadata
        else (step, None, None, None)
    )
    parts = [b"" if array is None else deflate(array) for array in arrays]
    counts = (metadata.rows, metadata.bucket, metadata.wants_top) if metadata else (0, 0, 0)
    return b"".join([_HEADER.pack(bucket, *counts, *map(len, parts)), *parts])


def unpack(message: bytes) -> tuple[int, Int32Buffer, SamplingMetadata | None]:
    bucket, rows, outputs, wants_top, *sizes = _HEADER.unpack_from(message)
    step, options, biases, masks = (
        inflate(memoryview(message)[start:end]) if start < end else np.zeros(0, np.uint8)
        for start, end in pairwise(accumulate(sizes, initial=_HEADER.size))
    )
    metadata = SamplingMetadata(
        rows,
        outputs,
        options.view(np.int32),
        biases.view(np.int32).reshape(outputs, 2, MAX_LOGIT_BIASES) if len(biases) else None,
        masks.reshape(outputs, 2, -1) if len(masks) else None,
        bool(wants_top),
    )
    return bucket, step.view(np.int32), metadata if outputs else None
