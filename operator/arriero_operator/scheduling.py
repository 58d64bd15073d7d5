"""Runs the pure placement against the cluster as it is, and keeps the ledger's promises true."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from arriero_operator import pods as pod_state
from arriero_operator.cluster.state import ClusterState
from arriero_operator.config import Config
from arriero_operator.names import Json, Key
from arriero_operator.placement.accelerators import GKE_SLICE
from arriero_operator.placement.record import Placement, Pool
from arriero_operator.placement.search import is_declared
from arriero_operator.placement.sizing import Demand
from arriero_operator.placement.survey import Survey, survey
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
            asleep = not self.demand.spec.replicas  # Its time for a node starts when it wakes.
            if asleep or (pool and self._has_node_in(pool)):
                state.homeless.pop(self.key, None)
            else:
                state.homeless.setdefault(self.key, self.now)
            if state.ready_nodes(self._idle):
                state.settled.pop(self.key, None)
            else:
                state.settled.setdefault(self.key, self.now)
            situation = Situation(
                ledger.nodes.values(),
                lambda: ledger.rooms(self.key, without_its_pods=True),
                self.now,
                serving=any(map(pod_state.is_ready, self.servers)),
                homeless_since=state.homeless.get(self.key),
                stuck_since=self._stuck_since(pool) if pool else None,
            )
            decision = decide(self.demand, current, situation, self.config)
            if decision.is_new and not asleep:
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

    def surveys(self, pool: Pool) -> tuple[Survey, Survey]:
        """Beside the service's own pods, and in their place."""
        with self.state.lock:
            beside, instead = (
                survey(self.demand, pool, self.state.ledger.rooms(self.key, freed))
                for freed in (False, True)
            )
        return beside, instead

    def headroom(self, pool: Pool, digest: object = None, under_way: bool = True) -> Headroom:
        """For the pods of `digest`. Those that serve nothing make way, so their room is free."""
        serving = list(filter(pod_state.is_serving, self.servers))
        # After `kubectl rollout restart`, the old pods have the same digest.
        old = [pod for pod in serving if pod_state.digest(pod) != digest] or serving
        with self.state.lock:
            beside = self.room_in(pool, self._idle)
            freed = self.room_in(pool, [*self._idle, *old])
            instead = self.room_in(pool, self.servers)
        # An autoscaler may make a node. How long an earlier spec's pods have waited says nothing.
        may_surge = beside > 0 or is_declared(self.demand, pool)
        may_surge = may_surge and not (under_way and self.is_overdue(pool))
        settled, stuck = self.state.settled.get(self.key), self._stuck_since(pool)
        settling = settled is None or (
            stuck is not None and stuck <= settled and not self.is_overdue(pool)
        )
        return Headroom(may_surge, freed > beside, instead, settling)

    def in_the_way(self, pool: Pool, digest: object) -> dict[str, bool]:
        """For each ReplicaSet with old pods that serve: whether they hold room in the pool."""
        old = defaultdict(list)
        for pod in filter(pod_state.is_serving, self.servers):
            if pod_state.digest(pod) != digest and (name := pod_state.replica_set_of(pod)):
                old[name].append(pod)
        with self.state.lock:
            beside = self.room_in(pool, self._idle)
            return {
                name: self.room_in(pool, self._idle + own) > beside for name, own in old.items()
            }

    def room_in(self, pool: Pool, without: list[Json]) -> int:
        """Replicas, once these pods have gone."""
        with self.state.lock:
            rooms = self.state.ledger.rooms(self.key, False, self.state.tenants(without))
            return survey(self.demand, pool, rooms).replicas

    def is_overdue(self, pool: Pool) -> bool:
        """Whether new pods have had their time to get a node, since our own left them room."""
        stuck, settled = self._stuck_since(pool), self.state.settled.get(self.key)
        if stuck is None or settled is None:
            return False
        config, declared = self.config, is_declared(self.demand, pool)
        limit = config.provision_seconds if declared else config.unschedulable_seconds
        return (self.now - max(stuck, settled)).total_seconds() >= limit

    @cached_property
    def servers(self) -> list[Json]:
        own = filter(pod_state.is_server, self.state.pods_of(self.key))
        return [pod for pod in own if not pod_state.has_ended(pod)]

    @cached_property
    def _idle(self) -> list[Json]:
        return [pod for pod in self.servers if not pod_state.is_serving(pod)]

    def _pods_of(self, pool: Pool) -> list[Json]:
        pool_id = pool.id
        return [pod for pod in self.servers if pod_state.pool_id(pod) == pool_id]

    def _promise(self, pool: Pool) -> bool:
        demand, ledger = self.demand, self.state.ledger
        bound = sum(pod["spec"]["nodeName"] in ledger.nodes for pod in self._pods_of(pool))
        requests = demand.pod_requests(demand.size(pool))
        wanted, constraints = demand.spec.replicas, demand.constraints(pool)
        templates = (each["spec"]["template"] for each in self.state.owned("StatefulSet", self.key))
        wanted = max(
            wanted, sum(pod_state.pool_id(each) == pool.id for each in templates)
        )  # A surge.
        if pool.hosts == 1 or bound >= wanted * pool.hosts:
            missing = max(0, wanted * pool.hosts - bound)
            return ledger.promise(self.key, constraints, requests, missing)
        # Only whole groups, and first the rest of any slice that one has begun to fill.
        seen, clocks = self.surveys(pool)[1], self.state.group_clocks.get(self.key)
        groups = 0 if clocks and clocks.is_paused(self.now) else min(wanted, seen.replicas)
        begun = {
            ledger.nodes[name].labels.get(GKE_SLICE)
            for name in self.state.ready_nodes(self.servers)
        }
        among = sorted(
            seen.places, key=lambda n: ledger.nodes[n].labels.get(GKE_SLICE) not in begun
        )
        missing = max(0, groups * pool.hosts - bound)
        return ledger.promise(self.key, constraints, requests, missing, among) and groups == wanted

    def _has_node_in(self, pool: Pool) -> bool:
        """An older pod on the pool's devices counts too: the rollout will free them."""
        selects, pool_id = self.demand.constraints(pool).selects, pool.id
        bound: Counter[str | None] = Counter()
        for pod in self.servers:
            node = self.state.ledger.nodes.get(pod["spec"]["nodeName"])
            if node and node.ready and pod_state.pool_id(pod) == pool_id:
                bound[pod_state.group_of(pod)] += 1
            elif node and node.ready and pool.resource in node.allocatable and selects(node):
                return True
        return max(bound.values(), default=0) >= pool.hosts

    def _stuck_since(self, pool: Pool) -> datetime | None:
        unbound = (pod for pod in self._pods_of(pool) if not pod["spec"]["nodeName"])
        times = list(map(pod_state.unschedulable_since, unbound))
        if not times and pool.hosts > 1:
            return self._podless_since(pool)
        refused = pod_state.condition(self.deployment or {}, "ReplicaFailure")
        if not times and refused.get("status") == "True":  # A quota on the devices, perhaps.
            return datetime.fromisoformat(refused["lastTransitionTime"])
        return max(filter(None, times)) if times and all(times) else None

    def _podless_since(self, pool: Pool) -> datetime | None:
        """A group that has no room is not made, and a StatefulSet does not say it is refused."""
        if self.key not in self.state.homeless or not self.surveys(pool)[1].replicas:
            return self.state.homeless.get(self.key)
        made = Counter(map(pod_state.group_of, self.servers))
        groups = (each["metadata"] for each in self.state.owned("StatefulSet", self.key))
        short = [each["creationTimestamp"] for each in groups if made[each["name"]] < pool.hosts]
        return datetime.fromisoformat(max(short)) if short else None
