"""Detects writes to memory-mapped weight files, which would change a running backend's weights."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from arriero.backends.contract import Backend
from arriero.backends.pooling.contract import PoolingBackend
from arriero.errors import ModelError
from arriero.model.sources.weight_files import WeightFile

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5

_B = TypeVar("_B", bound=Backend | PoolingBackend)


def guard(backend: _B, files: list[WeightFile], on_lost: Callable[[str], None]) -> _B:
    """Wraps `backend`, so that a step raises if a file changed before or during it.

    A thread also polls the files, and calls `on_lost` with the cause even if no step is running.
    """
    return cast(_B, _GuardedBackend(backend, files, on_lost))


class _GuardedBackend:
    def __init__(
        self,
        backend: Backend | PoolingBackend,
        files: list[WeightFile],
        on_lost: Callable[[str], None],
    ) -> None:
        self._backend = backend
        self._files = files
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(on_lost,), name="weights", daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        """Forwards the rest, so that optional methods exist exactly if the backend has them."""
        found = getattr(self._backend, name)
        return partial(self._checked, found) if name in ("step", "pool") else found

    def _checked(self, run: Callable[[Any], object], work: object) -> object:
        self._check()
        results = run(work)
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
