"""One reconcile of one InferenceService: inspect, place, render, report. Safe to repeat."""

import dataclasses
import logging
from datetime import UTC, datetime

from arriero_operator import names, resolution
from arriero_operator.claims import cache_for_inspection, is_tied_to_one_node, read_claims
from arriero_operator.cluster.children import Children
from arriero_operator.cluster.kube import ApiError, Kube
from arriero_operator.cluster.state import ClusterState
from arriero_operator.config import Config
from arriero_operator.diagnosis import BlockedError, Phase, Verdict
from arriero_operator.group_workload import known_groups
from arriero_operator.groups import as_deployment
from arriero_operator.names import Json, Key
from arriero_operator.placement.constraints import Constraints
from arriero_operator.placement.record import InspectedModel
from arriero_operator.placement.sizing import Demand
from arriero_operator.render import inspect_job
from arriero_operator.serving import Serving
from arriero_operator.spec import InvalidSpecError, Spec, parse_spec
from arriero_operator.status import Findings, build_events, build_status

logger = logging.getLogger(__name__)


def reconcile(kube: Kube, state: ClusterState, config: Config, key: Key) -> float | None:
    """Returns the seconds after which to look again. Raises if it should be tried again."""
    resource = state.get(names.KIND, key)
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        state.release(key)  # Kubernetes collects the children by their owner references.
        return None
    return _Reconcile(kube, state, config, key, resource).run()


class _Reconcile:
    def __init__(
        self, kube: Kube, state: ClusterState, config: Config, key: Key, resource: Json
    ) -> None:
        self._kube, self._state, self._config = kube, state, config
        self._key, self._resource = key, resource
        self._now = datetime.now(UTC).replace(microsecond=0)
        self._children = Children(kube, state, resource["metadata"])
        # Each stage adds to this, so that a failure reports all that was known before it.
        known = self._children.known
        self._holder = known("Service", names.GROUP_SUFFIX) or known("Deployment")
        self._found = Findings(placement=resolution.recorded_placement(resource, self._holder))
        self._serving = Serving(
            kube, state, config, key, resource, self._children, self._found, self._now
        )
        self._spec: Spec | None = None

    def run(self) -> float | None:
        """The children of the last good spec are left serving when a stage fails."""
        try:
            self._report(self._converge())
        except InvalidSpecError as error:
            self._stop_at(Verdict(Phase.STALLED, "InvalidSpec", str(error)))
        except BlockedError as error:
            self._stop_at(error.verdict)
            raise
        except ApiError as error:
            if error.is_refusal:  # An outage says nothing about the model, which serves on.
                self._stop_at(Verdict(Phase.STALLED, "ApplyFailed", str(error)))
            raise
        return self._serving.recheck_seconds

    def _stop_at(self, verdict: Verdict) -> None:
        if verdict.phase is Phase.STALLED:
            self._rescue()
        self._report(verdict)

    def _rescue(self) -> None:
        """If it is refused too, the first cause is the one to report."""
        try:
            self._serving.rescue(self._spec)
        except (BlockedError, ApiError) as error:
            if isinstance(error, ApiError) and not error.is_refusal:
                raise

    def _converge(self) -> Verdict:
        spec = parse_spec(
            self._resource.get("spec"), allow_custom_pods=self._config.allow_custom_pods
        )
        if spec.autoscaling and not self._config.has_gateway:
            raise InvalidSpecError(
                "spec.autoscaling: remove it, or set the chart's gateway.enabled."
            )
        inspection = resolution.inspection_key(self._resource, spec)
        spec = self._spec = spec.as_scaled(self._children.known("Deployment"), self._resource)
        model = self._found.model = resolution.recorded_model(
            self._resource, self._holder, inspection
        )
        claims = read_claims(self._kube, self._key[0], spec)
        if model is None:
            result = self._inspect(spec, claims, inspection)
            if isinstance(result, Verdict):
                if result.phase >= Phase.TROUBLED:  # No deadline ends an inspection's trouble.
                    self._rescue()
                return result
            model = self._found.model = result
        else:
            self._children.remove("Job", names.child_name(self._key[1] + inspect_job.SUFFIX))
        mark = resolution.replace_mark(self._resource)
        demand = Demand(spec, model.facts, mark, is_tied_to_one_node(claims))
        return self._serving.serve(demand, model)

    def _inspect(self, spec: Spec, claims: dict[str, Json], key: str) -> InspectedModel | Verdict:
        cache = cache_for_inspection(spec, claims)
        anywhere = Constraints(spec.template_spec.get("nodeSelector", {}), [], [])
        with self._state.lock:
            nodes = filter(anywhere.selects, self._state.ledger.nodes.values())
            all_tainted = not any(node.schedulable and not node.taints for node in nodes)
        # A claim may be attached to an accelerator's node.
        on_accelerators = all_tainted or spec.model.claim_and_path is not None
        owner = self._resource["metadata"]
        job = inspect_job.render_inspect_job(owner, spec, self._config, cache, on_accelerators)
        job["metadata"]["annotations"][names.DIGEST_KEY] += f"-{key}"
        result = resolution.inspect(self._children, job, self._state.pods_of(self._key), key)
        if isinstance(result, InspectedModel):
            self._serving.recheck_in(0)  # To delete the Job, once its result is safely stored.
        return result

    def _report(self, verdict: Verdict) -> None:
        resource = self._resource
        deployment, service = map(self._children.known, ("Deployment", "Service"))
        if groups := known_groups(self._children, self._state, self._key):
            deployment = as_deployment(groups, {"metadata": {}}, 0, False)  # For its counts.
        found = dataclasses.replace(self._found, deployment=deployment, service=service)
        status = build_status(resource, verdict, found, self._now)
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
        self._state.put(names.KIND, stored)
        # The reply may bring an edit, which the watch would then not count as news.
        if _asked_for(stored) != _asked_for(resource):
            self._serving.recheck_in(0)
        for event in build_events(resource, verdict, found, self._now):
            logger.info("%s/%s: %s: %s", *self._key, event["reason"], event["message"])
            try:
                self._kube.create(event)
            except ApiError as error:  # A namespace that is being deleted takes none.
                logger.debug("%s/%s: the event was refused: %s", *self._key, error)


def _asked_for(resource: Json) -> object:
    groups = resource.get("status", {}).get(names.WANTED_GROUPS)
    return resource["metadata"]["generation"], resolution.replace_mark(resource), groups
