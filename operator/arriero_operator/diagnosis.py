"""Reads a Deployment and its pods, and says how the service is doing and why. Pure."""

import enum
import re
from dataclasses import dataclass
from datetime import datetime

from arriero_operator import names
from arriero_operator import pods as pod_state
from arriero_operator.names import Json
from arriero_operator.spec import Spec

# One exit may be a node's reboot. Stalled makes GitOps tools give up, so it waits for a pattern.
RESTARTS_BEFORE_STALLED = 2
FATAL_ERROR, USAGE_ERROR = 1, 2  # The runtime's exit codes.
PAST_DEADLINE = "ProgressDeadlineExceeded"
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


class BlockedError(Exception):
    """Something that we do not watch is in the way, so only trying again will show it gone."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict


def is_autoscaled(deployment: Json) -> bool:
    return names.AUTOSCALING_KEY in deployment["metadata"].get("annotations", {})


def can_answer(spec: Spec, pods: list[Json], since: datetime) -> bool:
    """Whether a pod is ready, or the model may sleep and no pod has been waking before `since`."""
    staying = [pod for pod in pods if not (pod_state.is_leaving(pod) or pod_state.has_ended(pod))]
    if any(map(pod_state.is_ready, staying)):
        return True
    made = (datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) for pod in staying)
    may_sleep = spec.autoscaling is not None and not spec.autoscaling.min_replicas
    return may_sleep and all(time >= since for time in made)


def diagnose(
    deployment: Json,
    pods: list[Json],
    was_ready: bool = False,
    hosts: int = 1,
    variant: str = "cpu",
) -> Verdict:
    """`was_ready` is whether the last verdict on this very spec was Ready, and `can_answer`.

    `variant` is that of the runtime's image.
    """
    wanted = deployment["spec"]["replicas"]
    status = deployment.get("status", {})
    available = status.get("availableReplicas", 0)
    updated = status.get("updatedReplicas", 0)
    observed = status.get("observedGeneration", 0) >= deployment["metadata"]["generation"]
    # The Deployment's counts lag behind its pods, by minutes when a node is lost.
    ready = sum(pod_state.is_ready(pod) and not pod_state.is_leaving(pod) for pod in pods)
    if observed and ready >= wanted == available == updated == status.get("replicas", 0):
        if wanted == 0:
            idle = is_autoscaled(deployment)
            why = "It is idle, until a request wakes it." if idle else "No replicas are asked for."
            return Verdict(Phase.READY, "ScaledToZero", why)
        return Verdict(Phase.READY, "Serving", f"{wanted} of {wanted} replicas are serving.")

    # Pods of an earlier spec say nothing about this one.
    digest = pod_state.digest(deployment["spec"]["template"])
    current = [p for p in pods if pod_state.digest(p) == digest and not pod_state.is_leaving(p)]
    causes = [cause for pod in current if (cause := pod_trouble(pod, variant))]
    failure = pod_state.condition(deployment, "ReplicaFailure")
    if observed and failure.get("status") == "True":
        causes.append(Verdict(Phase.STALLED, "PodsRefused", failure.get("message", "")))

    serving = sum(map(pod_state.is_ready, current)) // hosts
    progress = f"{min(serving, wanted)} of {wanted} replicas are serving the current spec."
    # Load is no news to whoever waits for a rollout, as GitOps tools do.
    scaling = was_ready and is_autoscaled(deployment)
    if scaling and all(pod_state.digest(pod) == digest for pod in pods):
        untroubled = Verdict(Phase.READY, "Scaling", progress)
    else:
        untroubled = Verdict(Phase.PROGRESSING, "Progressing", progress)
    verdict = max(causes, key=lambda cause: cause.phase, default=untroubled)
    expired = pod_state.condition(deployment, "Progressing").get("reason") == PAST_DEADLINE
    if verdict.phase is Phase.READY or not (observed and expired):
        return verdict
    if causes:
        return Verdict(Phase.STALLED, verdict.reason, verdict.message)
    advice = "The rollout is past its deadline: see the pods' events and logs."
    return Verdict(Phase.STALLED, PAST_DEADLINE, f"{progress} {advice}")


def with_hindrance(verdict: Verdict, hindrance: Verdict | None) -> Verdict:
    """`hindrance` is why pods are missing, which `diagnose` cannot see."""
    if hindrance is None:
        return verdict
    is_trouble = hindrance.phase >= Phase.TROUBLED
    if verdict.reason == PAST_DEADLINE and is_trouble:
        return Verdict(Phase.STALLED, hindrance.reason, hindrance.message)
    # That pods are on their way is no news while a model that is Ready scales.
    if verdict.phase is Phase.PROGRESSING or (verdict.phase is Phase.READY and is_trouble):
        return hindrance
    return verdict


def pod_trouble(pod: Json, variant: str = "cpu") -> Verdict | None:
    status = pod.get("status", {})
    if status.get("reason") == "Evicted":
        return Verdict(Phase.TROUBLED, "Evicted", status.get("message", "A pod was evicted."))
    if pod_state.has_ended(pod):
        return None
    scheduled = pod_state.condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        # An autoscaler or a volume provisioner may be on its way.
        return Verdict(Phase.TROUBLED, "Unschedulable", scheduled.get("message", ""))
    unready = (container for container in pod_state.containers(pod) if not container.get("ready"))
    causes = (_cannot_start(each, variant) or _last_exit(each) for each in unready)
    return next(filter(None, causes), None)


def _cannot_start(container: Json, variant: str) -> Verdict | None:
    waiting = container.get("state", {}).get("waiting", {})
    reason, detail = waiting.get("reason"), waiting.get("message", "")
    if reason in IMAGE_REASONS:
        advice = "check that it is pushed, and the chart's image and pull secret values"
        if container["name"] == names.CONTAINER:
            build = f"make images VARIANTS={variant} REGISTRY=... TAG=... PUSH=1"
            advice = (
                f"this model needs the {variant} variant of the runtime image. Push it with "
                f"`{build}`, or check the chart's image and pull secret values"
            )
        message = f"Cannot pull {container['image']}: {advice}. {detail}"
        return Verdict(Phase.STALLED, "ImagePullFailed", message.strip())
    if reason == "CreateContainerConfigError" and "secret" in detail.lower():
        return Verdict(Phase.STALLED, "SecretNotFound", f"A Secret is missing: {detail}")
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        message = f"The container cannot start until this is mended: {detail}"
        return Verdict(Phase.STALLED, "ContainerConfigError", message)
    return None


def _last_exit(container: Json) -> Verdict | None:
    # The last state counts while the next try is loading, or the cause would come and go.
    ended = container.get("state", {}).get("terminated")
    ended = ended or container.get("lastState", {}).get("terminated")
    if not ended or (ended["exitCode"] == 0 and container["name"] != names.CONTAINER):
        return None
    repeated = container.get("restartCount", 0) >= RESTARTS_BEFORE_STALLED
    phase = Phase.STALLED if repeated else Phase.TROUBLED
    ours = container["name"] == names.CONTAINER
    who = "The runtime" if ours else f"The container {container['name']}"
    if ended.get("reason") == "OOMKilled":
        advice = "raise resources.limits.memory, lower limits.maxTotalTokens, or quantize further"
        advice = advice if ours else "raise its limit in podTemplate"
        return Verdict(phase, "OutOfMemory", f"{who} ran out of memory: {advice}.")
    code, said = ended["exitCode"], _last_words(ended.get("message", ""))
    if ours and code in (FATAL_ERROR, USAGE_ERROR) and said:
        return Verdict(phase, "RuntimeFailed", said)
    advice = "see the pod's events for a failed probe, and `kubectl logs --previous`"
    message = f"{who} exited with code {code}: {advice}."
    if said:
        message += f" Its last line: {said}"
    return Verdict(phase, "RuntimeFailed" if ours else "ContainerFailed", message)


def _last_words(message: str) -> str:
    """`message` is the runtime's own sentence, or else the end of its log."""
    # A usage error is drawn in a box, and wrapped to fit.
    if boxed := re.findall(r"^│(.*)│$", message.rpartition("╭")[2], re.MULTILINE):
        return " ".join(" ".join(boxed).split())
    return message.strip().rpartition("\n")[2]
