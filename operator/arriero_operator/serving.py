"""Decides which spec the pods run: the one that is asked for, or the last that served.

The last that served stays while a new one is checked or refused, and comes back if a new one has
cost it pods and cannot start. The user's spec is never written to.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from arriero_operator import checking, fallback, names, pods, resolution
from arriero_operator.cluster.children import Children
from arriero_operator.cluster.kube import Kube
from arriero_operator.cluster.state import ClusterState
from arriero_operator.config import Config
from arriero_operator.diagnosis import Phase, Verdict, can_answer
from arriero_operator.fallback import Fallback
from arriero_operator.names import Json, Key
from arriero_operator.placement.record import InspectedModel
from arriero_operator.placement.sizing import Demand
from arriero_operator.render import check_job
from arriero_operator.render.pod import render_pod
from arriero_operator.revisions import Failure, Revision, Revisions, attempt_of, without_counts
from arriero_operator.scheduling import Scheduling
from arriero_operator.spec import Spec
from arriero_operator.status import Findings
from arriero_operator.workload import Workload, live_digests

_CHECK_SECONDS = 5  # How often to look at a check, which may end by time alone.
# The old pod may be the cause of these for a while after it is told to stop.
_WAITS = ("Unschedulable", "NoCapacity", "PodsRefused")
_KEPT = "No pod was stopped for this spec."
_WENT_BACK = "This spec could not start, so the last one that served runs until the next edit."


class _HeldError(Exception):
    """The check has not passed, so nothing of the new spec may be applied."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict


