"""Decides which spec the pods run: the one that is asked for, or the last that served.

The last spec that served keeps running while a new one is checked or refused. It is rolled back to
if the new one has stopped its pods and cannot start. The user's spec is never written to.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property, partial

from arriero_operator.api.health import Health, Phase
from arriero_operator.api.records import InspectedModel, Pool
from arriero_operator.api.spec import Spec
from arriero_operator.config import Config
from arriero_operator.controller import checking, inspection, rollback
from arriero_operator.controller.adapter_leftovers import with_leftovers
from arriero_operator.controller.departures import known_departures
from arriero_operator.controller.diagnosis import can_answer
from arriero_operator.controller.group_workload import known_groups
from arriero_operator.controller.namespace import creation_failure, read_limits
from arriero_operator.controller.placer import Placer
from arriero_operator.controller.revisions import (
    Failure,
    Revision,
    Revisions,
    attempt_of,
    without_counts,
)
from arriero_operator.controller.rollback import RollbackTarget
from arriero_operator.controller.state import ClusterState
from arriero_operator.controller.status import ReconcileResult
from arriero_operator.controller.workload import Workload, live_digests, live_templates
from arriero_operator.kube.children import Children
from arriero_operator.kube.client import Kube
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.sizing import PlacementRequest
from arriero_operator.render import check_job
from arriero_operator.render.adapters import claims_of
from arriero_operator.render.job import Site
from arriero_operator.render.limits import NamespaceLimits, added_limits, unlimited_in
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
class RevisionController:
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
        own_pods = self.state.cache.pods_of(self.key)
        placement = self.result.placement
        if placement and self._was_ready:
            placement = placement.model_copy(update={"other_departures": None})
        self._departures = known_departures(placement, own_pods)

    def recheck_in(self, seconds: float | None) -> None:
        waits = (wait for wait in (seconds, self.recheck_seconds) if wait is not None)
        self.recheck_seconds = min(waits, default=None)

    def serve(self, request: PlacementRequest, model: InspectedModel) -> Health:
        request = replace(request, departures=self._departures)
        request = with_leftovers(
            self.kube, self.config, self.key, request, self.result.placement, self.running_templates
        )
        attempt = self._attempt(request.spec)
        self._adopt(request.spec, model)
        failure = self._failure_of(attempt)
        if failure and self._run_last_good(self._rollback_target(request.spec)):
            health = Health(Phase.STALLED, failure.reason, failure.message)
        else:
            health = self._deploy(request, model, attempt)
        if not self._uses_job:
            self.children.remove("Job", names.child_name(self.key[1] + check_job.SUFFIX))
        return health

    def restore_last_good(self, spec: Spec | None) -> None:
        """Runs the last spec that served, for when the current one cannot be deployed.

        The Deployment may hold an intermediate spec that never became ready.
        """
        self._failure_of(self._attempt(spec) if spec else "")
        if not (previous := self._rollback_target(spec)):
            return
        if live_digests(self.children) == {previous.last_good.digest} or previous.can_add_replicas:
            was_waiting, placement = (
                self.key in self.state.capacity.waiting_for_capacity,
                self.result.placement,
            )
            self._run_last_good(previous)
            if was_waiting:  # The new spec still waits for room.
                self.state.capacity.waiting_for_capacity.add(self.key)
            if self.result.unplaced and placement and self.result.placement:
                why = {"passed_over": placement.passed_over}
                self.result.placement = self.result.placement.model_copy(update=why)

    @property
    def running_templates(self) -> list[Json]:
        """The pod templates that are deployed, and the one that a rollback would deploy."""
        last_good = self._revisions.last_good
        return [*live_templates(self.children), *([last_good.template] if last_good else [])]

    def _attempt(self, spec: Spec) -> str:
        """Of model.adapters, only a claim that has not served can be why a spec fails."""
        last_good = self._revisions.last_good
        if spec.lora_ranks and last_good:
            spec = spec.with_adapter_claims(spec.adapter_claims - claims_of(last_good.template))
        return attempt_of(spec, inspection.replace_digest(self.resource), self.config)

    def _deploy(self, request: PlacementRequest, model: InspectedModel, attempt: str) -> Health:
        result, before = self.result, self.result.placement
        placer = self._placer(request)
        decision = placer.place(before)
        placement, pool = decision.placement, decision.placement.pool
        if decision.problem:
            reason = "NoCapacity" if decision.fits else "NothingFits"
            result.unplaced = Health(Phase.STALLED, reason, decision.problem)
        if not decision.deploy or pool is None:
            assert result.unplaced
            result.placement = placement
            self.restore_last_good(request.spec)
            return result.unplaced

        template, last_good = self._template(request, pool), self._last_good_digest
        result.template_digest = pods.digest(template)
        workload = Workload(
            self.children, self._owner, placer, model, placement, template, last_good
        )
        self.recheck_in(decision.recheck_seconds)
        try:
            self._raise_if_refused(workload)
            health = workload.converge(lambda: self._may_stop(workload), self._stays_ready(placer))
        except _CheckNotPassedError as error:
            self._run_last_good(self._rollback_target(request.spec))
            cause = error.health
            if cause.phase is not Phase.STALLED:
                return cause
            return Health(cause.phase, cause.reason, f"{_NO_POD_STOPPED} {cause.message}")
        self.recheck_in(workload.recheck_seconds)
        if health.reason == "PodsRefused" and pool.hosts > 1:
            groups = self.children.all("StatefulSet")
            health = next(filter(None, (creation_failure(self.kube, g) for g in groups)), health)
        result.placement, result.placed = placement, True
        if health.phase is not Phase.STALLED:
            health = result.unplaced or self._checking or health
        if not _has_started(workload):
            return self._roll_back(workload, attempt, health) or health
        last = self._revisions.last_good
        if not last or (last.attempt, last.digest) != (attempt, pods.digest(template)):
            spec = without_counts(request.spec)
            self._revisions.save(
                Revision(
                    attempt=attempt, spec=spec, model=model, placement=placement, template=template
                )
            )
        return health

    def _template(self, request: PlacementRequest, pool: Pool) -> Json:
        """Renders the pod template. One that runs is kept, unless its pods are being refused.

        So neither an upgrade of the operator nor a new quota restarts a healthy service.
        """
        render = partial(render_pod, self.key[1], request, pool, self.config)
        running = self.running_templates
        digests = set(map(pods.digest, running))

        def candidates() -> Iterator[Json]:  # Lazy, as the first one nearly always matches.
            for template in running:
                yield render(added_limits(template))
            if running and not request.departure_on(pool):
                yield render(as_released=True)

        kept = next((each for each in candidates() if pods.digest(each) in digests), None)
        is_refused = self._has_refused_pods
        if kept and not is_refused:
            return kept
        template = kept or render()
        demanded = self._namespace_limits.demanded(request.size(pool).requests, is_refused)
        lacking = {name: demanded[name] for name in demanded.keys() & unlimited_in(template)}
        return render(added_limits(template) | lacking) if lacking else template

    @cached_property
    def _namespace_limits(self) -> NamespaceLimits:
        return read_limits(self.kube, self.key[0])

    @property
    def _has_refused_pods(self) -> bool:
        if live := self.children.cached("Deployment"):
            return bool(pods.condition(live, "ReplicaFailure").get("status") == "True")
        # A StatefulSet has no such condition.
        groups = known_groups(self.children, self.state, self.key)
        return any(len(group.pods) < group.hosts for group in groups)

    def _may_stop(self, workload: Workload) -> bool:
        """Whether a serving pod may be stopped for this spec, which it may once the check passes.

        Returns False while the check runs if a surge has begun, and otherwise raises.
        """
        known = pods.digest(workload.template) == workload.last_good_digest or _has_started(
            workload
        )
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
        """A spec that failed its check stays rejected, or spare capacity would keep retrying it."""
        live = self.children.cached("Job", check_job.SUFFIX)
        if live and (job := self._job_for(workload)) and pods.digest(job) == pods.digest(live):
            health = self._check(workload, job)
            if health and health.phase is Phase.STALLED:
                raise _CheckNotPassedError(health)
            self._uses_job = False

    def _job_for(self, workload: Workload) -> Json | None:
        site = Site(workload.pool.platform, self._namespace_limits)
        return check_job.render_check_job(
            self._owner, workload.template, workload.model, workload.pool, site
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
        last_good = self._revisions.last_good
        if (
            not last_good
            or last_good.attempt == attempt
            or last_good.digest == pods.digest(workload.template)
        ):
            return None
        failed = health.phase is Phase.STALLED
        if health.reason in _CAPACITY_REASONS:
            past_deadline = failed and health.reason == "Unschedulable"
            failed = past_deadline or workload.placer.is_overdue(workload.pool)
        if not failed:
            return None
        previous = self._rollback_target(workload.placer.request.spec)
        if not (previous and previous.can_add_replicas):
            return None  # No replica was lost, so the new spec stays, and starts once it is able.
        message = f"{_ROLLED_BACK} {health.message}"
        failure = Failure(attempt=attempt, reason=health.reason, message=message)
        # Stored first, so that a restart in between does not try the spec again.
        if not self._revisions.save(last_good.model_copy(update={"failure": failure})):
            return None
        self.result.placement, self.result.placed, self.result.unplaced = (
            last_good.placement,
            False,
            None,
        )
        self._run_last_good(previous)
        self.result.rolled_back = Health(Phase.STALLED, health.reason, message)
        return self.result.rolled_back

    def _failure_of(self, attempt: str) -> Failure | None:
        """This attempt's recorded failure. Any other is cleared, so that spec can be retried."""
        last_good = self._revisions.last_good
        if last_good and last_good.failure and last_good.failure.attempt != attempt:
            self._revisions.save(last_good.model_copy(update={"failure": None}))
            return None
        return last_good.failure if last_good else None

    def _rollback_target(self, spec: Spec | None) -> RollbackTarget | None:
        if not (last_good := self._revisions.last_good):
            return None
        counts = rollback.counts_of(spec, self.children.cached("Deployment"), self.resource)
        request = rollback.request_of(
            self.kube, self.config, self.key[0], last_good, counts, self._departures
        )
        return RollbackTarget(last_good, self._placer(request)) if request else None

    def _run_last_good(self, previous: RollbackTarget | None) -> bool:
        """Converges on the last spec that served. Returns False if that cannot be placed."""
        if not (previous and (placed := previous.place(self.result.placement))):
            return False
        last_good = previous.last_good
        workload = Workload(
            self.children,
            self._owner,
            previous.placer,
            last_good.model,
            *placed,
            last_good.digest,
            True,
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
        if self._revisions.last_good or not (placement and self._was_ready):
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
    def _last_good_digest(self) -> object:
        return self._revisions.last_good.digest if self._revisions.last_good else None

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
