"""Bounds on the memory that all requests keep, so that they can be sent again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from arriero_gateway.errors import GatewayError
from arriero_gateway.settings import Settings


class Buffers:
    def __init__(self, size: int) -> None:
        self.free_bytes = size

    @contextlib.contextmanager
    def lease(self) -> Iterator["Lease"]:
        lease = Lease(self)
        try:
            yield lease
        finally:
            lease.resize(0)


@dataclass
class Lease:
    buffers: Buffers
    size: int = 0

    def resize(self, size: int) -> bool:
        """Returns False, and changes nothing, if there is no room."""
        if size - self.size > self.buffers.free_bytes:
            return False
        self.buffers.free_bytes -= size - self.size
        self.size = size
        return True


class WaitingRoom:
    """Held requests get half of the gateway, so that sleeping models cannot shut out the rest."""

    def __init__(self, settings: Settings) -> None:
        self._buffers = Buffers(settings.buffer_bytes // 2)
        self._least = settings.buffer_bytes // max(2, settings.max_concurrent_requests)

    @contextlib.contextmanager
    def seat(self, size: int) -> Iterator[None]:
        with self._buffers.lease() as lease:
            if not lease.resize(max(size, self._least)):
                raise GatewayError(429, "Too many requests wait for their models; retry.")
            yield
