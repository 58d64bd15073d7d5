"""Keeps the process from holding memory that it has freed."""

import ctypes
import gc
import threading
import time

from arriero.units import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
_TRIM_SECONDS = 0.5


def settle_memory(small_buffers: bool) -> None:
    """Hands back what loading used, and spares later collections the objects that stay.

    With `small_buffers`, freed memory goes on returning to the kernel. That slows large
    allocations, so it suits only a backend whose steps make none.
    """
    gc.collect()
    gc.freeze()
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # Not glibc.
        return
    libc.malloc_trim(0)
    if small_buffers:
        # Left alone, these rise with the largest block freed, and each thread keeps its own peak.
        libc.mallopt(_M_MMAP_THRESHOLD, MIB + MIB // 4)  # Above a row of logits in 64 bits.
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * MIB)
        threading.Thread(target=_keep_trimming, args=(libc,), name="heap", daemon=True).start()


def _keep_trimming(libc: ctypes.CDLL) -> None:
    """Small blocks leave holes in their thread's heap, which no other thread can use."""
    while True:
        time.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)
