"""One reconcile of one InferenceService (parse, inspect, place, render, apply, report)."""

import dataclasses
import logging
from datetime import UTC, datetime

from arriero_operator.api.health import BlockedError, Health, Phase
from arriero_operator.api.policy import admit
from arriero_operator.api.records import InspectedModel
from arriero_operator.api.spec import InvalidSpecError, Spec
from arriero_operator.config import Config
from arriero_operator.controller import inspection, stages
from arriero_operator.controller.adapters import AdapterController
from arriero_operator.controller.claims import cache_for_inspection, read_claims
from arriero_operator.controller.group_workload import known_groups
from arriero_operator.controller.namespace import creation_failure, read_limits
from arriero_operator.controller.request import placement_request
from arriero_operator.controller.revision_controller import RevisionController
from arriero_operator.controller.state import ClusterState
from arriero_operator.controller.status import ReconcileResult, build_events, build_status
from arriero_operator.kube.children import Children
from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.objects import names
from arriero_operator.objects import pods as pod_state
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.constraints import Constraints, system_selector
from arriero_operator.placement.platforms import detect
from arriero_operator.render import inspect_job
from arriero_operator.render.job import Site
from arriero_operator.rollout.groups import as_deployment

logger = logging.getLogger(__name__)

_REFUSAL_SECONDS = 5
_PATCH_RETRY_SECONDS = 30


def reconcile(kube: Kube, state: ClusterState, config: Config, key: Key) -> float | None:
    """Returns the seconds after which to requeue, if any. Raises to be retried with backoff."""
    resource = state.cache.get(names.KIND, key)
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        state.forget(key)  # Kubernetes collects the children by their owner references.
        return None
    return _Reconcile(kube, state, config, key, resource).run()


