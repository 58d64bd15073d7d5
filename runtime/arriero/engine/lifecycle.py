"""How an engine starts, fails and stops, whatever it computes."""

import abc
import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable

from arriero.backends.contract import Description
from arriero.errors import Setting

log = logging.getLogger(__name__)

SHUTTING_DOWN = "The server is shutting down."


class Core(abc.ABC):
    """The part of an engine that has its own thread, and calls the backend."""

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self._on_failure = on_failure
        self._input_queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run_busy_loop, name="engine", daemon=True)
        self.busy_since: float | None = None
        """When the running step began, by `time.monotonic`."""

    def stop(self) -> None:
        self._input_queue.put(None)

    @abc.abstractmethod
    def _step(self) -> bool:
        """Returns whether there was anything to do."""

    def _idle_seconds(self) -> float | None:
        """How long an idle thread waits for a message before it tries a step anyway."""
        return None

    def _run_busy_loop(self) -> None:
        try:
            idle = True
            while self._process_input_queue(wait=idle):
                self.busy_since = time.monotonic()
                idle = not self._step()
                self.busy_since = None
        except Exception as error:
            log.exception("The engine has failed")
            self._on_failure(f"The engine has failed ({type(error).__name__}: {error}).")

    def _process_input_queue(self, wait: bool) -> bool:
        timeout = self._idle_seconds()
        while wait or not self._input_queue.empty():
            try:
                message = self._input_queue.get(timeout=timeout)
            except queue.Empty:
                break
            if message is None:
                return False
            message()
            wait = False
        return True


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
