"""Owns the memory that the C library is given pointers to."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from arriero.units import MIB

_HUGE_PAGE = 2 * MIB
_REGION_BYTES = 256 * MIB
_CACHE_LINE = 64


def mapped(nbytes: int, huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed memory that goes back to the system with the last view of it."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    if huge_pages:  # A step reads all of the weights, far more than the TLB covers.
        with contextlib.suppress(OSError):  # A kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Arena:
    """Hands out zeroed memory, which takes no RAM until it is touched. All is freed together."""

    def __init__(self, huge_pages: bool) -> None:
        self._huge_pages = huge_pages
        self._regions: list[NDArray[np.uint8]] = []
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes > len(self._free):
            self._free = self._map(max(nbytes, _REGION_BYTES))
        taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % _CACHE_LINE :]
        return taken

    def _map(self, nbytes: int) -> NDArray[np.uint8]:
        region = mapped(nbytes + 2 * _HUGE_PAGE, self._huge_pages)
        self._regions.append(region)
        return region[-region.ctypes.data % _HUGE_PAGE :]
