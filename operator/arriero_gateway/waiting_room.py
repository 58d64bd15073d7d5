"""A bound on the requests that wait for their models."""

import contextlib
from collections.abc import Iterator

from arriero_gateway.errors import GatewayError
from arriero_gateway.settings import Settings


class WaitingRoom:
    """Held requests get half of the gateway, so that sleeping models cannot shut out the rest."""

    def __init__(self, settings: Settings) -> None:
        self._free_bytes = settings.buffer_bytes // 2
        self._least = settings.buffer_bytes // max(2, settings.max_concurrent_requests)

    @contextlib.contextmanager
    def seat(self, size: int) -> Iterator[None]:
        if (size := max(size, self._least)) > self._free_bytes:
            raise GatewayError(429, "Too many requests wait for their models; retry.")
        self._free_bytes -= size
        try:
            yield
        finally:
            self._free_bytes += size
