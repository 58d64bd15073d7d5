"""Builds the InferenceService's status and events from the result of a reconcile. Pure."""

import contextlib
from dataclasses import dataclass
from datetime import datetime

import pydantic

from arriero.planning.facts import Task
from arriero.planning.redaction import without_queries
from arriero.planning.reports import Stage
from arriero_operator.api.adapters import AdapterStatus
from arriero_operator.api.health import Health, Phase
from arriero_operator.api.records import Inspected, InspectedModel, Placement
from arriero_operator.api.status import Condition, Status
from arriero_operator.controller import adapter_status
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json

MAX_MESSAGE_LENGTH = 1024


@dataclass
class ReconcileResult:
    """What a reconcile has learnt, as far as it got."""

    model: InspectedModel | None = None
    awaits_draft: bool = False
    """Whether the spec has a draft model that `model` does not have yet."""
    placement: Placement | None = None
    placed: bool = False
    """Whether `placement` is for this spec, and not merely the last one on record."""
    unplaced: Health | None = None
    rolled_back: Health | None = None
    """Set only by the reconcile that rolls back."""
    deployment: Json | None = None
    service: Json | None = None
    serving: int = 0
    """Replicas that serve any spec. Counted from the pods, as the Deployment's count lags."""
    wanted: int = 1
    stage: Stage | None = None
    """How far the slowest new replica is."""
    task: Task | None = None
    template_digest: object = None
    """That of the pod template which was rendered for this spec."""
    adapters: list[AdapterStatus] | None = None


def recorded_adapters(resource: Json) -> list[AdapterStatus]:
    with contextlib.suppress(pydantic.ValidationError):
        listed = resource.get("status", {}).get("adapters", ())
        return [AdapterStatus.model_validate(each, extra="ignore") for each in listed]
    return []


def build_status(resource: Json, health: Health, result: ReconcileResult, now: datetime) -> Json:
    """The new status. It equals the present one if nothing has changed, whatever `now` is."""
    metadata = resource["metadata"]
    conditions = []
    for kind, (holds, reason, message) in _conditions(health, result).items():
        before = pods.condition(resource, kind)
        unchanged = before.get("status") == str(holds)
        conditions.append(
            Condition(
                type=kind,
                status="True" if holds else "False",
                reason=reason,
                message=_shown(message),
                observed_generation=metadata["generation"],
                last_transition_time=before["lastTransitionTime"] if unchanged else _stamp(now),
            )
        )
    counts = (result.deployment or {}).get("status", {})
    host = f"{names.child_name(metadata['name'])}.{metadata['namespace']}.svc"
    pool = result.placement and result.placement.pool
    status = Status(
        observed_generation=metadata["generation"],
        conditions=conditions,
        phase=str(result.stage or health.reason),
        source=_shown_source(resource),
        adapters=result.adapters or None,
        url=f"http://{host}:{names.HTTP_PORT}" if result.service else None,
        replicas=counts.get("replicas", 0),
        ready_replicas=counts.get("readyReplicas", 0),
        replica_summary=f"{result.serving}/{result.wanted}",
        selector=names.pod_selector(metadata["name"], pool.hosts if pool else 1),
    ).to_json()
    # The pinned revision outlives a bad edit, so that undoing the edit serves the same weights.
    model = result.model.to_json() if result.model else resource.get("status", {}).get("model")
    records = {"model": model, "placement": result.placement and result.placement.to_json()}
    records["task"] = result.task or resource.get("status", {}).get("task")
    return status | {field: record for field, record in records.items() if record}


def _shown(message: str) -> str:
    return without_queries(message)[:MAX_MESSAGE_LENGTH]


def _shown_source(resource: Json) -> str | None:
    """From the raw spec, which may be invalid."""
    source = resource.get("spec", {}).get("model", {}).get("source")
    return without_queries(source.partition("?")[0]) if isinstance(source, str) else None


def _conditions(health: Health, result: ReconcileResult) -> dict[str, tuple[bool, str, str]]:
    def overall(holds: bool) -> tuple[bool, str, str]:
        return holds, health.reason, health.message if holds else ""

    resolved = (False, health.reason, health.message)
    if (model := result.model) and not result.awaits_draft:
        draft = f", with a draft of {_what(model.draft)}" if model.draft else ""
        resolved = (True, "Inspected", f"{_what(model)}{draft}.")
    placed = (False, health.reason, "")
    if result.unplaced:
        placed = (False, result.unplaced.reason, result.unplaced.message)
    elif result.placed and result.placement:
        placed = (True, "Placed", _where(result.placement))
    # kstatus reads whichever of Reconciling and Stalled it meets first, so never set both.
    conditions = {
        "Ready": (health.phase is Phase.READY, health.reason, health.message),
        "Reconciling": overall(health.phase in (Phase.PROGRESSING, Phase.DEGRADED)),
        "Stalled": overall(health.phase is Phase.STALLED),
        "ModelResolved": resolved,
        "Placed": placed,
        "Available": _available(result),
    }
    if result.adapters is not None:
        conditions[adapter_status.CONDITION] = adapter_status.condition_of(result.adapters)
    return conditions


def _available(result: ReconcileResult) -> tuple[bool, str, str]:
    if result.serving:
        return True, "Serving", "At least one replica is serving."
    if result.wanted == 0:
        return False, "ScaledToZero", "No replicas are wanted."
    return False, "NoReplicaServing", "No replica is serving."


def _what(model: Inspected) -> str:
    pin = f" at {model.revision}" if model.revision else ""
    adapter = f", with an adapter of rank {model.lora_rank}" if model.lora_rank else ""
    text_only = f" (text only, from {model.multimodal})" if model.multimodal else ""
    return f"{model.architecture}{text_only} in {model.format}{adapter}{pin}"


def _where(placement: Placement) -> str:
    what = f"{placement.backend} and {placement.weight_type} weights"
    why = f" {placement.departure.reason}" if placement.departure else ""
    return f"On {placement.hardware}, with {what}.{why}"


def build_events(
    resource: Json, health: Health, result: ReconcileResult, now: datetime
) -> list[Json]:
    """The events for whatever differs from the resource's present status."""
    changes = []
    before = resource.get("status", {}).get("placement", {}).get("hardware")
    if result.placed and result.placement and result.placement.hardware != before:
        moved = f" It was on {before}." if before else ""
        changes.append(Health(Phase.PROGRESSING, "Placed", _where(result.placement) + moved))
    departure = result.placement and result.placement.departure
    recorded = resource.get("status", {}).get("placement", {}).get("departure")
    if result.placed and result.placement and departure and departure.to_json() != recorded:
        changes.append(Health(Phase.DEGRADED, "PlanChanged", _where(result.placement)))
    if result.rolled_back:
        changes.append(Health(Phase.STALLED, "RolledBack", result.rolled_back.message))
    # A Placed event makes a Progressing one redundant.
    if pods.condition(resource, "Ready").get("reason") != health.reason and not (
        changes and health.phase is Phase.PROGRESSING
    ):
        changes.append(health)
    changes += adapter_status.changes_of(recorded_adapters(resource), result.adapters or ())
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
            "type": "Warning" if each.phase >= Phase.DEGRADED else "Normal",
            "reason": each.reason,
            "message": _shown(each.message),
            "source": {"component": names.OPERATOR},
            "firstTimestamp": _stamp(now),
            "lastTimestamp": _stamp(now),
            "count": 1,
        }
        for each in changes
    ]


def _stamp(utc: datetime) -> str:
    return utc.strftime("%Y-%m-%dT%H:%M:%SZ")
