"""One HTTP request's share of the memory for requests, from its body to its reply."""

from contextvars import ContextVar

from arriero.errors import OverloadedError
from arriero.net.budget import Lease
from arriero.net.memory_estimate import MemoryEstimate, estimate_memory, too_large_when_parsed

_BYTES_PER_TOKEN = 48  # An integer, and its place in two lists.
_LARGE_BYTES = 512 * 1024  # Parsing this much may take 10 ms.


class RequestMemory:
    def __init__(self, lease: Lease, limit: int) -> None:
        self.lease = lease
        self._limit = min(limit, lease.budget.large_share)
        self._estimate = MemoryEstimate(0, 0)

    @property
    def is_large(self) -> bool:
        return self._estimate.peak > _LARGE_BYTES

    @property
    def room(self) -> int:
        """The bytes that this request may still take, if no other takes any."""
        return self._limit - self.lease.size

    def reserve_body(self, body: bytes) -> None:
        self._estimate = estimate_memory(body)
        self._resize(self._estimate.peak)

    def reserve_tokens(self, count: int) -> None:
        self.reserve(_BYTES_PER_TOKEN * count)

    def reserve(self, size: int) -> None:
        self._resize(self.lease.size + size)

    def release_body(self) -> None:
        """Releases the memory of the body's bytes and the prompt's text, once they are freed."""
        self.lease.force(self.lease.size - self._estimate.peak + self._estimate.retained)
        self._estimate = MemoryEstimate(self._estimate.retained, self._estimate.retained)

    def release(self) -> None:
        """Releases everything, once only the reply is left. That is charged as it is sent."""
        self.lease.force(0)

    def charge_reply(self, size: int) -> None:
        """Never fails, because the reply is already in memory."""
        self.lease.force(self.lease.size + size)

    def _resize(self, size: int) -> None:
        if size > self._limit:
            raise too_large_when_parsed(self._limit)
        if not self.lease.resize(size):
            raise OverloadedError("Model is overloaded: the memory for requests is taken; retry.")


current_request_memory: ContextVar[RequestMemory | None] = ContextVar(
    "request_memory", default=None
)
"""The current HTTP request's memory, to which tokens and grammars are charged. None for gRPC."""
