"""The LoRA adapters of a served model, by name."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry

from arriero.api.lora.errors import AdapterFailedError, AdapterLoadingError, UnknownModelError
from arriero.api.lora.file import AdapterFile
from arriero.api.lora.loader import Finder, Loader, Loaders
from arriero.api.lora.metrics import AdapterCollector
from arriero.api.lora.residents import Changes, Lease, Resident, Residents
from arriero.engine.engine import Engine
from arriero.errors import ArrieroError, ModelError, OptionError, UnavailableError
from arriero.model.adapters.adapter import Adapter
from arriero.planning.adapters import AdapterState
from arriero.planning.reports import encode_error

log = logging.getLogger(__name__)

TGI_NAME = "tgi"
"""What TGI's clients send for "the model that is served"."""
START_SECONDS = 60.0
LOADING_SECONDS = 5.0


def check_name_is_free(name: str, model_name: str, fixed: Collection[str] = ()) -> None:
    if name in (model_name, TGI_NAME):
        raise OptionError(f"The name {name!r} selects the model itself; rename the adapter.")
    if name in fixed:
        raise OptionError(f"Two adapters are named {name!r}; rename one.")


@dataclass(frozen=True)
class AdapterSetup:
    model_name: str
    engine: Engine
    find: Finder
    max_ranks: int
    """For `fixed` and the file's. `own` has its ranks on top."""
    own: Adapter | None = None
    """The adapter that MODEL is."""
    fixed: Mapping[str, Adapter] = field(default_factory=dict)
    file: AdapterFile | None = None


class Adapters:
    """Used on the event loop only. With no setup there are none, and any name is the model's."""

    def __init__(self, setup: AdapterSetup | None = None) -> None:
        self.checks_names = bool(setup and (setup.fixed or setup.file))
        self._setup = setup
        self._changes = Changes()
        self._own: Resident | None = None
        self._fixed: dict[str, Resident] = {}
        self._listed: dict[str, Loader] = {}
        self._misnamed: dict[str, AdapterState] = {}  # By id.
        self._impatient = False
        if setup:
            ranks = setup.max_ranks + (setup.own.rank if setup.own else 0)
            self._residents = Residents(setup.engine, ranks, self._changes)

    def register_metrics(self, registry: CollectorRegistry) -> None:
        if self.checks_names:
            registry.register(AdapterCollector(self._residents))

    @property
    def names(self) -> list[str]:
        """Of the adapters that answer requests."""
        listed = self._listed.items()
        return [*self._fixed, *(name for name, each in listed if each.serving or each.swapping)]

    def adapter_name(self, requested: str | None) -> str | None:
        """The adapter that a request's model name asks for, or None for MODEL."""
        if not (self._setup and self.checks_names and requested):
            return None
        return None if requested in (self._setup.model_name, TGI_NAME) else requested

    def check_name(self, requested: str | None) -> None:
        self.check(self.adapter_name(requested))

    def check(self, name: str | None) -> None:
        """Passes an adapter that is listed, whether or not it is loaded."""
        if name and name not in self._fixed and name not in self._listed:
            raise UnknownModelError(
                f"The model {name[:140]!r} does not exist; use one that /v1/models lists.", "model"
            )

    async def lease(self, name: str | None, seconds: float | None = None) -> Lease:
        """An adapter's weights, or with None MODEL's. Close it once the engine has the request.

        `seconds` bounds the wait. By default that is short for a first load, and as long as it
        takes for a swap, which ends when the old version's requests do.
        """
        if name is None or name in self._fixed:
            return Lease(self._fixed[name] if name else self._own, self._changes)

        def is_decided() -> bool:
            loader = self._listed.get(name)
            return not loader or bool(loader.serving or (loader.error and not loader.swapping))

        def is_swapping() -> bool:
            return name in self._listed and self._listed[name].swapping

        await self._changes.until(is_decided, LOADING_SECONDS if seconds is None else seconds)
        if seconds is None:
            await self._changes.until(lambda: not is_swapping())
        self.check(name)
        loader = self._listed[name]
        if loader.serving:
            return Lease(loader.serving, self._changes)
        if failure := self._residents.engine.failure:
            raise UnavailableError(failure)
        if loader.error and not loader.swapping:  # Its text may name a private source.
            raise AdapterFailedError(
                f"The adapter {name!r} could not be loaded ({loader.error.reason}); "
                "the server's log has the cause.",
                "model",
            )
        raise AdapterLoadingError(f"The adapter {name!r} is still loading; retry.", "model")

    def states(self, ids: Collection[str]) -> list[AdapterState]:
        loaders = {loader.entry.id: loader for loader in self._listed.values()}
        states = (loaders[id].state(id) if id in loaders else self._misnamed.get(id) for id in ids)
        return [state for state in states if state]

    def stop_waiting(self) -> None:
        """Lets `running` begin without the first downloads, as the process is told to stop."""
        self._impatient = True
        self._changes.notify()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Needs a running engine. Begins once each adapter of the file has been tried."""
        setup = self._setup
        if setup and setup.own:
            self._own = await self._residents.add(setup.model_name, setup.own)
        for name, adapter in setup.fixed.items() if setup else ():
            try:
                self._fixed[name] = await self._residents.add(name, adapter)
            except ArrieroError as error:
                raise naming_adapter(name, error) from error
            log.info("The adapter %s is loaded, with rank %d", name, adapter.rank)
        if not (setup and setup.file):
            yield
            return
        async with self._following(setup, setup.file):
            await self._changes.until(lambda: self._impatient or not self._untried(), START_SECONDS)
            if untried := self._untried():
                log.warning("Serving while these adapters still load: %s", ", ".join(untried))
            yield

    def _untried(self) -> list[str]:
        return [name for name, each in self._listed.items() if not (each.serving or each.error)]

    @contextlib.asynccontextmanager
    async def _following(self, setup: AdapterSetup, file: AdapterFile) -> AsyncIterator[None]:
        fixed_ranks = sum(adapter.rank for adapter in setup.fixed.values())
        shared = Loaders(setup.find, self._residents, self._changes, setup.max_ranks, fixed_ranks)
        loop, stop = asyncio.get_running_loop(), threading.Event()

        def apply() -> None:
            if not stop.is_set():
                self._apply(file, setup.model_name, shared)

        def on_change() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(apply)

        apply()
        file.follow(on_change, stop)
        try:
            yield
        finally:
            stop.set()
            for task in shared.tasks.values():
                task.cancel()
            self._residents.close()

    def _apply(self, file: AdapterFile, model_name: str, shared: Loaders) -> None:
        before = self._listed
        self._listed = shared.listed = {}
        self._misnamed = {}
        for entry in file.entries:
            try:
                check_name_is_free(entry.name, model_name, self._fixed)
            except OptionError as error:
                log.warning("The adapter %s failed: %s", entry.name, error)
                if id := entry.id:
                    self._misnamed[id] = AdapterState(id, "Failed", error=encode_error(error))
                continue
            loader = before.pop(entry.name) if entry.name in before else Loader(entry, shared)
            loader.update(entry)
            self._listed[entry.name] = loader
        for loader in before.values():
            loader.remove()
        self._changes.notify()


def naming_adapter(name: str, error: ArrieroError) -> ArrieroError:
    """Or the user would take the error to be about the model."""
    return ModelError(f"The adapter {name}: ", *error.parts, reason=error.reason)