class _Reconcile:
    def __init__(
        self, kube: Kube, state: ClusterState, config: Config, key: Key, resource: Json
    ) -> None:
        self._kube, self._state, self._config = kube, state, config
        self._key, self._resource = key, resource
        self._now = datetime.now(UTC).replace(microsecond=0)
        self._children = Children(kube, state.cache, resource["metadata"])
        # Each stage adds to this, so that a failure reports all that was known before it.
        cached = self._children.cached
        self._annotated_child = cached("Service", names.GROUP_SUFFIX) or cached("Deployment")
        self._result = ReconcileResult(
            placement=inspection.recorded_placement(resource, self._annotated_child)
        )
        self._revision_controller = RevisionController(
            kube, state, config, key, resource, self._children, self._result, self._now
        )
        recheck_in = self._revision_controller.recheck_in
        self._adapters = AdapterController(
            kube, state, config, key, resource, self._children, self._now, recheck_in
        )
        self._spec: Spec | None = None

    def run(self) -> float | None:
        """The children of the last good spec are left serving when a stage fails."""
        try:
            self._report(self._converge())
        except InvalidSpecError as error:
            self._stop_at(Health(Phase.STALLED, "InvalidSpec", str(error)))
        except BlockedError as error:
            self._stop_at(error.health)
            raise
        except ApiError as error:
            if error.is_refusal:  # An outage says nothing about the model, which serves on.
                self._stop_at(Health(Phase.STALLED, "ApplyFailed", str(error)))
            raise
        return self._revision_controller.recheck_seconds

    def _stop_at(self, health: Health) -> None:
        if health.phase is Phase.STALLED:
            self._restore_last_good()
        self._report(health)

    def _restore_last_good(self) -> None:
        """A refusal here is ignored, as the first failure is the one to report."""
        try:
            self._revision_controller.restore_last_good(self._spec)
        except (BlockedError, ApiError) as error:
            if isinstance(error, ApiError) and not error.is_refusal:
                raise

    def _converge(self) -> Health:
        templates = self._revision_controller.running_templates
        try:
            spec = admit(self._resource.get("spec"), self._config)
            spec = spec.as_scaled(self._children.cached("Deployment"), self._resource)
            spec = self._spec = self._adapters.for_pods(spec, self._result.placement, templates)
        finally:  # The pods of the last good spec follow the list, even if this spec is invalid.
            self._adapters.publish(templates)
        model, claims = self._resolve(spec)
        if isinstance(model, Health):
            if model.phase >= Phase.DEGRADED:  # A failing inspection never times out.
                self._restore_last_good()
            return model
        replace_digest = inspection.replace_digest(self._resource)
        request = placement_request(self._config, self._key[0], spec, model, replace_digest, claims)
        self._result.task = request.task
        return self._revision_controller.serve(request, model)

    def _resolve(self, spec: Spec) -> tuple[InspectedModel | Health, dict[str, Json]]:
        """Inspects the model and then its draft, unless on record. Also returns the claims."""
        resource, child, result = self._resource, self._annotated_child, self._result
        own, drafts = spec.for_inspection(), spec.for_inspection(draft=True)
        key, draft_key = (inspection.inspection_key(resource, each) for each in (own, drafts))
        draft = inspection.recorded_draft(resource, child, draft_key) if spec.model.draft else None
        result.awaits_draft = bool(spec.model.draft and not draft)
        model = inspection.recorded_model(resource, child, key)
        result.model = model and model.with_draft(draft)
        claims = read_claims(self._kube, self._key[0], spec)
        if model is None:
            if isinstance(inspected := self._inspect(own, claims, key), Health):
                return inspected, claims
            result.model = inspected.with_draft(draft)
            # The Job is replaced with the draft's only once its result is stored.
            return (inspection.INSPECTING if result.awaits_draft else result.model), claims
        if result.awaits_draft:
            if isinstance(inspected := self._inspect(drafts, claims, draft_key), Health):
                return inspection.about_draft(inspected), claims
            result.awaits_draft, draft = False, inspected
        else:
            self._children.remove("Job", names.child_name(self._key[1] + inspect_job.SUFFIX))
        result.model = model.with_draft(draft)
        return result.model, claims

    def _inspect(self, spec: Spec, claims: dict[str, Json], key: str) -> InspectedModel | Health:
        cache = cache_for_inspection(spec, claims)
        selector = system_selector(self._config.architecture, spec.template_spec)
        selector |= spec.template_spec.get("nodeSelector", {})
        with self._state.capacity.lock:
            nodes = list(self._state.capacity.reservations.nodes.values())
        usable = filter(Constraints(selector, [], []).selects, nodes)
        all_tainted = not any(node.schedulable and not node.taints for node in usable)
        site = Site(detect(nodes, self._config.platform), read_limits(self._kube, self._key[0]))
        # A claim may be attached to an accelerator's node.
        on_accelerators = all_tainted or spec.model.claim_and_path is not None
        owner = self._resource["metadata"]
        job = inspect_job.render_inspect_job(
            owner, spec, self._config, cache, on_accelerators, site
        )
        job["metadata"]["annotations"][names.DIGEST_KEY] += f"-{key}"
        pods = self._state.cache.pods_of(self._key)
        inspected = inspection.inspect(self._children, job, pods, key)
        if inspected is inspection.AWAITING_POD:
            # A refusal changes nothing that is watched.
            self._revision_controller.recheck_in(_REFUSAL_SECONDS)
            live = self._children.cached("Job", inspect_job.SUFFIX)
            return (live and creation_failure(self._kube, live)) or inspected
        if isinstance(inspected, InspectedModel):
            self._revision_controller.recheck_in(0)  # To delete the Job, once this is stored.
        return inspected

    def _report(self, health: Health) -> None:
        state, key = self._state, self._key
        servers = [pod for pod in state.cache.pods_of(key) if pod_state.is_server(pod)]
        result = self._observe(health, servers)
        self._write_status(health, result)
        if not state.disruption.converge(self._kube, key, servers, is_lone=result.wanted == 1):
            self._revision_controller.recheck_in(_PATCH_RETRY_SECONDS)

    def _observe(self, health: Health, servers: list[Json]) -> ReconcileResult:
        """Adds what runs now to the result, however far the stages got."""
        deployment, service = map(self._children.cached, ("Deployment", "Service"))
        serving = sum(pod_state.is_serving(pod) for pod in servers if not pod_state.group_of(pod))
        if groups := known_groups(self._children, self._state, self._key):
            deployment = as_deployment(groups, {"metadata": {}}, len(groups), False)  # For counts.
            serving += sum(group.is_ready for group in groups)
        # An invalid spec scales nothing.
        wanted = (deployment or self._resource).get("spec", {}).get("replicas", 1)
        starting = stages.starting_pods(health, servers)
        targets = [target for pod in starting if (target := stages.target_of(pod))]
        return dataclasses.replace(
            self._result,
            deployment=deployment,
            service=service,
            serving=serving,
            adapters=self._adapters.observe(health, servers, self._result.template_digest),
            wanted=self._spec.replicas if self._spec else wanted,
            stage=stages.slowest_stage(starting, self._state.progress.follow(self._key, targets)),
        )

    def _write_status(self, health: Health, result: ReconcileResult) -> None:
        resource = self._resource
        status = build_status(resource, health, result, self._now)
        ours = {k: v for k, v in resource.get("status", {}).items() if k != names.WANTED_GROUPS}
        if status == ours:
            return
        identity = {key: resource["metadata"][key] for key in ("name", "namespace", "uid")}
        body = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": identity}
        try:
            stored = self._kube.apply(body | {"status": status}, force=True, subresource="status")
        except ApiError as error:
            if error.code == 404:
                return
            raise
        self._state.cache.put(names.KIND, stored)
        # The reply may include a user's edit, whose watch event the cache would then ignore.
        if _desired_state(stored) != _desired_state(resource):
            self._revision_controller.recheck_in(0)
        for event in build_events(resource, health, result, self._now):
            logger.info("%s/%s: %s: %s", *self._key, event["reason"], event["message"])
            try:
                self._kube.create(event)
            except ApiError as error:  # A terminating namespace accepts no events.
                logger.debug("%s/%s: the event was refused: %s", *self._key, error)


def _desired_state(resource: Json) -> object:
    groups = resource.get("status", {}).get(names.WANTED_GROUPS)
    return resource["metadata"]["generation"], inspection.replace_digest(resource), groups
