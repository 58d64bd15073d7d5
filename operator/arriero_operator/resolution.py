"""Finds out what the model is: from the records, or else by running the inspect Job."""

import contextlib
import json
from typing import TypeVar

import pydantic

from arriero_operator import jobs, names, pods
from arriero_operator.cluster.children import Children
from arriero_operator.diagnosis import RESTARTS_BEFORE_STALLED, Phase, Verdict, pod_trouble
from arriero_operator.names import Json
from arriero_operator.placement.record import InspectedModel, Placement, Record
from arriero_operator.render.inspect_job import SUFFIX
from arriero_operator.spec import Spec

R = TypeVar("R", bound=Record)

_INSPECTING = Verdict(Phase.PROGRESSING, "Inspecting", "A Job is reading the model's headers.")


def replace_mark(resource: Json) -> str:
    """Users' text is of any length, so only its digest is kept."""
    text = resource["metadata"].get("annotations", {}).get(names.REPLACE_KEY)
    return names.digest(text) if text else ""


def inspection_key(resource: Json, spec: Spec) -> str:
    """A Hub model is pinned. Other files may change, so asking for a new place reads them again."""
    pinned = spec.model.source.startswith("hf://")
    return names.digest(
        [spec.model.source, spec.model.revision if pinned else replace_mark(resource)]
    )


def recorded_model(resource: Json, holder: Json | None, key: str) -> InspectedModel | None:
    models = _records(InspectedModel, resource, holder, "model", names.MODEL_KEY)
    return next((model for model in models if model.inspected_for == key), None)


def recorded_placement(resource: Json, holder: Json | None) -> Placement | None:
    return next(iter(_records(Placement, resource, holder, "placement", names.PLACEMENT_KEY)), None)


def _records(
    kind: type[R], resource: Json, holder: Json | None, field: str, annotation: str
) -> list[R]:
    """A child's copy comes first: it is written first, and it is what runs."""
    found = []
    annotations = (holder or {}).get("metadata", {}).get("annotations", {})
    with contextlib.suppress(pydantic.ValidationError):
        found.append(kind.model_validate_json(annotations.get(annotation, "")))
    with contextlib.suppress(pydantic.ValidationError):
        found.append(kind.model_validate(resource.get("status", {}).get(field)))
    return found


def inspect(
    children: Children, job: Json, all_pods: list[Json], key: str
) -> InspectedModel | Verdict:
    """Starts `job` if need be. Until it has a result, says how it is doing."""
    live = jobs.start(children, job, SUFFIX)
    own = jobs.pods_of(live, all_pods)
    for pod in own:
        for container in pods.containers(pod):
            if container["name"] == names.CONTAINER and (result := _result(container, key)):
                return result
    if jobs.is_over(live) and not own:  # Its pod was collected before we could read it.
        children.remove("Job", job["metadata"]["name"])
        children.apply([job])
    causes = [cause for pod in own if (cause := pod_trouble(pod))]
    if not own and not live.get("status", {}).get("active"):
        advice = "If this lasts, `kubectl describe job` says what refuses its pod."
        return Verdict(Phase.PROGRESSING, "Inspecting", f"{_INSPECTING.message} {advice}")
    return max(causes, key=lambda cause: cause.phase, default=_INSPECTING)


def _result(container: Json, key: str) -> InspectedModel | Verdict | None:
    ended = container.get("state", {}).get("terminated")
    ended = ended or container.get("lastState", {}).get("terminated")
    if not ended:
        return None
    try:
        report = json.loads(ended.get("message", ""))
        if ended["exitCode"] == 0:
            return InspectedModel.model_validate(report | {"inspected_for": key})
        reason, message = str(report["reason"]), str(report["error"])
    except (ValueError, KeyError, TypeError):
        if ended["exitCode"]:
            return None
        message = "The inspect Job gave no report: use a runtime image of the operator's version."
        return Verdict(Phase.STALLED, "InspectionFailed", message)
    passing = reason == "SourceUnreachable" and container["restartCount"] < RESTARTS_BEFORE_STALLED
    return Verdict(Phase.TROUBLED if passing else Phase.STALLED, reason, _in_spec_terms(message))


def _in_spec_terms(message: str) -> str:
    for theirs, ours in (
        ("HF_TOKEN", "the token in model.tokenSecretRef"),
        ("HF_ENDPOINT", "the chart's runtime.hubEndpoint"),
        ("--revision", "model.revision"),
    ):
        message = message.replace(f"an {theirs}", ours).replace(theirs, ours)
    return message
