"""Decides which spec the pods run: the one that is asked for, or the last that served.

The last spec that served keeps running while a new one is checked or refused. It is rolled back to
if the new one has stopped its pods and cannot start. The user's spec is never written to.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from arriero_operator.api.health import Health, Phase
from arriero_operator.api.records import InspectedModel, Pool
from arriero_operator.api.spec import Spec
from arriero_operator.config import Config
from arriero_operator.controller import checking, fallback, inspection
from arriero_operator.controller.departures import with_departure
from arriero_operator.controller.diagnosis import can_answer
from arriero_operator.controller.fallback import Fallback
from arriero_operator.controller.placer import Placer
from arriero_operator.controller.revisions import (
    Failure,
    Revision,
    Revisions,
    attempt_of,
    without_counts,
)
from arriero_operator.controller.state import ClusterState
from arriero_operator.controller.status import ReconcileResult
from arriero_operator.controller.workload import Workload, live_digests
from arriero_operator.kube.children import Children
from arriero_operator.kube.client import Kube
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.sizing import PlacementRequest
from arriero_operator.render import check_job
from arriero_operator.render.pod import render_pod

_CHECK_SECONDS = 5  # How often to requeue during a check, which may time out without an event.
# A terminating old pod can cause these, so they count as failures only after a timeout.
_CAPACITY_REASONS = ("Unschedulable", "NoCapacity", "PodsRefused")
_NO_POD_STOPPED = "No pod was stopped for this spec."
_ROLLED_BACK = "This spec could not start, so the last one that served runs until the next edit."


class _CheckNotPassedError(Exception):
    """The check has not passed, so nothing of the new spec may be applied."""

    def __init__(self, health: Health) -> None:
        super().__init__(health.message)
        self.health = health


@dataclass
class Serving:
    """The serving stage of one reconcile. It records what it learns in `result`."""

    kube: Kube
    state: ClusterState
    config: Config
    key: Key
    resource: Json
    children: Children
    result: ReconcileResult
    now: datetime

    def __post_init__(self) -> None:
        self.recheck_seconds: float | None = None
        self._owner = self.resource["metadata"]
        self._revisions = Revisions(self.children, self._owner)
        self._checking: Health | None = None
        self._uses_job = False

    def recheck_in(self, seconds: float | None) -> None:
        waits = (wait for wait in (seconds, self.recheck_seconds) if wait is not None)
        self.recheck_seconds = min(waits, default=None)

    def serve(self, request: PlacementRequest, model: InspectedModel) -> Health:
        attempt = attempt_of(request.spec, request.replace, self.config)
        self._adopt(request.spec, model)
        failure = self._failure_of(attempt)
        if failure and self._run_last_served(self._fallback(request.spec)):
            health = Health(Phase.STALLED, failure.reason, failure.message)
        else:
            health = self._deploy(request, model, attempt)
        if not self._uses_job:
            self.children.remove("Job", names.child_name(self.key[1] + check_job.SUFFIX))
        return health

    def restore_last_served(self, spec: Spec | None) -> None:
        """Runs the last spec that served, for when the current one cannot be deployed.

        The spec in between may never have started, so the children cannot be left as they are.
        """
        replace = inspection.replace_digest(self.resource)
        self._failure_of(attempt_of(spec, replace, self.config) if spec else "")
        if not (previous := self._fallback(spec)):
            return
        if live_digests(self.children) == {previous.served.digest} or previous.can_add_replicas:
            was_waiting, placement = (
                self.key in self.state.scheduler.waiting_for_capacity,
                self.result.placement,
            )
            self._run_last_served(previous)
            if was_waiting:  # The new spec still waits for room.
                self.state.scheduler.waiting_for_capacity.add(self.key)
            if self.result.unplaced and placement and self.result.placement:
                why = {"passed_over": placement.passed_over}
                self.result.placement = self.result.placement.model_copy(update=why)

    def _deploy(self, request: PlacementRequest, model: InspectedModel, attempt: str) -> Health:
        result, before = self.result, self.result.placement
        request = with_departure(request, before, self.state.cache.pods_of(self.key))
        placer = self._placer(request)
        decision = placer.place(before)
        placement, pool = decision.placement, decision.placement.pool
        if decision.problem:
            reason = "NoCapacity" if decision.fits else "NothingFits"
            result.unplaced = Health(Phase.STALLED, reason, decision.problem)
        if not decision.deploy or pool is None:
            assert result.unplaced
            result.placement = placement
            self.restore_last_served(request.spec)
            return result.unplaced

        template, served = self._template(request, pool), self._served_digest
        workload = Workload(self.children, self._owner, placer, model, placement, template, served)
        self.recheck_in(decision.recheck_seconds)
        try:
            self._raise_if_refused(workload)
            health = workload.converge(lambda: self._may_stop(workload), self._stays_ready(placer))
        except _CheckNotPassedError as error:
            self._run_last_served(self._fallback(request.spec))
            cause = error.health
            if cause.phase is not Phase.STALLED:
                return cause
            return Health(cause.phase, cause.reason, f"{_NO_POD_STOPPED} {cause.message}")
        self.recheck_in(workload.recheck_seconds)
        result.placement, result.placed = placement, True
        if health.phase is not Phase.STALLED:
            health = result.unplaced or self._checking or health
        if not _has_started(workload):
            return self._roll_back(workload, attempt, health) or health
        last = self._revisions.served
        if not last or (last.attempt, last.digest) != (attempt, pods.digest(template)):
            spec = without_counts(request.spec)
            self._revisions.save(
                Revision(
                    attempt=attempt, spec=spec, model=model, placement=placement, template=template
                )
            )
        return health

    def _template(self, request: PlacementRequest, pool: Pool) -> Json:
        """Pods from before the plan's variable existed are not restarted only to add it."""
        template = render_pod(self.key[1], request, pool, self.config)
        running = live_digests(self.children) | {self._served_digest}
        if pods.digest(template) in running or request.departure:
            return template
        earlier = render_pod(self.key[1], request, pool, self.config, with_plan=False)
        return earlier if pods.digest(earlier) in running else template

    def _may_stop(self, workload: Workload) -> bool:
        """Whether a serving pod may be stopped for this spec, which it may once the check passes.

        Returns False while the check runs if a surge has begun, and otherwise raises.
        """
        known = pods.digest(workload.template) == workload.served or _has_started(workload)
        if known or not any(map(pods.is_serving, workload.placer.servers)):
            return True
        if not (job := self._job_for(workload)):
            return True
        health = self._check(workload, job)
        if health and (health.phase is Phase.STALLED or not workload.has_begun):
            raise _CheckNotPassedError(health)
        self._checking = health
        return health is None

    def _raise_if_refused(self, workload: Workload) -> None:
        """Keeps a failed check in force even if there is room, or a surge would repeat for ever."""
        live = self.children.cached("Job", check_job.SUFFIX)
        if live and (job := self._job_for(workload)) and pods.digest(job) == pods.digest(live):
            health = self._check(workload, job)
            if health and health.phase is Phase.STALLED:
                raise _CheckNotPassedError(health)
            self._uses_job = False

    def _job_for(self, workload: Workload) -> Json | None:
        return check_job.render_check_job(
            self._owner, workload.template, workload.model, workload.pool
        )

    def _check(self, workload: Workload, job: Json) -> Health | None:
        own = self.state.cache.pods_of(self.key)
        args = workload.placer.request.spec.args
        health = checking.check(
            self.children, job, own, workload.variant, self.config, self.now, args
        )
        self._uses_job = True
        if health is None or health.phase is not Phase.STALLED:
            self.recheck_in(_CHECK_SECONDS)
        return health

    def _roll_back(self, workload: Workload, attempt: str, health: Health) -> Health | None:
        served = self._revisions.served
        if (
            not served
            or served.attempt == attempt
            or served.digest == pods.digest(workload.template)
        ):
            return None
        failed = health.phase is Phase.STALLED
        if health.reason in _CAPACITY_REASONS:
            past_deadline = failed and health.reason == "Unschedulable"
            failed = past_deadline or workload.placer.is_overdue(workload.pool)
        if not failed:
            return None
        previous = self._fallback(workload.placer.request.spec)
        if not (previous and previous.can_add_replicas):
            return None  # No replica was lost, so the new spec stays, and starts once it is able.
        message = f"{_ROLLED_BACK} {health.message}"
        failure = Failure(attempt=attempt, reason=health.reason, message=message)
        # Stored first, so that a restart in between does not try the spec again.
        if not self._revisions.save(served.model_copy(update={"failure": failure})):
            return None
        self.result.placement, self.result.placed, self.result.unplaced = (
            served.placement,
            False,
            None,
        )
        self._run_last_served(previous)
        self.result.rolled_back = Health(Phase.STALLED, health.reason, message)
        return self.result.rolled_back

    def _failure_of(self, attempt: str) -> Failure | None:
        """This attempt's recorded failure. Any other is cleared, so that spec can be retried."""
        served = self._revisions.served
        if served and served.failure and served.failure.attempt != attempt:
            self._revisions.save(served.model_copy(update={"failure": None}))
            return None
        return served.failure if served else None

    def _fallback(self, spec: Spec | None) -> Fallback | None:
        if not (served := self._revisions.served):
            return None
        counts = fallback.counts_of(spec, self.children.cached("Deployment"), self.resource)
        request = fallback.request_of(self.kube, self.config, self.key[0], served, counts)
        return Fallback(served, self._placer(request)) if request else None

    def _run_last_served(self, previous: Fallback | None) -> bool:
        """Converges on the last spec that served. Returns False if that cannot be placed."""
        if not (previous and (placed := previous.place(self.result.placement))):
            return False
        served = previous.served
        workload = Workload(
            self.children, self._owner, previous.placer, served.model, *placed, served.digest, True
        )
        # No serving pod is stopped just to finish a rollback.
        serving = filter(pods.is_serving, previous.placer.servers)
        is_rolled_out = set(map(pods.digest, serving)) <= {pods.digest(workload.template)}
        workload.converge(may_stop=lambda: is_rolled_out, was_ready=False)
        self.result.placement = workload.placement
        self.recheck_in(workload.recheck_seconds)
        return True

    def _adopt(self, spec: Spec, model: InspectedModel) -> None:
        """Records what serves if no revision exists, before an upgrade rolls out a new image."""
        placement = self.result.placement
        if self._revisions.served or not (placement and self._was_ready):
            return
        if live := self.children.cached("Deployment"):
            template = live["spec"]["template"]
            serving = filter(pods.is_serving, self.state.cache.pods_of(self.key))
            if pods.digest(template) in map(pods.digest, serving):
                fields = without_counts(spec)
                self._revisions.save(
                    Revision(
                        attempt="", spec=fields, model=model, placement=placement, template=template
                    )
                )

    def _placer(self, request: PlacementRequest) -> Placer:
        live = self.children.cached("Deployment")
        return Placer(self.state, self.config, self.key, request, live, self.now)

    @property
    def _served_digest(self) -> object:
        return self._revisions.served.digest if self._revisions.served else None

    @property
    def _was_ready(self) -> bool:
        ready = pods.condition(self.resource, "Ready")
        current = ready.get("observedGeneration") == self._owner["generation"]
        return bool(current and ready.get("status") == "True")

    def _stays_ready(self, placer: Placer) -> bool:
        since = self.now - timedelta(seconds=self.config.startup_seconds)
        return self._was_ready and can_answer(placer.request.spec, placer.servers, since)


def _has_started(workload: Workload) -> bool:
    """Whether a whole replica of the workload's template is serving."""
    digest = pods.digest(workload.template)
    own = (pod for pod in workload.placer.servers if pods.digest(pod) == digest)
    ready = Counter(pods.group_of(pod) for pod in own if pods.is_serving(pod))
    return max(ready.values(), default=0) >= workload.pool.hosts
