"""Tracks each gRPC client's batches, and the capacity that Warmup reserved for it.

HTTP requests are not tracked here. They may use reserved capacity until they are preempted.
"""

import bisect
import itertools
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from arriero.api.metrics import FailureKind, Metrics
from arriero.api.shard.continuations import Continuations
from arriero.api.shard.entry import Entry
from arriero.engine.engine import Engine
from arriero.engine.request import Update
from arriero.errors import GenerationError, OverloadedError, RequestError

log = logging.getLogger(__name__)

MAX_WAITING_REQUESTS = 4096


class UnknownBatchError(RequestError):
    pass


@dataclass(eq=False)
class Batch:
    id: int
    entries: dict[int, Entry]
    stepping: bool = False
    last_used: float = field(default_factory=time.monotonic)
    step_seconds: float = 0.0
    """How long the last call waited for its tokens."""
    gap_seconds: float = 0.0
    """The time between calls, summed since all its requests last ran ahead."""

    @property
    def running(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.generation]

    @property
    def max_tokens(self) -> int:
        return kv_tokens(self.entries.values())

    def add(self, entries: list[Entry]) -> None:
        """Adds all of them or none."""
        new = {entry.id: entry for entry in entries}
        if len(new) < len(entries) or not self.entries.keys().isdisjoint(new.keys()):
            raise RequestError("These batches share a request id, so they cannot be merged.")
        self.entries |= new


def kv_tokens(entries: Iterable[Entry]) -> int:
    return sum([entry.max_tokens for entry in entries])


@dataclass
class Client:
    """One router, identified by the Unix socket or by its peer address."""

    batches: dict[int, Batch] = field(default_factory=dict)
    continuations: Continuations = field(default_factory=Continuations)
    reserved_tokens: int = 0
    reserved_slots: int = 0
    omits_special_flag: bool = False
    """A router before 2.3 has no add_special_tokens, and wants them."""
    calls: int = 0
    prefills: int = 0
    """Prefill calls in flight. The router decodes nothing meanwhile, so no batch expires."""
    last_seen: float = field(default_factory=time.monotonic)

    @property
    def tokens(self) -> int:
        return sum(kv_tokens(batch.running) for batch in self.batches.values())

    @property
    def slots(self) -> int:
        return sum(len(batch.running) for batch in self.batches.values())

    def idle_batch(self, batch_id: int) -> Batch:
        if batch_id not in self.batches:
            raise UnknownBatchError(f"Batch {batch_id} has ended, expired or never began.")
        if self.batches[batch_id].stepping:
            raise RequestError(f"Batch {batch_id} is in another call; wait for its reply.")
        return self.batches[batch_id]


class BatchRegistry:
    def __init__(self, engine: Engine, metrics: Metrics, idle_seconds: float) -> None:
        self.idle_seconds = idle_seconds
        self._engine = engine
        self._metrics = metrics
        self._clients: dict[str, Client] = {}

    @property
    def has_batches(self) -> bool:
        return any(client.batches for client in self._clients.values())

    def client(self, name: str) -> Client:
        return self._clients.setdefault(name, Client())

    def available_to(self, client: Client) -> tuple[int, int]:
        """Returns the tokens and slots that other clients neither use nor have reserved."""
        tokens, slots = self._engine.capacity.total_tokens, self._engine.capacity.slots
        for other in self._clients.values():
            if other is not client:
                kept = not self._is_idle(other)
                tokens -= max(other.tokens, other.reserved_tokens * kept)
                slots -= max(other.slots, other.reserved_slots * kept)
        return max(0, tokens), max(0, slots)

    def reserve(self, client: Client, tokens: int, slots: int) -> None:
        """Sets the client's reservation, and cancels those of idle clients."""
        for other in self._clients.values():
            if self._is_idle(other):
                other.reserved_tokens = other.reserved_slots = 0
        client.reserved_tokens, client.reserved_slots = tokens, slots

    def check_queue(self, client: Client, entries: list[Entry]) -> None:
        """A router that chunks counts neither slots nor pages, so what does not fit has to wait."""
        held = [*entries, *(e for batch in client.batches.values() for e in batch.entries.values())]
        capacity = self._engine.capacity
        requests, tokens = capacity.slots + MAX_WAITING_REQUESTS, 2 * capacity.total_tokens
        if len(held) > requests or kv_tokens(held) > tokens:
            raise OverloadedError(
                f"A client may hold {requests} requests, of {tokens} tokens in all; retry later."
            )

    def admit(self, client: Client, batch: Batch) -> list[Entry]:
        """The first of the batch's waiting requests that fit. It fails if nothing could run."""
        if not (waiting := [entry for entry in batch.entries.values() if not entry.generation]):
            return []
        if not (running := batch.running):
            self.check_capacity(client, waiting[:1])
        (tokens, slots), page = self._free_for(client), self._engine.capacity.page_tokens
        tokens -= sum([-entry.max_tokens % page for entry in running])  # Each takes whole pages.
        sizes = [entry.max_tokens + -entry.max_tokens % page for entry in waiting[: max(0, slots)]]
        return waiting[: max(bisect.bisect(list(itertools.accumulate(sizes)), tokens), not running)]

    def _free_for(self, client: Client) -> tuple[int, int]:
        tokens, slots = self.available_to(client)
        return tokens - client.tokens, slots - client.slots

    def check_capacity(self, client: Client, entries: list[Entry]) -> None:
        tokens, slots = self._free_for(client)
        if kv_tokens(entries) > tokens or len(entries) > slots:
            raise OverloadedError(
                f"The batch needs {kv_tokens(entries)} tokens of KV cache and "
                f"{len(entries)} slots, and {max(0, tokens)} and {max(0, slots)} are free; "
                f"retry later, and keep the router's --max-batch-size within "
                f"{self._engine.capacity.slots}."
            )

    def drop_entries(
        self, batch: Batch, request_ids: Iterable[int], kind: FailureKind = "dropped"
    ) -> None:
        """Cancels unfinished requests, and counts them as failures."""
        entries = [batch.entries.pop(request_id) for request_id in list(request_ids)]
        self._metrics.count_failure(kind, len(entries))
        self._engine.cancel(entry.generation for entry in entries if entry.generation)
        for entry in entries:
            entry.lease.close()
            # A call may be waiting for it.
            entry.updates.put_nowait(Update(0, error=GenerationError("The request was dropped.")))

    def drop(self, client: Client, batch: Batch, kind: FailureKind = "dropped") -> None:
        self.drop_entries(batch, batch.entries, kind)
        if client.batches.get(batch.id) is batch:
            del client.batches[batch.id]

    def expire(self) -> None:
        """Drops abandoned batches, and forgets idle clients."""
        deadline = time.monotonic() - self.idle_seconds
        for name, client in list(self._clients.items()):
            for batch in [] if client.prefills else list(client.batches.values()):
                if batch.last_used < deadline and not batch.stepping:
                    log.warning("Dropping batch %d, which its client has abandoned", batch.id)
                    self.drop(client, batch)
            # A router that has warmed up is remembered, however long it has no traffic.
            forgettable = not (client.reserved_tokens or client.omits_special_flag)
            if forgettable and not client.batches and self._is_idle(client):
                del self._clients[name]

    def _is_idle(self, client: Client) -> bool:
        return not client.calls and time.monotonic() - client.last_seen > self.idle_seconds
