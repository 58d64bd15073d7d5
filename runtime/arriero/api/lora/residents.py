"""The adapters that the engine holds, and the ranks that they take."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from arriero.engine.engine import Engine
from arriero.errors import UnavailableError
from arriero.model.adapters.adapter import Adapter


class Changes:
    """Lets a task wait for any condition on the adapters. Whatever changes them calls `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()


@dataclass(eq=False)
class Resident:
    """One version of a name's weights."""

    id: int
    adapter: Adapter
    leases: int = 0


class Lease:
    """Keeps an adapter loaded until its request has reached the engine, which then does that."""

    def __init__(self, resident: Resident | None, changes: Changes) -> None:
        self.id = resident.id if resident else 0
        """For `Request.adapter`."""
        self.identity = resident.adapter.identity if resident else None
        self._resident = resident
        self._changes = changes
        if resident:
            resident.leases += 1

    def close(self) -> None:
        resident, self._resident = self._resident, None
        if resident:
            resident.leases -= 1
            self._changes.notify()


class Residents:
    def __init__(self, engine: Engine, ranks: int, changes: Changes) -> None:
        self.engine = engine
        self.free_ranks = ranks
        self.draining_ranks = 0
        """Those that will be free once the last requests of retired adapters have ended."""
        self.names: dict[int, str] = {}
        self._changes = changes
        self._drains: set[asyncio.Task[None]] = set()

    async def add(self, name: str, adapter: Adapter) -> Resident:
        self.free_ranks -= adapter.rank
        try:
            adapter_id = await self.engine.add_adapter(adapter)
        except BaseException:
            self.free_ranks += adapter.rank
            self._changes.notify()
            raise
        self.names[adapter_id] = name
        return Resident(adapter_id, adapter)

    def retire(self, resident: Resident) -> None:
        """Unloads it when its requests have ended. No new lease may be taken on it."""
        self.draining_ranks += resident.adapter.rank
        self._drains.add(task := asyncio.create_task(self._drain(resident)))
        task.add_done_callback(self._drains.discard)

    def close(self) -> None:
        for task in self._drains:
            task.cancel()

    async def _drain(self, resident: Resident) -> None:
        await self._changes.until(lambda: not resident.leases)
        with contextlib.suppress(UnavailableError):
            await self.engine.remove_adapter(resident.id)
        del self.names[resident.id]
        self.draining_ranks -= resident.adapter.rank
        self.free_ranks += resident.adapter.rank
        self._changes.notify()
