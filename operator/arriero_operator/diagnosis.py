"""Reads a Deployment and its pods, and says how the service is doing and why. Pure."""

import enum
import re
from dataclasses import dataclass

from arriero_operator import names
from arriero_operator.names import Json

# One exit may be a node's reboot. Stalled makes GitOps tools give up, so it waits for a pattern.
RESTARTS_BEFORE_STALLED = 2
FATAL_ERROR, USAGE_ERROR = 1, 2  # The runtime's exit codes.
IMAGE_REASONS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}


class Phase(enum.IntEnum):
    """In rising order of how much the user needs to hear of it."""

    READY = 0
    PROGRESSING = 1
    TROUBLED = 2  # Something is wrong that may pass by itself.
    STALLED = 3  # Somebody has to act.


@dataclass(frozen=True)
class Verdict:
    phase: Phase
    reason: str
    message: str


def diagnose(deployment: Json, pods: list[Json]) -> Verdict:
    wanted = deployment["spec"]["replicas"]
    status = deployment.get("status", {})
    available = status.get("availableReplicas", 0)
    updated = status.get("updatedReplicas", 0)
    observed = status.get("observedGeneration", 0) >= deployment["metadata"]["generation"]
    if observed and wanted == available == updated == status.get("replicas", 0):
        if wanted == 0:
            return Verdict(Phase.READY, "ScaledToZero", "No replicas are asked for.")
        return Verdict(Phase.READY, "Serving", f"{wanted} of {wanted} replicas are serving.")

    # Pods of an earlier spec say nothing about this one.
    digest = _digest(deployment["spec"]["template"])
    current = [
        pod for pod in pods if _digest(pod) == digest and "deletionTimestamp" not in pod["metadata"]
    ]
    current.sort(key=lambda pod: pod["metadata"]["name"])
    causes = [cause for pod in current if (cause := _pod_trouble(pod))]
    failure = _condition(deployment, "ReplicaFailure")
    if observed and failure.get("status") == "True":
        causes.append(Verdict(Phase.STALLED, "PodsRefused", failure.get("message", "")))

    serving = sum(_condition(pod, "Ready").get("status") == "True" for pod in current)
    progress = f"{min(serving, wanted)} of {wanted} replicas are serving the current spec."
    verdict = max(
        causes,
        key=lambda cause: cause.phase,
        default=Verdict(Phase.PROGRESSING, "Progressing", progress),
    )
    expired = _condition(deployment, "Progressing").get("reason") == "ProgressDeadlineExceeded"
    if not (observed and expired):
        return verdict
    if causes:
        return Verdict(Phase.STALLED, verdict.reason, verdict.message)
    advice = "The rollout is past its deadline: see the pods' events and logs."
    return Verdict(Phase.STALLED, "ProgressDeadlineExceeded", f"{progress} {advice}")


def _pod_trouble(pod: Json) -> Verdict | None:
    status = pod.get("status", {})
    if status.get("reason") == "Evicted":
        return Verdict(Phase.TROUBLED, "Evicted", status.get("message", "A pod was evicted."))
    if status.get("phase") in ("Failed", "Succeeded"):
        return None
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        # An autoscaler or a volume provisioner may be on its way.
        return Verdict(Phase.TROUBLED, "Unschedulable", scheduled.get("message", ""))
    for container in status.get("containerStatuses", []):
        if container["name"] == names.CONTAINER and not container.get("ready"):
            return _cannot_start(container) or _last_exit(container)
    return None


def _cannot_start(container: Json) -> Verdict | None:
    waiting = container.get("state", {}).get("waiting", {})
    reason, detail = waiting.get("reason"), waiting.get("message", "")
    if reason in IMAGE_REASONS:
        advice = "check that it is pushed, and the chart's image and pull secret values"
        message = f"Cannot pull {container['image']}: {advice}. {detail}"
        return Verdict(Phase.STALLED, "ImagePullFailed", message.strip())
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        message = f"The container cannot start until this is mended: {detail}"
        return Verdict(Phase.STALLED, "ContainerConfigError", message)
    return None


def _last_exit(container: Json) -> Verdict | None:
    # The last state counts while the next try is loading, or the cause would come and go.
    ended = container.get("state", {}).get("terminated")
    ended = ended or container.get("lastState", {}).get("terminated")
    if not ended:
        return None
    repeated = container.get("restartCount", 0) >= RESTARTS_BEFORE_STALLED
    phase = Phase.STALLED if repeated else Phase.TROUBLED
    if ended.get("reason") == "OOMKilled":
        advice = "raise resources.limits.memory, lower limits.maxTotalTokens, or quantize further"
        return Verdict(phase, "OutOfMemory", f"The runtime ran out of memory: {advice}.")
    code, said = ended["exitCode"], _last_words(ended.get("message", ""))
    if code in (FATAL_ERROR, USAGE_ERROR) and said:
        return Verdict(phase, "RuntimeFailed", said)
    advice = "see the pod's events for a failed probe, and `kubectl logs --previous`"
    message = f"The runtime exited with code {code}: {advice}."
    if said:
        message += f" Its last line: {said}"
    return Verdict(phase, "RuntimeFailed", message)


def _last_words(message: str) -> str:
    """`message` is the runtime's own sentence, or else the end of its log."""
    # A usage error is drawn in a box, and wrapped to fit.
    if boxed := re.findall(r"^│(.*)│$", message.rpartition("╭")[2], re.MULTILINE):
        return " ".join(" ".join(boxed).split())
    return message.strip().rpartition("\n")[2]


def _digest(pod: Json) -> object:
    return pod["metadata"].get("annotations", {}).get(names.DIGEST_KEY)


def _condition(resource: Json, kind: str) -> Json:
    conditions: list[Json] = resource.get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})
