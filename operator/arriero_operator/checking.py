"""Asks the runtime's image about a new spec, before a pod that serves is stopped for it.

Only a refusal, or what would stop the serving pod too, holds a rollout up. A check that cannot be
made passes: the image may be too old to have the command, or the node too full for one more pod.
"""

import contextlib
import json
import logging
from datetime import datetime

from arriero_operator import jobs, names, pods
from arriero_operator.cluster.children import Children
from arriero_operator.cluster.kube import ApiError
from arriero_operator.config import Config
from arriero_operator.diagnosis import PAST_DEADLINE, Phase, Verdict, pod_trouble
from arriero_operator.names import Json
from arriero_operator.render.check_job import SUFFIX

logger = logging.getLogger(__name__)

_CHECKING = Verdict(
    Phase.PROGRESSING, "Checking", "A Job is checking the spec before a pod is stopped for it."
)
_RUN_SECONDS = 120  # A custom image may take no notice of its arguments, and never end.


def check(
    children: Children, job: Json, all_pods: list[Json], variant: str, config: Config, now: datetime
) -> Verdict | None:
    """Starts `job` if need be. None lets the rollout go on."""
    try:
        live = jobs.start(children, job, SUFFIX)
    except ApiError as error:
        if not error.is_refusal:
            raise
        logger.warning("Going on without the Job %s: %s", job["metadata"]["name"], error)
        return None
    own = jobs.pods_of(live, all_pods)
    if jobs.is_over(live) and not own:  # Its pod was collected before we could read it.
        children.remove("Job", job["metadata"]["name"])
        children.apply([job])
        return _CHECKING
    age = _seconds_since(live["metadata"]["creationTimestamp"], now)
    for pod in own:
        for container in pods.containers(pod):
            if container["name"] != names.CONTAINER:
                continue
            state = container.get("state", {})
            if ended := state.get("terminated") or container.get("lastState", {}).get("terminated"):
                return _refusal(ended)
            if started := state.get("running", {}).get("startedAt"):
                return _CHECKING if _seconds_since(started, now) < _RUN_SECONDS else None
            if (cause := pod_trouble(pod, variant)) and cause.phase is Phase.STALLED:
                return cause
            if age >= config.progress_deadline_seconds:
                advice = f"`kubectl describe pod {pod['metadata']['name']}` says why."
                return Verdict(Phase.STALLED, PAST_DEADLINE, f"The check cannot start: {advice}")
            return _CHECKING
    return _CHECKING if age < config.unschedulable_seconds and not jobs.is_over(live) else None


def _refusal(ended: Json) -> Verdict | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        error = json.loads(ended.get("message", ""))["error"]
        return Verdict(Phase.STALLED, "InvalidSpec", f"The runtime refuses it: {error}")
    return None


def _seconds_since(stamp: str, now: datetime) -> float:
    return (now - datetime.fromisoformat(stamp)).total_seconds()
