"""The real HTTP and gRPC server, on a thread of this process and on loopback."""

import asyncio
import contextlib
import tempfile
import threading
from pathlib import Path

import httpx2
import uvloop

from arriero.api import listeners
from arriero.api.server import Server, ServerSettings
from arriero.errors import Setting


class InProcessServer:
    def __init__(self, model, settings=None):
        self.model = model
        self._settings = settings or {}

    def begin_drain(self):
        with contextlib.suppress(RuntimeError):  # It has drained already.
            self._loop.call_soon_threadsafe(self._stop.set)

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        http, grpc = (listeners.bind("127.0.0.1", 0, Setting("port")) for _ in range(2))
        self.port = http.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.grpc = f"127.0.0.1:{grpc.getsockname()[1]}"
        socket = listeners.shard_socket(str(Path(self._folder.name, "shard")))
        self.socket = f"unix://{socket}"
        self._server = Server(self.model, ServerSettings(http, grpc, socket, **self._settings))
        ready = threading.Event()

        async def run():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            async with self._server.running():
                ready.set()
                await self._stop.wait()

        self.thread = threading.Thread(target=uvloop.run, args=(run(),), daemon=True)
        self.thread.start()
        assert ready.wait(60)
        self.http = httpx2.Client(base_url=self.url, timeout=60)
        return self

    def __exit__(self, *_):
        self.http.close()
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._server.abort_drain)
        self.begin_drain()
        self.thread.join(60)
        self._folder.cleanup()