@dataclass
class Serving:
    """For one reconcile. It adds what it learns to `found`."""

    kube: Kube
    state: ClusterState
    config: Config
    key: Key
    resource: Json
    children: Children
    found: Findings
    now: datetime

    def __post_init__(self) -> None:
        self.recheck_seconds: float | None = None
        self._owner = self.resource["metadata"]
        self._revisions = Revisions(self.children, self._owner)
        self._checking: Verdict | None = None
        self._uses_job = False

    def recheck_in(self, seconds: float | None) -> None:
        waits = (wait for wait in (seconds, self.recheck_seconds) if wait is not None)
        self.recheck_seconds = min(waits, default=None)

    def serve(self, demand: Demand, model: InspectedModel) -> Verdict:
        attempt = attempt_of(demand.spec, demand.replace, self.config)
        self._adopt(demand.spec, model)
        failure = self._failure_of(attempt)
        if failure and self._hold(self._fallback(demand.spec)):
            verdict = Verdict(Phase.STALLED, failure.reason, failure.message)
        else:
            verdict = self._try(demand, model, attempt)
        if not self._uses_job:
            self.children.remove("Job", names.child_name(self.key[1] + check_job.SUFFIX))
        return verdict

    def rescue(self, spec: Spec | None) -> None:
        """For a spec that cannot be deployed, as the one before it may not have started either."""
        mark = resolution.replace_mark(self.resource)
        self._failure_of(attempt_of(spec, mark, self.config) if spec else "")
        if not (back := self._fallback(spec)):
            return
        if live_digests(self.children) == {back.served.digest} or back.would_gain:
            was_hungry, placement = self.key in self.state.hungry, self.found.placement
            self._hold(back)
            if was_hungry:  # The new spec still waits for room.
                self.state.hungry.add(self.key)
            if self.found.unplaced and placement and self.found.placement:
                why = {"passed_over": placement.passed_over}
                self.found.placement = self.found.placement.model_copy(update=why)

    def _try(self, demand: Demand, model: InspectedModel, attempt: str) -> Verdict:
        found, scheduling, before = self.found, self._scheduling(demand), self.found.placement
        decision = scheduling.place(before)
        placement, pool = decision.placement, decision.placement.pool
        if decision.problem:
            reason = "NoCapacity" if decision.fits else "NothingFits"
            found.unplaced = Verdict(Phase.STALLED, reason, decision.problem)
        if not decision.deploy or pool is None:
            assert found.unplaced
            found.placement = placement
            self.rescue(demand.spec)
            return found.unplaced

        template, served = render_pod(self.key[1], demand, pool, self.config), self._served_digest
        work = Workload(self.children, self._owner, scheduling, model, placement, template, served)
        self.recheck_in(decision.recheck_seconds)
        try:
            self._heed_refusal(work)
            verdict = work.converge(lambda: self._may_stop(work), self._stays_ready(scheduling))
        except _HeldError as held:
            self._hold(self._fallback(demand.spec))
            cause = held.verdict
            if cause.phase is not Phase.STALLED:
                return cause
            return Verdict(cause.phase, cause.reason, f"{_KEPT} {cause.message}")
        self.recheck_in(work.recheck_seconds)
        found.placement, found.placed = placement, True
        if verdict.phase is not Phase.STALLED:
            verdict = found.unplaced or self._checking or verdict
        if not _has_started(work):
            return self._go_back(work, attempt, verdict) or verdict
        last = self._revisions.served
        if not last or (last.attempt, last.digest) != (attempt, pods.digest(template)):
            spec = without_counts(demand.spec)
            self._revisions.keep(
                Revision(
                    attempt=attempt, spec=spec, model=model, placement=placement, template=template
                )
            )
        return verdict

    def _may_stop(self, work: Workload) -> bool:
        """False leaves a surge that has begun as it is."""
        known = pods.digest(work.template) == work.served or _has_started(work)
        if known or not any(map(pods.is_serving, work.scheduling.servers)):
            return True
        if not (job := self._job_for(work)):
            return True
        verdict = self._check(work, job)
        if verdict and (verdict.phase is Phase.STALLED or not work.has_begun):
            raise _HeldError(verdict)
        self._checking = verdict
        return verdict is None

    def _heed_refusal(self, work: Workload) -> None:
        """Even if there now seems to be room, or a surge would be tried and refused for ever."""
        live = self.children.known("Job", check_job.SUFFIX)
        if live and (job := self._job_for(work)) and pods.digest(job) == pods.digest(live):
            verdict = self._check(work, job)
            if verdict and verdict.phase is Phase.STALLED:
                raise _HeldError(verdict)
            self._uses_job = False

    def _job_for(self, work: Workload) -> Json | None:
        return check_job.render_check_job(self._owner, work.template, work.model, work.pool)

    def _check(self, work: Workload, job: Json) -> Verdict | None:
        own = self.state.pods_of(self.key)
        verdict = checking.check(self.children, job, own, work.variant, self.config, self.now)
        self._uses_job = True
        if verdict is None or verdict.phase is not Phase.STALLED:
            self.recheck_in(_CHECK_SECONDS)
        return verdict

    def _go_back(self, work: Workload, attempt: str, verdict: Verdict) -> Verdict | None:
        served = self._revisions.served
        if not served or served.attempt == attempt or served.digest == pods.digest(work.template):
            return None
        failed = verdict.phase is Phase.STALLED
        if verdict.reason in _WAITS:
            past_deadline = failed and verdict.reason == "Unschedulable"
            failed = past_deadline or work.scheduling.is_overdue(work.pool)
        if not failed:
            return None
        back = self._fallback(work.scheduling.demand.spec)
        if not (back and back.would_gain):
            return None  # It has cost nothing, so it stays, and starts once its cause is mended.
        message = f"{_WENT_BACK} {verdict.message}"
        failure = Failure(attempt=attempt, reason=verdict.reason, message=message)
        # Stored first, so that a restart in between does not try the spec again.
        if not self._revisions.keep(served.model_copy(update={"failure": failure})):
            return None
        self.found.placement, self.found.placed, self.found.unplaced = served.placement, False, None
        self._hold(back)
        self.found.went_back = Verdict(Phase.STALLED, verdict.reason, message)
        return self.found.went_back

    def _failure_of(self, attempt: str) -> Failure | None:
        """Forgets any other's, so that the same spec is tried afresh when it comes again."""
        served = self._revisions.served
        if served and served.failure and served.failure.attempt != attempt:
            self._revisions.keep(served.model_copy(update={"failure": None}))
            return None
        return served.failure if served else None

    def _fallback(self, spec: Spec | None) -> Fallback | None:
        if not (served := self._revisions.served):
            return None
        counts = fallback.counts_of(spec, self.children.known("Deployment"), self.resource)
        demand = fallback.demand_of(self.kube, self.config, self.key[0], served, counts)
        return Fallback(served, self._scheduling(demand)) if demand else None

    def _hold(self, back: Fallback | None) -> bool:
        """Has the pods run the last spec that served, if it can."""
        if not (back and (placed := back.place(self.found.placement))):
            return False
        served = back.served
        work = Workload(
            self.children, self._owner, back.scheduling, served.model, *placed, served.digest, True
        )
        # A rollout to it that is unfinished is not worth a pod.
        serving = filter(pods.is_serving, back.scheduling.servers)
        is_whole = set(map(pods.digest, serving)) <= {pods.digest(work.template)}
        work.converge(may_stop=lambda: is_whole, was_ready=False)
        self.found.placement = work.placement
        self.recheck_in(work.recheck_seconds)
        return True

    def _adopt(self, spec: Spec, model: InspectedModel) -> None:
        """An earlier release kept no revision, and an upgrade may bring a new image at once."""
        placement = self.found.placement
        if self._revisions.served or not (placement and self._was_ready):
            return
        if live := self.children.known("Deployment"):
            template = live["spec"]["template"]
            serving = filter(pods.is_serving, self.state.pods_of(self.key))
            if pods.digest(template) in map(pods.digest, serving):
                fields = without_counts(spec)
                self._revisions.keep(
                    Revision(
                        attempt="", spec=fields, model=model, placement=placement, template=template
                    )
                )

    def _scheduling(self, demand: Demand) -> Scheduling:
        live = self.children.known("Deployment")
        return Scheduling(self.state, self.config, self.key, demand, live, self.now)

    @property
    def _served_digest(self) -> object:
        return self._revisions.served.digest if self._revisions.served else None

    @property
    def _was_ready(self) -> bool:
        ready = pods.condition(self.resource, "Ready")
        current = ready.get("observedGeneration") == self._owner["generation"]
        return bool(current and ready.get("status") == "True")

    def _stays_ready(self, scheduling: Scheduling) -> bool:
        since = self.now - timedelta(seconds=self.config.startup_seconds)
        return self._was_ready and can_answer(scheduling.demand.spec, scheduling.servers, since)


def _has_started(work: Workload) -> bool:
    """Whether a whole replica of it serves."""
    digest = pods.digest(work.template)
    own = (pod for pod in work.scheduling.servers if pods.digest(pod) == digest)
    ready = Counter(pods.group_of(pod) for pod in own if pods.is_serving(pod))
    return max(ready.values(), default=0) >= work.pool.hosts
