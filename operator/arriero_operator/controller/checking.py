"""Runs `arriero check` on a new spec in a Job, before a serving pod is stopped for that spec.

A rollout is blocked only by a refusal, or by a fault that the new pods would have too. A check that
cannot run passes: the image may be too old to have the command, or the node too full for its pod.
"""

import logging
from collections.abc import Sequence
from datetime import datetime

from arriero.planning.reports import decode_error
from arriero_operator.api.health import PAST_DEADLINE, Health, Phase
from arriero_operator.api.wording import in_spec_terms
from arriero_operator.config import Config
from arriero_operator.controller import jobs
from arriero_operator.controller.diagnosis import USAGE_ERROR, pod_failure
from arriero_operator.kube.children import Children
from arriero_operator.kube.client import ApiError
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json
from arriero_operator.render.check_job import SUFFIX

logger = logging.getLogger(__name__)

_CHECKING = Health(
    Phase.PROGRESSING, "Checking", "A Job is checking the spec before a pod is stopped for it."
)
_RUN_SECONDS = 120  # A custom image may ignore its arguments, and never exit.


def check(
    children: Children,
    job: Json,
    all_pods: list[Json],
    variant: str,
    config: Config,
    now: datetime,
    args: Sequence[str] = (),
) -> Health | None:
    """Starts `job` if need be. Returns None once the rollout may go on, or else why it may not."""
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
            if ended := pods.last_termination(container):
                return _refusal(ended, args)
            if started := state.get("running", {}).get("startedAt"):
                return _CHECKING if _seconds_since(started, now) < _RUN_SECONDS else None
            if (cause := pod_failure(pod, variant, args)) and cause.phase is Phase.STALLED:
                return cause
            if age >= config.progress_deadline_seconds:
                advice = f"`kubectl describe pod {pod['metadata']['name']}` says why."
                return Health(Phase.STALLED, PAST_DEADLINE, f"The check cannot start: {advice}")
            return _CHECKING
    return _CHECKING if age < config.unschedulable_seconds and not jobs.is_over(live) else None


def _refusal(ended: Json, args: Sequence[str]) -> Health | None:
    # A usage error of `check` itself means only that the image's command is of another release.
    report = decode_error(ended.get("message", "")) if ended["exitCode"] != USAGE_ERROR else None
    if report is None:
        return None
    error = in_spec_terms(report.parts, args)
    return Health(Phase.STALLED, "InvalidSpec", f"The runtime refuses it: {error}")


def _seconds_since(stamp: str, now: datetime) -> float:
    return (now - datetime.fromisoformat(stamp)).total_seconds()
