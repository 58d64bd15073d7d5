"""The state of any HTTP request. `close` releases what it holds, however the request ends."""

import abc
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

from starlette.requests import Request as HttpRequest

from arriero.api.http.bodies import B, parse
from arriero.api.http.errors import Failure, describe
from arriero.api.http.request_log import failure_reason
from arriero.api.request_memory import RequestMemory
from arriero.api.served_model import Served
from arriero.errors import OverloadedError


@dataclass
class InFlight:
    max_requests: int
    requests: int = 0
    """All admitted HTTP requests, whether preparing, waiting or running."""
    sequences: int = 0
    """The sequences of the requests that have started."""


@dataclass(frozen=True)
class Usage:
    """What a request's log line and span tell of its work."""

    input_tokens: int
    output_tokens: int | None = None
    inputs: int | None = None


class BaseContext(abc.ABC):
    def __init__(
        self,
        model: Served,
        in_flight: InFlight,
        memory: RequestMemory,
        path: str,
        headers: Mapping[str, str],
    ) -> None:
        self.model = model
        self.memory = memory
        self.headers = headers
        self.adapter: str | None = None
        """The name of the adapter that answers."""
        self.body = b""
        self.failure: Failure | None = None
        self.reason: str | None = None
        """Why the request failed. The error itself is not kept, as its traceback holds the body."""
        self.arrived = time.monotonic()
        self.validation_seconds = 0.0
        self._in_flight = in_flight
        self._path = path
        self._acquired = False
        self._runs_model = False
        self._counted = False  # In tgi_request_count.

    @classmethod
    def of(cls, request: HttpRequest) -> Self:
        context: Self = request.scope["arriero.context"]
        return context

    @property
    @abc.abstractmethod
    def usage(self) -> Usage | None: ...

    @property
    @abc.abstractmethod
    def is_complete(self) -> bool:
        """Whether the model has done all that the request asked."""

    def admit(self) -> None:
        """Admits a request for the model. Call it before parsing, so that rejection is cheap."""
        self._runs_model = True
        self.acquire()

    def count_as_lookup(self) -> None:
        """Keeps a miss in the store out of the metrics, as the gateway asks each replica."""
        self._runs_model = False

    def acquire(self) -> None:
        """Takes a place among the requests in flight, or raises if the server is full."""
        self._acquired = True
        self._in_flight.requests += 1
        self.model.check_available()
        limit = self._in_flight.max_requests
        if self._in_flight.requests > limit:
            raise OverloadedError(f"Model is overloaded: {limit} requests are in flight; retry.")

    async def parsed(self, body_type: type[B]) -> B:
        """Parses the body, and frees its bytes."""
        self.memory.reserve_body(self.body)
        work, self.body = partial(parse, self.body, body_type), b""
        return await self.model.large_executor.run(work) if self.memory.is_large else work()

    def set_paused(self, stalled: bool) -> None:
        """Told whether the client is behind in reading. Only a stream has anything to pause."""
        return

    def fail(self, error: Exception) -> Failure:
        self.reason = failure_reason(error)
        self.failure = describe(error, self._path)
        return self.failure

    def close(self) -> None:
        self._count_outcome()
        if self._acquired:
            self._in_flight.requests -= 1
        self._acquired = self._runs_model = False

    def _submitted(self) -> None:
        self._count()
        self.memory.release_body()
        self.validation_seconds = time.monotonic() - self.arrived
        self.model.metrics.validation.observe(self.validation_seconds)

    def _count(self) -> None:
        if not self._counted:
            self._counted = True
            self.model.metrics.requests.inc()

    def _count_outcome(self) -> None:
        metrics, failure = self.model.metrics, self.failure
        # A request whose body found no memory never reached `admit`.
        if not (self._runs_model or (failure and failure.status == 429 and not self._acquired)):
            return
        self._count()
        if failure:
            metrics.count_failure(failure.metric)
        elif self.is_complete:
            metrics.count_success()
        else:
            metrics.count_failure("dropped")
