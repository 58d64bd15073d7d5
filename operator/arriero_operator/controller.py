"""Feeds `reconcile` from kopf's watches and from a periodic resync.

Only kopf's `on.event` handlers are used. Its other kinds keep state in annotations and finalizers
on users' objects, and never hear of changes to children.
"""

import asyncio
import logging
import os
import time
from typing import Any

import kopf

from arriero_operator import names
from arriero_operator.config import Config
from arriero_operator.kube import ApiError, Kube
from arriero_operator.reconcile import BlockedError, reconcile
from arriero_operator.workqueue import Key, WorkQueue

logger = logging.getLogger(__name__)

WORKERS = 4
# Bounds how long a change goes unseen if a watch stalls.
RESYNC_SECONDS = 120
WATCHED_CHILDREN = [("apps", "v1", "deployments"), ("", "v1", "services"), ("", "v1", "pods")]


class Controller:
    def __init__(self, kube: Kube, config: Config) -> None:
        self._kube = kube
        self._config = config
        self._queue = WorkQueue(self._reconcile)
        self._last_resync = time.monotonic()

    async def run(self, health_url: str) -> None:
        """Returns on SIGTERM. If any part dies, so does the process, and it is restarted."""
        # Without this, kopf names itself after the user, and a container's user has no name.
        os.environ.setdefault("POD_ID", names.OPERATOR)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._queue.run_worker()) for _ in range(WORKERS)]
            tasks.append(group.create_task(self._resync_forever()))
            await kopf.operator(
                registry=self._handlers(),
                settings=_kopf_settings(),
                clusterwide=True,
                standalone=True,
                liveness_endpoint=health_url,
            )
            for task in tasks:
                task.cancel()

    def _handlers(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=registry)
        def login(**kwargs: Any) -> kopf.ConnectionInfo | None:
            return kopf.login_via_client(**kwargs)

        @kopf.on.probe(id="secondsSinceResync", registry=registry)
        async def seconds_since_resync(**_: Any) -> int:
            age = time.monotonic() - self._last_resync
            if age > 5 * RESYNC_SECONDS:
                raise kopf.PermanentError(f"No resync has succeeded for {age:.0f} seconds.")
            return round(age)

        @kopf.on.event(names.GROUP, names.VERSION, names.PLURAL, registry=registry)
        async def resource_changed(meta: kopf.Meta, **_: Any) -> None:
            self._queue.add((meta["namespace"], meta["name"]))

        async def child_changed(meta: kopf.Meta, **_: Any) -> None:
            if owner := meta.annotations.get(names.OWNER_KEY):
                self._queue.add((meta["namespace"], owner))

        for child in WATCHED_CHILDREN:
            kopf.on.event(*child, id=child[2], registry=registry)(child_changed)
        return registry

    async def _reconcile(self, key: Key) -> bool:
        try:
            await asyncio.to_thread(reconcile, self._kube, self._config, *key)
        except (ApiError, BlockedError) as error:
            logger.warning("%s/%s will be tried again: %s", *key, error)
            return False
        except Exception:
            # One resource's surprise must not stop the others.
            logger.exception("%s/%s hit a bug in the operator.", *key)
            return False
        return True

    async def _resync_forever(self) -> None:
        while True:
            await asyncio.sleep(RESYNC_SECONDS)
            try:
                resources = await asyncio.to_thread(self._kube.find, names.KIND)
            except ApiError as error:
                logger.warning("Could not list InferenceServices: %s", error)
                continue
            for resource in resources:
                self._queue.add((resource["metadata"]["namespace"], resource["metadata"]["name"]))
            self._last_resync = time.monotonic()


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # `reconcile` posts events, on transitions only.
    settings.scanning.disabled = True  # It would need to watch CRDs and namespaces.
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    # Filtered by the server, or every pod in the cluster would pass through this process.
    for child in WATCHED_CHILDREN:
        settings.watching.label_selectors[child] = names.OWNER_KEY
    return settings
