"""Advances a batch by one call: starts or resumes its requests, and collects a token of each."""

import asyncio
import contextlib
import logging
import time

from arriero.api.metrics import failure_kind
from arriero.api.served_model import ServedModel
from arriero.api.shard.batches import Batch, BatchRegistry, Client
from arriero.api.shard.entry import Entry
from arriero.api.shard.proto import generate_v3_pb2 as pb
from arriero.engine.request import Update
from arriero.errors import GenerationError

log = logging.getLogger(__name__)

Reply = pb.PrefillResponse | pb.DecodeResponse

_LONGEST_EMPTY_CALL_SECONDS = 0.1


def nanoseconds_since(moment: float) -> int:
    return int((time.monotonic() - moment) * 1e9)


class Stepper:
    def __init__(self, model: ServedModel, registry: BatchRegistry) -> None:
        self._engine = model.engine
        self._metrics = model.metrics
        self._registry = registry

    def start(self, entries: list[Entry]) -> None:
        generations = self._engine.submit(
            [entry.request for entry in entries], lambda u: entries[u.index].updates.put_nowait(u)
        )
        for entry, generation in zip(entries, generations, strict=True):
            entry.generation = generation
            entry.lease.close()

    async def step(self, client: Client, batch: Batch, reply: Reply) -> None:
        """Adds the batch's next tokens to the reply. If the call fails, the batch is gone."""
        batch.stepping = True
        try:
            if admitted := self._registry.admit(client, batch):
                self.start(admitted)
            self._resume(batch)
            waited = time.monotonic()
            updates = await _next_updates(batch.running)
            batch.step_seconds = time.monotonic() - waited
            errors = {entry.id: update.error for entry, update in updates if update.error}
            for error in errors.values():
                if batch.entries.keys() <= errors.keys() or not isinstance(error, GenerationError):
                    raise error
        except BaseException as cause:  # A cancelled call has lost its tokens too.
            self._registry.drop(client, batch, failure_kind(cause))
            raise
        finally:
            batch.stepping = False

        written = time.monotonic()
        for entry, update in updates:
            if batch.entries.get(entry.id) is entry:  # Or it was filtered out while the step ran.
                self._write(batch, entry, update, reply)
        reply.forward_ns = int(batch.step_seconds * 1e9)
        reply.decode_ns = nanoseconds_since(written)

    def _resume(self, batch: Batch) -> None:
        """A request that runs one token ahead keeps the device busy between calls.

        To get ahead of the others it needs a step of its own, which on a CPU may take as long as a
        hundred of those gaps. So it gets one only when the gaps have added up to a step, or
        beside a prompt, which would otherwise take a whole step in each gap.
        """
        running = batch.running
        if not (decoding := [entry for entry in running if entry.has_answered]):
            return
        self._engine.resume([entry.generation for entry in decoding if entry.generation])
        if len(decoding) == len(running) and not all(entry.runs_ahead for entry in decoding):
            batch.gap_seconds += time.monotonic() - batch.last_used
            if batch.gap_seconds < batch.step_seconds:
                return
        batch.gap_seconds = 0.0
        if behind := [entry for entry in running if not entry.runs_ahead]:
            self._engine.resume([entry.generation for entry in behind if entry.generation])
            for entry in behind:
                entry.runs_ahead = True

    def _write(self, batch: Batch, entry: Entry, update: Update, reply: Reply) -> None:
        if update.error:
            log.warning("Request %d ends early: %s", entry.id, update.error)
            self._metrics.count_failure("generation")
            reply.generations.append(entry.write_failure())
        else:
            entry.write(update, reply.generations.add())
        if update.finish:
            self._metrics.count_success()
            self._metrics.observe_sequence(entry.request, update.finish)
        if update.finish or update.error:
            del batch.entries[entry.id]


async def _next_updates(running: list[Entry]) -> list[tuple[Entry, Update]]:
    """Waits for the requests that decode, or else for whole prompts. Others join when ready."""
    awaited = [entry for entry in running if entry.has_answered]
    awaited = awaited or [entry for entry in running if not entry.is_chunked]
    updates = [(entry, await entry.updates.get()) for entry in awaited]
    if not awaited:  # The router can add requests only between calls.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_EMPTY_CALL_SECONDS):
                updates.append((running[0], await running[0].updates.get()))
    if len(updates) < len(running):
        others = set(running) - {entry for entry, _ in updates}
        updates += [
            (e, e.updates.get_nowait()) for e in running if e in others and e.updates.qsize()
        ]
    return updates
