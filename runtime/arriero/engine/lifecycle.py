"""How an engine starts, fails and stops, whatever it computes."""

import abc
import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator
from typing import Protocol

from arriero.backends.contract import Description
from arriero.errors import Setting

log = logging.getLogger(__name__)

SHUTTING_DOWN = "The server is shutting down."


class Core(Protocol):
    """The part of an engine that has its own thread, and calls the backend."""

    thread: threading.Thread
    busy_since: float | None
    """When the running step began, by `time.monotonic`."""


class BaseEngine(abc.ABC):
    _core: Core

    def __init__(self, description: Description, step_timeout: float) -> None:
        self.description = description
        self.failure: str | None = None
        """Why the engine has stopped permanently, or None while it runs."""
        self._step_timeout = step_timeout

    @property
    @abc.abstractmethod
    def in_flight(self) -> int: ...

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._attach(asyncio.get_running_loop())
        self._core.thread.start()
        watchdog = asyncio.create_task(self._watchdog())
        try:
            yield
        finally:
            watchdog.cancel()
            self.stop()
            await asyncio.to_thread(self._core.thread.join, 5)

    def stop(self, reason: str = SHUTTING_DOWN) -> None:
        """Ends every unfinished request with an error."""
        self._fail(reason)

    @abc.abstractmethod
    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """Takes the loop that results go to, before the thread starts."""

    @abc.abstractmethod
    def _fail(self, reason: str) -> None:
        """Sets `failure` unless it is set, stops the thread and fails what is in flight."""

    async def _watchdog(self) -> None:
        while not self.failure:
            await asyncio.sleep(min(1.0, self._step_timeout / 4))
            since = self._core.busy_since
            if since is not None and time.monotonic() - since > self._step_timeout:
                self._fail(f"The engine is stuck: a step took over {self._step_timeout:g} s.")
                flag = Setting("step_timeout").as_flag()
                log.error("%s Raise %s if that is normal here.", self.failure, flag)
