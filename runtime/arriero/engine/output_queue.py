"""Carries updates from the engine's thread to the event loop.

Waking the loop, and with it a client, takes a core from the model. So while steps are quicker
than a reader could see, several go together. A first token and an end never wait.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable

from arriero.engine.core import StepOutputs

_INTERVAL_SECONDS = 0.03


class OutputQueue:
    def __init__(self, deliver: Callable[[StepOutputs], None]) -> None:
        self.loop: asyncio.AbstractEventLoop
        self._deliver = deliver
        self._waiting: deque[StepOutputs] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._posted_at = -math.inf

    def post(self, delivery: StepOutputs) -> None:
        """This and `call` are for the engine's thread."""
        before, self._posted_at = self._posted_at, time.monotonic()
        quick = self._posted_at - before < _INTERVAL_SECONDS / 2
        self._waiting.append(delivery)
        if not self._timer or any(
            update.finish or update.error or g.lockstep or g.output_length <= len(update.tokens)
            for g, update in delivery
        ):
            self.call(lambda: self._flush(again=quick and not delivery[0][0].lockstep))

    def call(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # A step may outlast the loop at shutdown.
            self.loop.call_soon_threadsafe(callback)

    def flush(self) -> None:
        self._flush(again=False)

    def _flush(self, again: bool) -> None:
        # The timer goes first. So `post` either sees none, or has added to what is taken here.
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
        if again and self._waiting:
            self._timer = self.loop.call_later(_INTERVAL_SECONDS, self._flush, True)
        while self._waiting:
            self._deliver(self._waiting.popleft())
