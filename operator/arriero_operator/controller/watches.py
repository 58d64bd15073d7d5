"""Feeds `reconcile` from kopf's watches and from a periodic list.

Only kopf's `on.event` handlers are used. Its other kinds keep state in annotations and finalizers
on users' objects, and never hear of changes to children.
"""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Iterable
from typing import Any

import kopf

from arriero_operator.api.health import BlockedError
from arriero_operator.config import Config
from arriero_operator.controller.election import Election, own_identity
from arriero_operator.controller.liveness import Liveness, Watch
from arriero_operator.controller.reconcile import reconcile
from arriero_operator.controller.state import ClusterState
from arriero_operator.controller.telemetry import Telemetry
from arriero_operator.controller.workqueue import Result, WorkQueue
from arriero_operator.kube.cache import KINDS, selector_for
from arriero_operator.kube.client import PAGE_SIZE, RESOURCES, ApiError, Kube
from arriero_operator.kube.store import version_of
from arriero_operator.objects import names
from arriero_operator.objects.names import Key

logger = logging.getLogger(__name__)

WORKERS = 4
_CAPACITY_SECONDS = 1  # Pods come and go all the time, so changes in capacity are batched.
_RETRY_SECONDS = 5
_LEASE_TIMEOUT_SECONDS = (5, 5)  # A renewal that hangs must leave time for another.
_STANDBY_POLL_SECONDS = 0.1


class Controller:
    def __init__(self, kube: Kube, config: Config) -> None:
        self._kube = kube
        self._config = config
        self._state = ClusterState()
        self._queue = WorkQueue(self._reconcile)
        self._liveness = Liveness(config.resync_seconds)
        self._telemetry = Telemetry(kube, self._state.cache, self._queue.__len__, self._leads)
        self._election, self._standing_by = None, True
        if config.lease:
            client = kube.separate(_LEASE_TIMEOUT_SECONDS)
            self._election = Election(client, config.lease, own_identity(), config.lease_required)
        kube.may_write = self._leads

    async def run(self, host: str, port: int) -> None:
        """Returns on SIGTERM. If any part dies, so does the process, and it is restarted."""
        loop = asyncio.get_running_loop()
        async with self._telemetry.serving(host, port, self._problem):
            with self._election.running() if self._election else contextlib.nullcontext():
                leading = asyncio.create_task(self._lead())
                for number in (signal.SIGTERM, signal.SIGINT):  # Until kopf sets its own.
                    loop.add_signal_handler(number, leading.cancel)
                try:
                    with contextlib.suppress(asyncio.CancelledError):
                        await leading
                finally:
                    # The reconciles on its threads must end before the Lease is released.
                    await loop.shutdown_default_executor()

    def _leads(self) -> bool:
        return self._election is None or self._election.leads()

    def _problem(self) -> str | None:
        if self._election and self._election.problem:
            return self._election.problem
        return None if self._standing_by else self._liveness.problem()

    async def _until_leading(self) -> None:
        while not self._leads():  # noqa: ASYNC110 - a term lapses by the clock, with no event.
            await asyncio.sleep(_STANDBY_POLL_SECONDS)

    async def _lead(self) -> None:
        """A standby watches nothing, so that it starts from what the last leader has left."""
        await self._until_leading()
        self._liveness, self._standing_by = Liveness(self._config.resync_seconds), False
        # Placing from a partly filled cache would choose hardware that is taken.
        await self._resync(first=True)
        # Services that are placed reserve their capacity before the others look for any.
        self._enqueue(sorted(self._state.cache.resources(), key=self._is_unplaced))
        # Without this, kopf names itself after the user, and a container's user has no name.
        os.environ.setdefault("POD_ID", names.OPERATOR)
        async with asyncio.TaskGroup() as group:
            loops = [self._queue.run_worker() for _ in range(WORKERS)]
            loops += [self._resync_forever(), self._retry_on_capacity_change()]
            loops.append(self._state.progress.poll_forever(self._queue.add))
            loops.append(self._state.adapters.poll_forever(self._queue.add))
            tasks = [group.create_task(loop) for loop in loops]
            await kopf.operator(
                registry=self._handlers(),
                settings=_kopf_settings(),
                clusterwide=self._config.namespaces is None,
                namespaces=self._config.namespaces or (),
                standalone=True,
            )
            for task in tasks:
                task.cancel()

    def _is_unplaced(self, key: Key) -> bool:
        return self._state.cache.annotated_child(key) is None

    def _enqueue(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._queue.add(key)

    def _handlers(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=registry)
        def login(**kwargs: Any) -> kopf.ConnectionInfo | None:
            return kopf.login_via_client(**kwargs)

        async def changed(event: Any, param: Any = None, **_: Any) -> None:
            body = event["object"]
            namespace = body["metadata"].get("namespace") if self._config.namespaces else None
            self._liveness.saw_event((param, namespace), version_of(body))
            update = self._state.cache.drop if event["type"] == "DELETED" else self._state.cache.put
            self._enqueue(update(param, body))

        for kind in KINDS:
            kopf.on.event(*RESOURCES[kind], id=kind, param=kind, registry=registry)(changed)
        return registry

    async def _reconcile(self, key: Key) -> Result:
        await self._until_leading()  # In an outage of the API server, the Lease lapses.
        started, result = time.monotonic(), Result(succeeded=False)
        try:
            requeue_after = await asyncio.to_thread(
                reconcile, self._kube, self._state, self._config, key
            )
            result = Result(True, requeue_after)
        except (ApiError, BlockedError) as error:
            logger.warning("%s/%s will be tried again: %s", *key, error)
        except Exception:
            # A bug that one resource triggers must not stop the others.
            logger.exception("%s/%s hit a bug in the operator.", *key)
        outcome = "success" if result.succeeded else "retry"
        self._telemetry.reconciles.labels(outcome).observe(time.monotonic() - started)
        return result

    async def _retry_on_capacity_change(self) -> None:
        while True:
            await asyncio.sleep(_CAPACITY_SECONDS)
            self._enqueue(self._state.capacity.services_to_retry())

    async def _resync_forever(self) -> None:
        while True:
            await asyncio.sleep(self._config.resync_seconds)
            await self._resync(first=False)
            # A pool that was given up on may be due for another try.
            self._state.capacity.mark_capacity_changed()

    async def _resync(self, first: bool) -> None:
        """Lists everything, as kopf misses deletions that happen while it reconnects."""
        namespaces: Iterable[str | None] = self._config.namespaces or [None]
        watches: list[Watch] = [("Node", None)]
        watches += [(kind, space) for kind in KINDS if kind != "Node" for space in namespaces]
        while watches:
            try:
                affected, missed = await asyncio.to_thread(
                    self._state.cache.relist, self._kube, *watches[0]
                )
            except ApiError as error:
                logger.warning("Could not list %s objects: %s", watches[0][0], error)
                await asyncio.sleep(min(_RETRY_SECONDS, self._config.resync_seconds))
                continue
            watch = watches.pop(0)
            if not first:
                self._enqueue(affected)
                self._liveness.missed(watch, missed)
        self._liveness.listed()


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # `reconcile` posts events, on transitions only.
    settings.scanning.disabled = True  # It would need to watch CRDs and namespaces.
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = [1, 2, *[_RETRY_SECONDS] * 120]  # Spans an API outage.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = PAGE_SIZE
    # An idle worker holds on to its object's last event.
    settings.queueing.idle_timeout = 0.5
    for kind in KINDS:
        if selector := selector_for(kind):
            settings.watching.label_selectors[RESOURCES[kind]] = selector
    return settings
