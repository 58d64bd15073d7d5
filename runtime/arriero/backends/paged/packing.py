"""Packs several small arrays into one int32 buffer, so that they reach a device in one transfer."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Int32Buffer = NDArray[np.int32]


class Packing:
    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self._parts: dict[str, tuple[slice, tuple[int, ...]]] = {}
        self.size = 0
        for name, shape in shapes.items():
            self._parts[name] = slice(self.size, self.size + math.prod(shape)), shape
            self.size += math.prod(shape)

    def __iter__(self) -> Iterator[tuple[str, slice, tuple[int, ...]]]:
        return ((name, span, shape) for name, (span, shape) in self._parts.items())

    def offset(self, name: str) -> int:
        start: int = self._parts[name][0].start
        return start

    def new(self) -> tuple[Int32Buffer, dict[str, Int32Buffer]]:
        """A buffer of zeros, and views of its parts. Never reused: a device may still read it."""
        buffer = np.zeros(self.size, np.int32)
        return buffer, self.parts(buffer)

    def parts(self, buffer: Any) -> dict[str, Any]:
        """Views of each part of a numpy, JAX or torch buffer. A flat last part may be cut short."""
        return {
            name: buffer[span] if len(shape) == 1 else buffer[span].reshape(shape)
            for name, span, shape in self
        }
