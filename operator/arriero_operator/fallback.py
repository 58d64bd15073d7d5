"""The last spec that served, as it would run now."""

import contextlib
from dataclasses import dataclass

import pydantic

from arriero_operator import names, pods
from arriero_operator.claims import is_tied_to_one_node, read_claims
from arriero_operator.cluster.kube import Kube
from arriero_operator.config import Config
from arriero_operator.diagnosis import BlockedError
from arriero_operator.names import Json
from arriero_operator.placement.record import Placement
from arriero_operator.placement.sizing import Demand
from arriero_operator.render.pod import render_pod
from arriero_operator.revisions import Revision
from arriero_operator.scheduling import Scheduling
from arriero_operator.spec import Autoscaling, InvalidSpecError, Spec, parse_spec


def counts_of(spec: Spec | None, deployment: Json | None, resource: Json) -> Json:
    """Scaling goes on, whichever spec runs. Without a valid one, the counts stay as they are."""
    if spec:
        return {"replicas": spec.replicas, "autoscaling": spec.autoscaling}
    if deployment is None:
        return {"replicas": resource.get("status", {}).get("replicas", 0)}
    counts = {"replicas": deployment["spec"]["replicas"]}
    with contextlib.suppress(KeyError, pydantic.ValidationError):
        text = deployment["metadata"]["annotations"][names.AUTOSCALING_KEY]
        counts["autoscaling"] = Autoscaling.model_validate_json(text)
    return counts


def demand_of(
    kube: Kube, config: Config, namespace: str, served: Revision, counts: Json
) -> Demand | None:
    """None if it is no longer allowed, or its claims are gone."""
    try:
        spec = parse_spec(served.spec, allow_custom_pods=config.allow_custom_pods)
        spec = spec.model_copy(update=counts)
        one_node = is_tied_to_one_node(read_claims(kube, namespace, spec))
        return Demand(spec, served.model.facts, served.placement.replace, one_node)
    except (InvalidSpecError, BlockedError):
        return None


def _replica_of(pod: Json) -> str:
    return pods.group_of(pod) or str(pod["metadata"]["name"])


@dataclass(frozen=True)
class Fallback:
    served: Revision
    scheduling: Scheduling

    @property
    def would_gain(self) -> bool:
        """Whether it has room for more replicas than it has. One that restarts still counts."""
        scheduling, pool = self.scheduling, self.served.placement.pool
        has = {
            _replica_of(pod)
            for pod in scheduling.servers
            if not pods.is_leaving(pod) and pod["spec"]["nodeName"]
            if pods.digest(pod) == self.served.digest or pods.is_ready(pod)
        }
        wanted = scheduling.demand.spec.replicas
        if pool is None or len(has) >= wanted:
            return False
        others = [pod for pod in scheduling.servers if _replica_of(pod) not in has]
        return scheduling.room_in(pool, others) > 0

    def place(self, current: Placement | None) -> tuple[Placement, Json] | None:
        """With its pod template. It goes where it served, unless it has had to move since."""
        scheduling, served = self.scheduling, self.served
        before = served.placement
        if current and (current.basis, current.replace) == (before.basis, before.replace):
            before = current
        decision = scheduling.place(before)
        pool = decision.placement.pool
        if not decision.deploy or pool is None:
            return None
        if pool == served.placement.pool:
            return decision.placement, served.template
        name = scheduling.key[1]
        return decision.placement, render_pod(name, scheduling.demand, pool, scheduling.config)
