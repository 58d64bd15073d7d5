"""Detects writes to memory-mapped weight files, which would change a running backend's weights."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

from arriero.backends.contract import Backend, Chunk, ChunkResult
from arriero.errors import ModelError
from arriero.model.sources.weight_files import WeightFile

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def guard(backend: Backend, files: list[WeightFile], on_lost: Callable[[str], None]) -> Backend:
    """Wraps `backend`, so that a step raises if a file changed before or during it.

    A thread also polls the files, and calls `on_lost` with the cause even if no step is running.
    """
    return cast(Backend, _GuardedBackend(backend, files, on_lost))


class _GuardedBackend:
    def __init__(
        self, backend: Backend, files: list[WeightFile], on_lost: Callable[[str], None]
    ) -> None:
        self._backend = backend
        self._files = files
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(on_lost,), name="weights", daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        """Forwards the rest, so that optional methods exist exactly if the backend has them."""
        return getattr(self._backend, name)

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        self._check()
        results = self._backend.step(chunks)
        self._check()
        return results

    def close(self) -> None:
        self._closed.set()
        self._backend.close()

    def _check(self) -> None:
        for file in self._files:
            file.check()

    def _watch(self, on_lost: Callable[[str], None]) -> None:
        try:
            for file in self._files:
                file.take_checksum()  # On this thread, so that start-up does not wait for it.
            log.debug("Took the checksums of the mapped files")
            while not self._closed.wait(_POLL_SECONDS):
                self._check()
        except ModelError as error:
            on_lost(str(error))
