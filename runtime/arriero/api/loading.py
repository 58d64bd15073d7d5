"""Answers on the HTTP port while the model loads: 503 to everything, with how far the load is."""

import asyncio
import json
import socket
import threading
from typing import NoReturn

from arriero import progress
from arriero.net.connection import Connection, Deadlines
from arriero.net.error_formats import ApiError, has_api_errors
from arriero.net.http_error import HttpError
from arriero.net.listener import Listener
from arriero.planning.reports import Stage

_MAX_CONNECTIONS = 32  # Few, as the download needs files too. More wait in the backlog.
_HEALTH_PATHS = ("/health", "/ping", "/")


class LoadingServer:
    """Runs on its own thread, as the main one is importing the real server."""

    def __init__(self, listening: socket.socket) -> None:
        # With its own copy, closing this server leaves the port open and its backlog as it is.
        self._listener = Listener(
            [listening.dup()], _MAX_CONNECTIONS, Deadlines(), _refuse, _error_body
        )
        self._loop = asyncio.new_event_loop()
        self._stop, self._stopped = asyncio.Event(), threading.Event()
        threading.Thread(target=self._run, name="loading", daemon=True).start()

    def hand_over(self) -> None:
        """Leaves new connections to the real server. Those already accepted get their answer."""
        self._loop.call_soon_threadsafe(self._stop.set)
        self._stopped.wait()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        with self._listener.accepting():
            await self._stop.wait()
            self._listener.stop_accepting()
            self._stopped.set()
            await self._listener.wait_for_connections()


def _stage() -> Stage:
    current = progress.current()
    return Stage(current.phase, current.percent) if current else Stage("Loading")


def _refuse(_: Connection) -> NoReturn:
    raise HttpError(503, f"The model is not ready yet ({_stage()}); retry.")


def _error_body(error: HttpError, path: str) -> bytes:
    if path in _HEALTH_PATHS:
        stage = _stage()
        body = {"error": "unhealthy", "error_type": "healthcheck", "reason": str(stage)}
        return json.dumps(body | {"phase": stage.phase, "percent": stage.percent}).encode()
    if has_api_errors(path):
        return json.dumps(ApiError(error.status, str(error)).body(path)).encode()
    return json.dumps({"error": str(error), "error_type": "unavailable"}).encode()
