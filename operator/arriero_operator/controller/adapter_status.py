"""The state of each adapter, from what the replicas say of it. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from arriero.planning.adapters import AdapterState
from arriero.planning.options import MAX_LORA_RANKS
from arriero.planning.redaction import without_queries
from arriero.planning.reports import Reason, decode_error
from arriero_operator.api.adapters import Adapter, AdapterStatus
from arriero_operator.api.health import Health, Phase
from arriero_operator.api.wording import about_adapter
from arriero_operator.controller.adapter_poller import Answer
from arriero_operator.controller.claims import ADAPTER_REASONS

CONDITION = "AdaptersReady"
REVISION = re.compile(r"[0-9a-f]{40}|sha256:[0-9a-f]{64}")

_MAX_MESSAGE_LENGTH = 512
_NO_REPLICA = "NoReplicaServing", "It is loaded when a replica starts."
_LOADING = "Loading", "The replicas are loading it."
_OUTDATED = "AwaitingRollout", "It is left to the replicas of the new spec."
_SILENT = (
    "ReplicaUnreachable",
    "A replica does not answer the operator, though it may serve the adapter: "
    "let the operator's pod through your NetworkPolicies.",
)


@dataclass(frozen=True)
class Replica:
    """One that serves."""

    answer: Answer | None
    """None if it was started without adapters."""
    has_this_base: bool
    is_leaving: bool
    """Whether a rollout is replacing it. It may lack a claim or a Secret that the next one has."""


@dataclass(frozen=True)
class Listed:
    """An entry of model.adapters, with what the operator knows of it."""

    adapter: Adapter
    id: str
    observed_for: str
    before: AdapterStatus | None
    """Its last status, unless the entry has changed since."""
    pin: str | None


def first_revision(adapter: Adapter, id_: str, answers: Sequence[Answer]) -> str | None:
    """The revision to pin. One that failed is not, so that a corrected upload is taken."""
    if adapter.claim or adapter.source.startswith("https://"):
        return None
    loaded = (answer.states[id_] for answer in answers if answer.serves(id_, None))
    revisions = (state.revision for state in loaded if state and state.revision)
    return next(filter(REVISION.fullmatch, revisions), None)


def status_of(listed: Listed, replicas: Sequence[Replica], problem: Health | None) -> AdapterStatus:
    """`problem` is why the operator cannot give the adapter to pods."""
    id_, before = listed.id, listed.before
    answers = [replica.answer for replica in replicas if replica.answer]
    states = [state for answer in answers if (state := answer.states.get(id_))]
    ready = sum(answer.serves(id_, listed.pin) for answer in answers)
    ranks = (s.rank for s in states if s.rank and 0 < s.rank <= MAX_LORA_RANKS**2)
    status = AdapterStatus(
        name=listed.adapter.name,
        state="Ready",
        ready_replicas=ready,
        rank=next(ranks, before and before.rank),
        revision=listed.pin,
        observed_for=listed.observed_for,
    )

    def not_ready(state: str, reason: str, message: str) -> AdapterStatus:
        shown = without_queries(message)[:_MAX_MESSAGE_LENGTH]
        return status.model_copy(update={"state": state, "reason": reason, "message": shown})

    if problem:
        return not_ready("Failed", problem.reason, problem.message)
    if before and before.reason in ADAPTER_REASONS:  # The claim has been put right.
        before = None
    # A restart of the operator, or a new replica, is no news until the pods have been asked.
    is_unasked = any(id_ not in answer.states and not answer.is_silent for answer in answers)
    if before and (is_unasked or (not replicas and before.state != "Loading")):
        count = min(before.ready_replicas, len(replicas))
        return before.model_copy(update={"ready_replicas": count, "revision": listed.pin})
    if not replicas:
        return not_ready("Loading", *_NO_REPLICA)
    if ready == len(replicas):
        return status
    waits = set()
    for replica in replicas:
        state = replica.answer.states.get(id_) if replica.answer else None
        if state and state.phase == "Failed":
            if not replica.is_leaving or (before and before.state == "Failed"):
                return not_ready("Failed", *_failure(state))
            waits.add(_OUTDATED)
        elif not replica.answer or not (state or replica.has_this_base):
            waits.add(_OUTDATED)
        elif replica.answer.is_silent and not replica.answer.serves(id_, listed.pin):
            waits.add(_SILENT)
    return not_ready("Loading", *next((w for w in (_SILENT, _OUTDATED) if w in waits), _LOADING))


def _failure(state: AdapterState) -> tuple[str, str]:
    if not (report := decode_error(state.error or "")):
        return Reason.MODEL_UNUSABLE.value, "A replica cannot load it, and its log says why."
    is_word = re.fullmatch(r"[A-Z][A-Za-z]{0,63}", report.reason)
    return report.reason if is_word else Reason.MODEL_UNUSABLE.value, about_adapter(report.parts)


def condition_of(adapters: Sequence[AdapterStatus]) -> tuple[bool, str, str]:
    if failed := [each for each in adapters if each.state == "Failed"]:
        return False, "AdapterFailed", " ".join(f"{each.name}: {each.message}" for each in failed)
    if loading := [each for each in adapters if each.state == "Loading"]:
        names = ", ".join(each.name for each in loading)
        return False, loading[0].reason or "Loading", f"Not yet on every replica: {names}."
    if not adapters:
        return True, "NoAdapters", "model.adapters lists none."
    return True, "Loaded", "Every adapter has been loaded."


def changes_of(before: Sequence[AdapterStatus], now: Sequence[AdapterStatus]) -> list[Health]:
    """One for each adapter that has become Ready, or has failed for a new reason."""
    known = {(each.observed_for, each.state, each.reason) for each in before}
    return [
        Health(Phase.READY, "AdapterReady", f"Every replica serves the adapter {each.name}.")
        if each.state == "Ready"
        else Health(Phase.DEGRADED, "AdapterFailed", f"{each.name}: {each.message}")
        for each in now
        if each.state != "Loading" and (each.observed_for, each.state, each.reason) not in known
    ]
