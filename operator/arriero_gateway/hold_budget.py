"""Limits the requests that are held until their models have a ready replica."""

import contextlib
from collections.abc import Iterator

from arriero_gateway.errors import GatewayError
from arriero_gateway.settings import Settings


class HoldBudget:
    """Held requests may use half of the buffer and request limits, so other models keep serving."""

    def __init__(self, settings: Settings) -> None:
        self._free_bytes = settings.buffer_bytes // 2
        # Charging each request at least this much also limits their number.
        self._min_bytes = settings.buffer_bytes // max(2, settings.max_concurrent_requests)

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        if (size := max(size, self._min_bytes)) > self._free_bytes:
            raise GatewayError(429, "Too many requests wait for their models; retry.")
        self._free_bytes -= size
        try:
            yield
        finally:
            self._free_bytes += size
