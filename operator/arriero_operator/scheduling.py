"""Runs the pure placement against the cluster as it is, and keeps the ledger's promises true."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from arriero_operator import pods as pod_state
from arriero_operator.cluster.state import ClusterState
from arriero_operator.config import Config
from arriero_operator.names import Json, Key
from arriero_operator.placement.record import Placement, Pool
from arriero_operator.placement.search import is_declared
from arriero_operator.placement.sizing import Demand
from arriero_operator.placement.survey import survey
from arriero_operator.placement.tenure import Decision, Situation, decide
from arriero_operator.render.rollout import Headroom


@dataclass(frozen=True)
class Scheduling:
    """For one InferenceService, at one moment."""

    state: ClusterState
    config: Config
    key: Key
    demand: Demand
    deployment: Json | None
    now: datetime

    def place(self, current: Placement | None) -> Decision:
        state, ledger = self.state, self.state.ledger
        with state.lock:
            pool = current.pool if current else None
            if pool and self._has_node_in(pool):
                state.homeless.pop(self.key, None)
            else:
                state.homeless.setdefault(self.key, self.now)
            situation = Situation(
                ledger.nodes.values(),
                lambda: ledger.rooms(self.key, without_its_pods=True),
                self.now,
                serving=any(map(pod_state.is_ready, self._servers)),
                homeless_since=state.homeless.get(self.key),
                stuck_since=self._stuck_since(pool) if pool else None,
            )
            decision = decide(self.demand, current, situation, self.config)
            if decision.is_new:
                state.homeless[self.key] = self.now
            promised, pool = ledger.promised(self.key), decision.placement.pool
            has_room = decision.deploy and pool is not None and self._promise(pool)
            if not decision.deploy:
                ledger.release(self.key)
            if ledger.promised(self.key) < promised:
                state.note_freed()
            if has_room and not decision.problem:
                state.hungry.discard(self.key)
            else:
                state.hungry.add(self.key)
            return decision

    def headroom(self, pool: Pool) -> Headroom:
        with self.state.lock:
            beside, instead = (
                survey(self.demand, pool, self.state.ledger.rooms(self.key, freed)).replicas
                for freed in (False, True)
            )
        waited = (self.now - (self._stuck_since(pool) or self.now)).total_seconds()
        if is_declared(self.demand, pool):  # An autoscaler may make a node.
            may_surge = waited < self.config.provision_seconds
        else:
            may_surge = beside > 0 and waited < self.config.unschedulable_seconds
        return Headroom(may_surge, freeing_helps=instead > beside, replicas=instead)

    @cached_property
    def _servers(self) -> list[Json]:
        own = filter(pod_state.is_server, self.state.pods_of(self.key))
        return [pod for pod in own if not pod_state.has_ended(pod)]

    def _pods_of(self, pool: Pool) -> list[Json]:
        pool_id = pool.id
        return [pod for pod in self._servers if pod_state.pool_id(pod) == pool_id]

    def _promise(self, pool: Pool) -> bool:
        demand, ledger = self.demand, self.state.ledger
        bound = sum(pod["spec"]["nodeName"] in ledger.nodes for pod in self._pods_of(pool))
        requests = demand.pod_requests(demand.size(pool))
        missing = max(0, demand.spec.replicas - bound)
        return ledger.promise(self.key, demand.constraints(pool), requests, missing)

    def _has_node_in(self, pool: Pool) -> bool:
        """An older pod on the pool's devices counts too: the rollout will free them."""
        selects, pool_id = self.demand.constraints(pool).selects, pool.id
        for pod in self._servers:
            node = self.state.ledger.nodes.get(pod["spec"]["nodeName"])
            if node and node.ready:
                in_the_way = pool.resource in node.allocatable and selects(node)
                if in_the_way or pod_state.pool_id(pod) == pool_id:
                    return True
        return False

    def _stuck_since(self, pool: Pool) -> datetime | None:
        unbound = (pod for pod in self._pods_of(pool) if not pod["spec"]["nodeName"])
        times = list(map(pod_state.unschedulable_since, unbound))
        refused = pod_state.condition(self.deployment or {}, "ReplicaFailure")
        if not times and refused.get("status") == "True":  # A quota on the devices, perhaps.
            return datetime.fromisoformat(refused["lastTransitionTime"])
        return max(filter(None, times)) if times and all(times) else None
