"""A TCP connection between the leader and one follower: framed messages, and a heartbeat."""

import contextlib
import enum
import json
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

_HEADER = struct.Struct("<BI")  # The kind, and the bytes that follow.
_MAX_BYTES = 1 << 27  # A step with grammar masks in all of 1,024 rows takes 80 MB.
_HEARTBEAT_SECONDS = 0.5


class Kind(enum.IntEnum):
    HEARTBEAT = 0
    DATA = 1
    READY = 2
    LEAVING = 3
    """A follower was told to stop, and asks the leader to drain."""
    STOPPED = 4
    FAILED = 5
    """The payload is the reason."""


class Link:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.timeout = timeout
        """Seconds of silence after which the other host counts as gone."""
        self.own_address: str = connection.getsockname()[0].removeprefix("::ffff:")
        self.peer_address: str = connection.getpeername()[0].removeprefix("::ffff:")
        self.ended = threading.Event()
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._sending = threading.Lock()

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        """Ignores errors: the reading thread sees the same failure, and reports it."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(_HEADER.pack(kind, len(payload)) + payload)

    def receive(self, max_bytes: int = _MAX_BYTES) -> tuple[Kind, bytes]:
        """Returns the next message. A ConnectionError's text completes "Host N ..."."""
        number, size = _HEADER.unpack(self._read(_HEADER.size))
        if number > max(Kind) or size > max_bytes:
            raise ConnectionError("does not speak this protocol")
        return Kind(number), self._read(size)

    def start(
        self, on_message: Callable[[Kind, bytes], None], on_lost: Callable[[str], None]
    ) -> None:
        """Starts one thread that reads messages, and one that sends heartbeats."""

        def read() -> None:
            try:
                while True:
                    on_message(*self.receive())
            except ConnectionError as error:
                on_lost(str(error))
                self.ended.set()
                self.close()

        def send_heartbeats() -> None:
            while not self.ended.wait(_HEARTBEAT_SECONDS):
                self.send(Kind.HEARTBEAT)

        for work in (read, send_heartbeats):
            threading.Thread(target=work, name="link", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes a send that is blocked.
        with self._sending:
            self._socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            since = time.monotonic()
            while not self._poll.poll(1000 * _HEARTBEAT_SECONDS):
                if time.monotonic() - since > self.timeout:
                    raise ConnectionError(f"has been silent for {self.timeout:g} s")
            try:
                piece = self._socket.recv(min(size - len(data), 1 << 20))
            except OSError:
                piece = b""
            if not piece:
                raise ConnectionError("has ended, or cannot be reached")
            data += piece
        return bytes(data)


def encode(value: Any) -> bytes:
    return json.dumps(value).encode()
