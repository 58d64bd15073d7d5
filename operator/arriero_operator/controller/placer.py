"""Runs the pure placement on the cluster's current state, and updates the reservations."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from arriero_operator.api.accelerators import GKE_SLICE
from arriero_operator.api.records import Placement, Pool
from arriero_operator.config import Config
from arriero_operator.controller.state import CapacityState, ClusterState
from arriero_operator.objects import pods as pod_state
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.capacity import PoolCapacity, pool_capacity
from arriero_operator.placement.search import is_provisionable
from arriero_operator.placement.sizing import PlacementRequest
from arriero_operator.placement.stickiness import Decision, PlacementState, decide
from arriero_operator.rollout.strategy import Headroom


@dataclass(frozen=True)
class Placer:
    """Places one InferenceService and answers questions on its capacity, for one reconcile."""

    state: ClusterState
    config: Config
    key: Key
    request: PlacementRequest
    deployment: Json | None
    now: datetime

    def place(self, current: Placement | None) -> Decision:
        capacity_state, reservations = self._capacity_state, self._capacity_state.reservations
        with capacity_state.lock:
            pool = current.pool if current else None
            # The scheduling timeout starts only once it is scaled up.
            scaled_to_zero = not self.request.spec.replicas
            if scaled_to_zero or (pool and self._has_node_in(pool)):
                capacity_state.unscheduled_since.pop(self.key, None)
            else:
                capacity_state.unscheduled_since.setdefault(self.key, self.now)
            if capacity_state.ready_nodes(self._not_serving):
                capacity_state.settled_since.pop(self.key, None)
            else:
                capacity_state.settled_since.setdefault(self.key, self.now)
            is_plannable = pool and not self.request.plan_error(pool)
            observed = PlacementState(
                reservations.nodes.values(),
                lambda: reservations.node_capacities(self.key, without_its_pods=True),
                self.now,
                serving=any(map(pod_state.is_ready, self.servers)),
                unscheduled_since=capacity_state.unscheduled_since.get(self.key),
                stuck_since=self._stuck_since(pool) if pool and is_plannable else None,
            )
            decision = decide(self.request, current, observed, self.config)
            if decision.is_new and not scaled_to_zero:
                capacity_state.unscheduled_since[self.key] = self.now
            reserved, pool = reservations.reserved(self.key), decision.placement.pool
            has_room = decision.deploy and pool is not None and self._reserve(pool)
            if not decision.deploy:
                reservations.release(self.key)
            if reservations.reserved(self.key) < reserved:
                capacity_state.mark_capacity_changed()
            if has_room and not decision.problem:
                capacity_state.waiting_for_capacity.discard(self.key)
            else:
                capacity_state.waiting_for_capacity.add(self.key)
            return decision

    def capacities(self, pool: Pool) -> tuple[PoolCapacity, PoolCapacity]:
        """The pool's capacity with the service's own pods there, and with them gone."""
        with self._capacity_state.lock:
            free, if_replaced = (
                pool_capacity(
                    self.request,
                    pool,
                    self._capacity_state.reservations.node_capacities(self.key, freed),
                )
                for freed in (False, True)
            )
        return free, if_replaced

    def headroom(self, pool: Pool, digest: object = None, under_way: bool = True) -> Headroom:
        """The room for a rollout to `digest`. Pods that do not serve count as gone."""
        serving = list(filter(pod_state.is_serving, self.servers))
        # After `kubectl rollout restart`, the old pods have the same digest.
        old = [pod for pod in serving if pod_state.digest(pod) != digest] or serving
        with self._capacity_state.lock:
            free = self.replicas_that_fit(pool, self._not_serving)
            freed = self.replicas_that_fit(pool, [*self._not_serving, *old])
            if_replaced = self.replicas_that_fit(pool, self.servers)
        # An autoscaler may add a node. An earlier spec's pending pods do not count as overdue.
        may_surge = free > 0 or is_provisionable(self.request, pool)
        may_surge = may_surge and not (under_way and self.is_overdue(pool))
        settled, stuck = self._capacity_state.settled_since.get(self.key), self._stuck_since(pool)
        settling = settled is None or (
            stuck is not None and stuck <= settled and not self.is_overdue(pool)
        )
        return Headroom(may_surge, freed > free, if_replaced, settling)

    def blocking_replica_sets(self, pool: Pool, digest: object) -> dict[str, bool]:
        """For each ReplicaSet with old pods that serve: whether they hold room in the pool."""
        old = defaultdict(list)
        for pod in filter(pod_state.is_serving, self.servers):
            if pod_state.digest(pod) != digest and (name := pod_state.replica_set_of(pod)):
                old[name].append(pod)
        with self._capacity_state.lock:
            free = self.replicas_that_fit(pool, self._not_serving)
            return {
                name: self.replicas_that_fit(pool, self._not_serving + own) > free
                for name, own in old.items()
            }

    def replicas_that_fit(self, pool: Pool, without: list[Json]) -> int:
        """How many more replicas the pool could hold once the pods in `without` have gone."""
        with self._capacity_state.lock:
            node_capacities = self._capacity_state.reservations.node_capacities(
                self.key, False, self.state.cache.bound_pods(without)
            )
            return pool_capacity(self.request, pool, node_capacities).replicas

    def is_overdue(self, pool: Pool) -> bool:
        """Whether new pods are past the scheduling timeout, counted from when old ones left."""
        stuck, settled = self._stuck_since(pool), self._capacity_state.settled_since.get(self.key)
        if stuck is None or settled is None:
            return False
        config, provisionable = self.config, is_provisionable(self.request, pool)
        limit = config.provision_seconds if provisionable else config.unschedulable_seconds
        return (self.now - max(stuck, settled)).total_seconds() >= limit

    @property
    def _capacity_state(self) -> CapacityState:
        return self.state.capacity

    @cached_property
    def servers(self) -> list[Json]:
        own = filter(pod_state.is_server, self.state.cache.pods_of(self.key))
        return [pod for pod in own if not pod_state.has_ended(pod)]

    @cached_property
    def _not_serving(self) -> list[Json]:
        return [pod for pod in self.servers if not pod_state.is_serving(pod)]

    def _pods_of(self, pool: Pool) -> list[Json]:
        pool_id = pool.id
        return [pod for pod in self.servers if pod_state.pool_id(pod) == pool_id]

    def _reserve(self, pool: Pool) -> bool:
        request, reservations = self.request, self._capacity_state.reservations
        bound = sum(pod["spec"]["nodeName"] in reservations.nodes for pod in self._pods_of(pool))
        requests = request.pod_requests(request.size(pool))
        wanted, constraints = request.spec.replicas, request.constraints(pool)
        templates = (
            each["spec"]["template"] for each in self.state.cache.owned("StatefulSet", self.key)
        )
        # During a surge there are more groups than replicas.
        wanted = max(wanted, sum(pod_state.pool_id(each) == pool.id for each in templates))
        if pool.hosts == 1 or bound >= wanted * pool.hosts:
            missing = max(0, wanted * pool.hosts - bound)
            return reservations.reserve(self.key, constraints, requests, missing)
        # Reserve only whole groups, starting with any TPU slice that is partly filled.
        capacity, timers = self.capacities(pool)[1], self._capacity_state.group_timers.get(self.key)
        groups = 0 if timers and timers.is_paused(self.now) else min(wanted, capacity.replicas)
        begun = {
            reservations.nodes[name].labels.get(GKE_SLICE)
            for name in self._capacity_state.ready_nodes(self.servers)
        }
        only_nodes = sorted(
            capacity.pods_per_node,
            key=lambda n: reservations.nodes[n].labels.get(GKE_SLICE) not in begun,
        )
        missing = max(0, groups * pool.hosts - bound)
        return (
            reservations.reserve(self.key, constraints, requests, missing, only_nodes)
            and groups == wanted
        )

    def _has_node_in(self, pool: Pool) -> bool:
        """Whether a replica is bound in the pool, or an old pod whose devices it will get."""
        selects, pool_id = self.request.constraints(pool).selects, pool.id
        bound: Counter[str | None] = Counter()
        for pod in self.servers:
            node = self._capacity_state.reservations.nodes.get(pod["spec"]["nodeName"])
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
        """Since when a group has lacked pods: it had no room, or they are silently refused."""
        if (
            self.key not in self._capacity_state.unscheduled_since
            or not self.capacities(pool)[1].replicas
        ):
            return self._capacity_state.unscheduled_since.get(self.key)
        made = Counter(map(pod_state.group_of, self.servers))
        groups = (each["metadata"] for each in self.state.cache.owned("StatefulSet", self.key))
        short = [each["creationTimestamp"] for each in groups if made[each["name"]] < pool.hosts]
        return datetime.fromisoformat(max(short)) if short else None
