"""The InferenceService's status, and the pure functions that give it and its events."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from arriero_operator import names
from arriero_operator.diagnosis import Phase, Verdict
from arriero_operator.names import Json
from arriero_operator.schema import Model

MAX_MESSAGE_LENGTH = 1024


class Condition(Model):
    type: str
    """Ready, Reconciling or Stalled."""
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
    replicas: int | None = None
    """How many pods exist."""
    ready_replicas: int | None = None
    """How many pods serve requests, of this spec or an earlier one."""
    selector: str | None = None
    """Selects the pods, for autoscalers."""


def build_status(
    resource: Json, verdict: Verdict, deployment: Json | None, service: Json | None, now: datetime
) -> Json:
    """Equal to the resource's present status unless something has changed, whatever `now` is."""
    metadata = resource["metadata"]
    # kstatus reads whichever of Reconciling and Stalled it meets first, so never set both.
    truths = {
        "Ready": verdict.phase is Phase.READY,
        "Reconciling": verdict.phase in (Phase.PROGRESSING, Phase.TROUBLED),
        "Stalled": verdict.phase is Phase.STALLED,
    }
    conditions = []
    for kind, holds in truths.items():
        before = _condition(resource.get("status", {}), kind)
        unchanged = before.get("status") == str(holds)
        conditions.append(
            Condition(
                type=kind,
                status="True" if holds else "False",
                reason=verdict.reason,
                message=verdict.message[:MAX_MESSAGE_LENGTH] if holds or kind == "Ready" else "",
                observed_generation=metadata["generation"],
                last_transition_time=before["lastTransitionTime"] if unchanged else _stamp(now),
            )
        )
    counts = (deployment or {}).get("status", {})
    host = f"{names.child_name(metadata['name'])}.{metadata['namespace']}.svc"
    return Status(
        observed_generation=metadata["generation"],
        conditions=conditions,
        url=f"http://{host}:{names.HTTP_PORT}" if service else None,
        replicas=counts.get("replicas", 0),
        ready_replicas=counts.get("readyReplicas", 0),
        selector=names.pod_selector(metadata["name"]),
    ).to_json()


def build_event(resource: Json, verdict: Verdict, now: datetime) -> Json | None:
    """An Event, if the reason differs from the one in the resource's present status."""
    if _condition(resource.get("status", {}), "Ready").get("reason") == verdict.reason:
        return None
    metadata = resource["metadata"]
    subject = {key: metadata[key] for key in ("name", "namespace", "uid")}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "generateName": f"{names.child_name(metadata['name'])}-",
            "namespace": metadata["namespace"],
        },
        "involvedObject": {"apiVersion": names.API_VERSION, "kind": names.KIND, **subject},
        "type": "Warning" if verdict.phase >= Phase.TROUBLED else "Normal",
        "reason": verdict.reason,
        "message": verdict.message[:MAX_MESSAGE_LENGTH],
        "source": {"component": names.OPERATOR},
        "firstTimestamp": _stamp(now),
        "lastTimestamp": _stamp(now),
        "count": 1,
    }


def _condition(status: Json, kind: str) -> Json:
    conditions: list[Json] = status.get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})


def _stamp(utc: datetime) -> str:
    return utc.strftime("%Y-%m-%dT%H:%M:%SZ")
