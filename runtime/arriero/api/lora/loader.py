"""Makes one name of --lora-file serve the weights that its entry asks for.

A loader claims ranks as soon as it has read the adapter's headers. Claims never sum to more than
the limit, so whatever is downloaded can be loaded once retired adapters have drained.
"""

import asyncio
import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from arriero import progress
from arriero.api.lora.residents import Changes, Resident, Residents
from arriero.errors import ArrieroError, ModelError, OptionError, Reason, Setting
from arriero.model.adapters.adapter import Adapter
from arriero.planning.adapters import AdapterEntry, AdapterState
from arriero.planning.reports import encode_error, sentence_of

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 300.0
_TURN_SECONDS = 3.0  # How long an entry's headers may keep later entries from claiming ranks.


@dataclass(frozen=True)
class Found:
    """An adapter whose headers have been read."""

    rank: int
    load: Callable[[], Adapter]


Finder = Callable[[AdapterEntry], Found]
"""It blocks, as does `Found.load`, and several may run at once."""


@dataclass
class Loaders:
    """What all loaders share."""

    find: Finder
    residents: Residents
    changes: Changes
    max_ranks: int
    fixed_ranks: int
    """Those of --lora."""
    listed: dict[str, "Loader"] = field(default_factory=dict)
    """In the file's order."""
    tasks: dict["Loader", asyncio.Task[None]] = field(default_factory=dict)
    """Also of names that have left the file, until they have given up their claims."""

    def claimed_beside(self, loader: "Loader") -> int:
        return self.fixed_ranks + sum(other.claim for other in self.tasks if other is not loader)


class _SupersededError(Exception):
    """The entry has changed, so its download is no longer wanted."""


class _NoRoomError(OptionError):
    def __init__(self, rank: int, taken: int, limit: int) -> None:
        super().__init__(
            f"The adapter has rank {rank}, and other adapters take {taken} of the {limit} that ",
            Setting("max_total_lora_rank"),
            f" allows; remove one, or raise it to {taken + rank}.",
            reason=Reason.LIMIT_EXCEEDED,
        )
        self.rank = rank


