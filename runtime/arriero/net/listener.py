"""Accepts connections up to a cap, and lets probes pass whatever else has arrived."""

import asyncio
import contextlib
import dataclasses
import socket
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence

from arriero.net.connection import WRITE_BUFFER_BYTES, Connection, Deadlines
from arriero.net.framing import MAX_HEAD_BYTES
from arriero.net.http_error import HttpError
from arriero.net.throttle import ThrottledQueue

_BACKLOG = 4096

_HEALTH = (b"GET /health", b"HEAD /health", b"GET /ping", b"GET / ")
_METRICS = b"GET /metrics"
_REQUESTS_PER_ROUND = 4  # Each takes the loop a millisecond or two, and a probe takes five rounds.
_ACCEPTS_PER_ROUND = 256
_GRACE_SECONDS = 0.2  # For a client to send its request before it counts as idle.
_RETRY_SECONDS = 0.02


class Listener:
    def __init__(
        self,
        sockets: Sequence[socket.socket],
        max_connections: int,
        deadlines: Deadlines,
        protocol_for: Callable[[Connection], asyncio.Protocol],
        error_body: Callable[[HttpError, str], bytes],
    ) -> None:
        self.deadlines = deadlines
        self.protocol_for = protocol_for
        self.error_body = error_body
        self.read_buffer = memoryview(bytearray(MAX_HEAD_BYTES))
        """Every read lands here first."""
        self.starved = False
        """A client waits to be accepted, and no connection could be closed for it."""
        self._sockets = sockets
        self._max_connections = max_connections
        self._connections: set[Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._health, self._metrics = ThrottledQueue(4 * _REQUESTS_PER_ROUND), ThrottledQueue(1)
        self._others = ThrottledQueue(_REQUESTS_PER_ROUND)

    @contextlib.contextmanager
    def accepting(self) -> Iterator[None]:
        """Leaving the block closes the port. Connections are their server's to close."""
        self._loop = asyncio.get_running_loop()
        for listening in self._sockets:
            listening.setblocking(False)
            self._loop.add_reader(listening.fileno(), self._accept, listening)
        self._spawn(self._enforce_deadlines())
        try:
            yield
        finally:
            for listening in self._sockets:
                self._loop.remove_reader(listening.fileno())
                listening.close()
            for task in self._tasks:
                task.cancel()
            for connection in [each for each in self._connections if each.is_new]:
                connection.drop()  # No server knows of it.

    def queue_for(self, unread: bytearray | None) -> ThrottledQueue:
        """`unread` is the start of a request, if that is what waits."""
        if unread and unread.startswith(_HEALTH):
            return self._health
        return self._metrics if unread and unread.startswith(_METRICS) else self._others

    def forget(self, connection: Connection) -> None:
        self._connections.discard(connection)

    def _accept(self, listening: socket.socket) -> None:
        """Many in a round. libuv takes one, so a probe would wait for all the work before it."""
        evictable: list[Connection] | None = None
        for count in range(_ACCEPTS_PER_ROUND):
            if full := len(self._connections) >= self._max_connections:
                evictable = self._evictable() if evictable is None else evictable
                while evictable and evictable[-1].has_request_in_transit():
                    evictable.pop()
                if not evictable:
                    if not count:  # Otherwise there may be no client left that waits.
                        self.starved = not self._many_are_new()
                        self._back_off(listening)
                    return
            try:
                client, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # Out of files or memory.
                self._back_off(listening)
                return
            connection = Connection(self)
            self._connections.add(connection)
            self._spawn(self._attach(client, connection))
            if full and evictable:
                evictable.pop().drop()

    def _evictable(self) -> list[Connection]:
        """The last goes first: the longest idle, of those that never sent a request if any."""
        before = time.monotonic() - _GRACE_SECONDS
        new_only = self._many_are_new()
        known = (each for each in self._connections if each.is_new or not new_only)
        idle = (each for each in known if each.since < before and each.is_evictable)
        return sorted(idle, key=lambda each: (each.is_new, -each.since))

    def _many_are_new(self) -> bool:
        """They soon prove busy or idle, so a flood of them need not cost the others theirs."""
        return 4 * sum(each.is_new for each in self._connections) >= self._max_connections

    def _back_off(self, listening: socket.socket) -> None:
        async def pause() -> None:
            await asyncio.sleep(_RETRY_SECONDS)
            self.starved = False
            self._loop.add_reader(listening.fileno(), self._accept, listening)

        self._loop.remove_reader(listening.fileno())
        self._spawn(pause())

    async def _attach(self, client: socket.socket, connection: Connection) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, client)
        except OSError:  # It has gone already.
            client.close()
            self.forget(connection)

    async def _enforce_deadlines(self) -> None:
        pause = min(1.0, min(dataclasses.astuple(self.deadlines)) / 4)
        while True:
            await asyncio.sleep(pause)
            now = time.monotonic()
            for connection in list(self._connections):
                connection.check(now)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def listen(bound: socket.socket) -> None:
    """Accepted sockets inherit the options."""
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel would take megabytes of a stream that is not read, and hide the stall.
    if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
        with contextlib.suppress(OSError):
            bound.setsockopt(socket.IPPROTO_TCP, option, WRITE_BUFFER_BYTES)
    bound.listen(_BACKLOG)
