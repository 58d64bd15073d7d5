"""The InferenceService's status, and the pure functions that give it and its events."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from arriero_operator import names, pods
from arriero_operator.diagnosis import Phase, Verdict
from arriero_operator.names import Json
from arriero_operator.placement.record import InspectedModel, Placement
from arriero_operator.schema import Model

MAX_MESSAGE_LENGTH = 1024


class Condition(Model):
    type: str
    """Ready, Reconciling, Stalled, ModelResolved or Placed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, for people."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})]
    """When the status last changed."""


class Status(Model):
    """What the operator last saw."""

    observed_generation: int = -1
    """The generation of the spec that this describes, or -1 before the first reconcile."""
    conditions: list[Condition] = Field(
        [],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Exactly one of Ready, Reconciling and Stalled is True."""
    url: str | None = None
    """The HTTP API, from inside the cluster."""
    model: InspectedModel | None = None
    """What the inspect Job found."""
    placement: Placement | None = None
    """Where the model runs, and why there."""
    replicas: int | None = None
    """How many exist. A replica is one pod, or a group of them."""
    ready_replicas: int | None = None
    """How many serve requests, of this spec or an earlier one."""
    wanted_groups: int | None = None
    """Under autoscaling, how many replicas the gateway asks for, if they span hosts."""
    selector: str | None = None
    """Selects one pod of each replica, for autoscalers."""


@dataclass
class Findings:
    """What a reconcile has learnt, as far as it got."""

    model: InspectedModel | None = None
    placement: Placement | None = None
    placed: bool = False
    """Whether `placement` is for this spec, and not merely the last one on record."""
    unplaced: Verdict | None = None
    went_back: Verdict | None = None
    """Set by the reconcile that gives up on the spec."""
    deployment: Json | None = None
    service: Json | None = None


def build_status(resource: Json, verdict: Verdict, found: Findings, now: datetime) -> Json:
    """Equal to the resource's present status unless something has changed, whatever `now` is."""
    metadata = resource["metadata"]
    conditions = []
    for kind, (holds, reason, message) in _conditions(verdict, found).items():
        before = pods.condition(resource, kind)
        unchanged = before.get("status") == str(holds)
        conditions.append(
            Condition(
                type=kind,
                status="True" if holds else "False",
                reason=reason,
                message=message[:MAX_MESSAGE_LENGTH],
                observed_generation=metadata["generation"],
                last_transition_time=before["lastTransitionTime"] if unchanged else _stamp(now),
            )
        )
    counts = (found.deployment or {}).get("status", {})
    host = f"{names.child_name(metadata['name'])}.{metadata['namespace']}.svc"
    pool = found.placement and found.placement.pool
    status = Status(
        observed_generation=metadata["generation"],
        conditions=conditions,
        url=f"http://{host}:{names.HTTP_PORT}" if found.service else None,
        replicas=counts.get("replicas", 0),
        ready_replicas=counts.get("readyReplicas", 0),
        selector=names.pod_selector(metadata["name"], pool.hosts if pool else 1),
    ).to_json()
    # The pin outlives a bad edit, so that undoing the edit serves the same weights.
    model = found.model.to_json() if found.model else resource.get("status", {}).get("model")
    records = {"model": model, "placement": found.placement and found.placement.to_json()}
    return status | {field: record for field, record in records.items() if record}


def _conditions(verdict: Verdict, found: Findings) -> dict[str, tuple[bool, str, str]]:
    def overall(holds: bool) -> tuple[bool, str, str]:
        return holds, verdict.reason, verdict.message if holds else ""

    resolved = (False, verdict.reason, verdict.message)
    if model := found.model:
        pin = f" at {model.revision}" if model.revision else ""
        resolved = (True, "Inspected", f"{model.architecture} in {model.format}{pin}.")
    placed = (False, verdict.reason, "")
    if found.unplaced:
        placed = (False, found.unplaced.reason, found.unplaced.message)
    elif found.placed and found.placement:
        placed = (True, "Placed", _where(found.placement))
    # kstatus reads whichever of Reconciling and Stalled it meets first, so never set both.
    return {
        "Ready": (verdict.phase is Phase.READY, verdict.reason, verdict.message),
        "Reconciling": overall(verdict.phase in (Phase.PROGRESSING, Phase.TROUBLED)),
        "Stalled": overall(verdict.phase is Phase.STALLED),
        "ModelResolved": resolved,
        "Placed": placed,
    }


def _where(placement: Placement) -> str:
    return f"On {placement.hardware}, with {placement.backend} and {placement.weight_type} weights."


def build_events(resource: Json, verdict: Verdict, found: Findings, now: datetime) -> list[Json]:
    """For what differs from the resource's present status."""
    news = []
    before = resource.get("status", {}).get("placement", {}).get("hardware")
    if found.placed and found.placement and found.placement.hardware != before:
        moved = f" It was on {before}." if before else ""
        news.append(Verdict(Phase.PROGRESSING, "Placed", _where(found.placement) + moved))
    if found.went_back:
        news.append(Verdict(Phase.STALLED, "RolledBack", found.went_back.message))
    # A new place says that things are progressing, too.
    if pods.condition(resource, "Ready").get("reason") != verdict.reason and not (
        news and verdict.phase is Phase.PROGRESSING
    ):
        news.append(verdict)
    metadata = resource["metadata"]
    subject = {key: metadata[key] for key in ("name", "namespace", "uid")}
    return [
        {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {
                "generateName": f"{names.child_name(metadata['name'])}-",
                "namespace": metadata["namespace"],
            },
            "involvedObject": {"apiVersion": names.API_VERSION, "kind": names.KIND, **subject},
            "type": "Warning" if each.phase >= Phase.TROUBLED else "Normal",
            "reason": each.reason,
            "message": each.message[:MAX_MESSAGE_LENGTH],
            "source": {"component": names.OPERATOR},
            "firstTimestamp": _stamp(now),
            "lastTimestamp": _stamp(now),
            "count": 1,
        }
        for each in news
    ]


def _stamp(utc: datetime) -> str:
    return utc.strftime("%Y-%m-%dT%H:%M:%SZ")
