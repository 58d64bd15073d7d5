"""Asks the pods that are loading a model how far they are.

It is best effort, and runs beside the reconciles: a pod that cannot be reached delays none of them.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Collection

import aiohttp

from arriero.planning.reports import Stage, decode_stage
from arriero_operator.controller.stages import Target
from arriero_operator.objects.names import Key

_INTERVAL_SECONDS = 3
_TIMEOUT_SECONDS = 2
_MAX_BODY_BYTES = 1024


class ProgressPoller:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Reconciles run on threads.
        self._stages: dict[Key, dict[Target, Stage | None]] = {}

    def follow(self, key: Key, targets: Collection[Target]) -> dict[Target, Stage]:
        """From now on, polls only these pods of the service. Returns what they last said."""
        with self._lock:
            known = self._stages.pop(key, {})
            if targets:
                self._stages[key] = {target: known.get(target) for target in targets}
        return {target: stage for target in targets if (stage := known.get(target))}

    async def poll_forever(self, changed: Callable[[Key], None]) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            for key in await self.poll():
                changed(key)

    async def poll(self) -> set[Key]:
        """Returns the services with news. A pod that gives no answer keeps its last one."""
        with self._lock:
            asked = [(key, target) for key, stages in self._stages.items() for target in stages]
        if not asked:
            return set()
        async with pod_session() as session:
            answers = await asyncio.gather(*(_ask(session, target.url) for _, target in asked))
        changed = set()
        with self._lock:
            for (key, target), stage in zip(asked, answers, strict=True):
                stages = self._stages.get(key, {})
                if stage and target in stages and stages[target] != stage:
                    stages[target] = stage
                    changed.add(key)
        return changed


async def _ask(session: aiohttp.ClientSession, url: str) -> Stage | None:
    body = await fetch(session, url, 503, _MAX_BODY_BYTES)
    return decode_stage(body) if body else None


def pod_session() -> aiohttp.ClientSession:
    # aiohttp ignores the proxy variables, unless it is told to trust them.
    timeout = aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
    return aiohttp.ClientSession(timeout=timeout, auto_decompress=False)


async def fetch(
    session: aiohttp.ClientSession, url: str, status: int, max_bytes: int
) -> bytes | None:
    """The body, if it comes with this status. The pod may be anyone's, so its size is bounded."""
    with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
        async with session.get(url, allow_redirects=False) as response:
            size = response.content_length
            if response.status == status and size and size <= max_bytes:
                return await response.read()
    return None