class Loader:
    def __init__(self, entry: AdapterEntry, shared: Loaders) -> None:
        self.entry = entry
        self.serving: Resident | None = None
        self.error: ArrieroError | None = None
        """Why the last try of this entry failed. An earlier version may be serving."""
        self.swapping = False
        """Whether requests must wait, as the old version has to leave before the new one fits."""
        self._shared = shared
        self._changes = shared.changes
        self._removed = False
        self._loaded: AdapterEntry | None = None  # The entry that `serving` stands for.
        self._revision: str | None = None  # What that resolved to.
        self._wanted_ranks = 0
        self._turn_ends: float | None = time.monotonic() + _TURN_SECONDS
        self._refused: tuple[str, ArrieroError] | None = None  # By the backend, with the identity.
        shared.tasks[self] = asyncio.create_task(self._run())

    @property
    def claim(self) -> int:
        return max(self._wanted_ranks, self.serving.adapter.rank if self.serving else 0)

    @property
    def is_ready(self) -> bool:
        return self.serving is not None and self._loaded == self.entry

    def state(self, id: str) -> AdapterState:
        if self.is_ready and self.serving:
            return AdapterState(id, "Ready", self._revision, self.serving.adapter.rank)
        if self.error:
            return AdapterState(id, "Failed", error=encode_error(self.error))
        return AdapterState(id, "Loading")

    def update(self, entry: AdapterEntry) -> None:
        """Any edit has the source read again. The engine gets its weights only if they differ."""
        if entry != self.entry:
            self.error = None
        self.entry = entry
        self._accept_pin()

    def remove(self) -> None:
        self._removed = True

    def _accept_pin(self) -> None:
        """An entry that names the revision that is loaded needs no download."""
        entry, loaded = self.entry, self._loaded
        if loaded and loaded.source == entry.source and self._revision == (entry.revision or ""):
            self._loaded = entry

    async def _run(self) -> None:
        try:
            while not (self._removed or self._shared.residents.engine.failure):
                await self._keep_trying(self.entry)
                await self._changes.until(lambda: self._removed or not self.is_ready)
            if self._removed and self.serving:
                log.info("The adapter %s is removed", self.entry.name)
                self._shared.residents.retire(self.serving)
        finally:
            del self._shared.tasks[self]
            self._changes.notify()

    async def _keep_trying(self, entry: AdapterEntry) -> None:
        """Returns when the entry serves, or is no longer the one that is listed."""
        delay, shared = FIRST_RETRY_SECONDS, self._shared

        def edited() -> bool:
            return not self._is_wanted(entry)

        while not (self.is_ready or edited() or shared.residents.engine.failure):
            error = await self._try(entry)
            if isinstance(error, _NoRoomError):
                await self._until_room(error.rank, edited)
            elif error:
                await self._changes.until(edited, delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    async def _until_room(self, rank: int, edited: Callable[[], bool]) -> None:
        shared = self._shared
        await self._changes.until(
            lambda: edited() or shared.claimed_beside(self) + rank <= shared.max_ranks,
            _LONGEST_RETRY_SECONDS,  # Its source may have another rank by then.
        )

    async def _try(self, entry: AdapterEntry) -> ArrieroError | None:
        failure: ArrieroError | None = None
        try:
            await self._load(entry)
        except _SupersededError:
            pass
        except ArrieroError as error:
            failure = error
        except Exception:
            log.exception("Loading the adapter %s has failed", entry.name)
            failure = ModelError("An internal error has occurred; the server's log has the cause.")
        finally:
            self._wanted_ranks, self._turn_ends, self.swapping = 0, None, False
            self._changes.notify()
        if self._is_wanted(entry):
            if failure and str(failure) != str(self.error):
                kept = ", and its last version goes on serving" if self.serving else ""
                log.warning("The adapter %s failed%s: %s", entry.name, kept, sentence_of(failure))
            self.error = failure
        return failure

    def _is_wanted(self, entry: AdapterEntry) -> bool:
        return not self._removed and self.entry == entry

    async def _load(self, entry: AdapterEntry) -> None:
        found = await self._on_thread(entry, lambda: self._shared.find(entry))
        await self._wait_for_turn()
        self._claim(found.rank)
        adapter = await self._on_thread(entry, found.load)
        self._claim(adapter.rank)
        if self.serving and self.serving.adapter.identity == adapter.identity:
            self.serving.adapter = adapter  # The earlier one's file may be gone.
        else:
            await self._replace(entry, adapter)
            log.info("The adapter %s is loaded, with rank %d", entry.name, adapter.rank)
        self._loaded, self._revision = entry, adapter.revision
        self._accept_pin()

    async def _on_thread(self, entry: AdapterEntry, work: Callable[[], T]) -> T:
        """A thread of its own, which neither the other downloads nor the exit wait for."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        result.set_running_or_notify_cancel()  # So that it can be abandoned, but not cancelled.

        def run() -> None:
            progress.work_in_background()
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, name="adapter", daemon=True).start()
        outcome = asyncio.wrap_future(result)
        outcome.add_done_callback(lambda _: self._changes.notify())
        try:
            await self._changes.until(lambda: outcome.done() or not self._is_wanted(entry))
            if not self._is_wanted(entry):
                raise _SupersededError
            return outcome.result()
        finally:
            outcome.cancel()

    async def _wait_for_turn(self) -> None:
        """Earlier entries claim first, so that all replicas leave out the same ones."""
        for other in list(self._shared.listed.values()):
            if other is self:
                break
            await other.has_had_turn()

    async def has_had_turn(self) -> None:
        if self._turn_ends:
            seconds = self._turn_ends - time.monotonic()
            await self._changes.until(lambda: not self._turn_ends, seconds)

    def _claim(self, rank: int) -> None:
        taken, limit = self._shared.claimed_beside(self), self._shared.max_ranks
        if taken + rank > limit:
            raise _NoRoomError(rank, taken, limit)
        self._wanted_ranks, self._turn_ends = rank, None
        self._changes.notify()

    async def _replace(self, entry: AdapterEntry, adapter: Adapter) -> None:
        residents, old = self._shared.residents, self.serving

        def can_fit_beside_old() -> bool:
            return residents.free_ranks + residents.draining_ranks >= adapter.rank

        await self._changes.until(
            lambda: (
                residents.free_ranks >= adapter.rank
                or (old and not can_fit_beside_old())
                or not self._is_wanted(entry)
            )
        )
        if not self._is_wanted(entry):
            raise _SupersededError
        if old and residents.free_ranks < adapter.rank:
            await self._swap(old, adapter)
            return
        self.serving = await residents.add(entry.name, adapter)
        if old:
            residents.retire(old)

    async def _swap(self, old: Resident, adapter: Adapter) -> None:
        """Unloads the old version first, and loads it again if the backend refuses the new one."""
        if self._refused and self._refused[0] == adapter.identity:
            raise self._refused[1].with_traceback(None)  # Not worth holding requests again.
        self._wanted_ranks = self.claim
        self.serving, self.swapping = None, True
        self._shared.residents.retire(old)
        try:
            await self._add_when_free(adapter)
        except ArrieroError as error:
            self._refused = adapter.identity, error
            await self._add_when_free(old.adapter)
            raise

    async def _add_when_free(self, adapter: Adapter) -> None:
        residents = self._shared.residents
        await self._changes.until(lambda: residents.free_ranks >= adapter.rank)
        self.serving = await residents.add(self.entry.name, adapter)
