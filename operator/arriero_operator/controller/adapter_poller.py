"""Asks the pods that serve how their adapters are.

Like `progress`, it runs beside the reconciles. A pod is asked every second after a change, and then
ever more rarely, so a settled cluster costs two requests a minute for each replica.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode

import aiohttp

from arriero.planning.adapters import MAX_ADAPTERS, AdapterState, decode_states
from arriero_operator.controller.progress import fetch, pod_session
from arriero_operator.controller.stages import Target
from arriero_operator.objects.names import Key

_SOONEST_SECONDS, _LATEST_SECONDS = 1, 30
_BACKOFF = 0.25  # The wait, as a share of the time for which nothing has changed.
_SILENCE_SECONDS = 10  # A shorter silence is not reported.
_MAX_CONNECTIONS = 100
_MAX_BODY_BYTES = MAX_ADAPTERS * 8192

Pins = Mapping[str, str | None]
"""The id of each adapter, and the revision that it must have, if that is known."""


@dataclass(frozen=True)
class Answer:
    states: Mapping[str, AdapterState | None] = field(default_factory=dict)
    """By id. None if the pod has not seen the entry, and absent if it has not been asked."""
    is_silent: bool = False
    """Whether it does not answer. `states` is then what it last said."""

    def serves(self, id_: str, pin: str | None) -> bool:
        state = self.states.get(id_)
        return state is not None and state.phase == "Ready" and pin in (None, state.revision)


@dataclass
class _Pod:
    pins: Pins
    changed_at: float
    heard_at: float
    due: float = -math.inf
    answer: Answer = Answer()


class AdapterPoller:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # Reconciles run on threads.
        self._pods: dict[Key, dict[Target, _Pod]] = {}
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)

    def answers(self, key: Key) -> dict[Target, Answer]:
        with self._lock:
            return {target: pod.answer for target, pod in self._pods.get(key, {}).items()}

    def follow(self, key: Key, targets: Collection[Target], pins: Pins) -> None:
        """From now on, asks only these pods of the service, and only about these adapters."""
        now = self._clock()
        with self._lock:
            known = self._pods.pop(key, {})
            for target in targets if pins else ():
                pod = known.get(target)
                if pod is None or pod.pins != pins:  # A new object, so a reply in flight is void.
                    pod = _Pod(pins, now, now, answer=pod.answer if pod else Answer())
                self._pods.setdefault(key, {})[target] = pod

    async def poll_forever(self, changed: Callable[[Key], None]) -> None:
        async with asyncio.TaskGroup() as rounds:  # They overlap, or a silent pod would delay all.
            while True:
                await asyncio.sleep(_SOONEST_SECONDS)
                rounds.create_task(self.poll(changed))

    async def poll(self, changed: Callable[[Key], None]) -> None:
        """Asks the pods that are due, and names each service with news."""
        now = self._clock()
        with self._lock:
            due = [
                (key, target, pod)
                for key, pods in self._pods.items()
                for target, pod in pods.items()
                if pod.due <= now
            ]
        if not due:
            return
        for *_, pod in due:
            pod.due = math.inf

        async def ask(session: aiohttp.ClientSession, key: Key, target: Target, pod: _Pod) -> None:
            url = f"{target.url}?{urlencode([('id', id_) for id_ in pod.pins])}"
            async with self._connections:
                body = await fetch(session, url, 200, _MAX_BODY_BYTES)
            if self._record(pod, decode_states(body) if body else None, asked_at=now):
                changed(key)

        async with pod_session() as session:
            await asyncio.gather(*(ask(session, *each) for each in due))

    def _record(self, pod: _Pod, states: list[AdapterState] | None, asked_at: float) -> bool:
        before = pod.answer
        if states is None:
            pod.answer = Answer(
                before.states, before.is_silent or asked_at - pod.heard_at >= _SILENCE_SECONDS
            )
        else:
            said = {state.id: state for state in states}
            pod.answer, pod.heard_at = Answer({id_: said.get(id_) for id_ in pod.pins}), asked_at
        if pod.answer != before:
            pod.changed_at = asked_at
        is_settled = all(pod.answer.serves(*each) for each in pod.pins.items())
        wait = _LATEST_SECONDS if is_settled else _BACKOFF * (asked_at - pod.changed_at)
        pod.due = asked_at + min(wait, _LATEST_SECONDS)
        return pod.answer != before
