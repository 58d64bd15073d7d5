"""Places one spec and brings its objects about: a Deployment or groups, and their companions."""

from collections.abc import Callable
from dataclasses import dataclass

from arriero_operator import handover, names, pods
from arriero_operator.cluster.children import Children
from arriero_operator.cluster.kube import ApiError
from arriero_operator.config import image_variant
from arriero_operator.diagnosis import (
    BlockedError,
    Verdict,
    diagnose,
    is_autoscaled,
    with_hindrance,
)
from arriero_operator.group_workload import converge_groups
from arriero_operator.names import Json
from arriero_operator.placement.record import InspectedModel, Placement, Pool
from arriero_operator.render.children import (
    render_companions,
    render_deployment,
    render_group_companions,
)
from arriero_operator.render.group import render_group
from arriero_operator.render.rollout import (
    SURGE,
    Headroom,
    choose_strategy,
    stops_first,
    strategy_of,
)
from arriero_operator.scheduling import Scheduling

_STUCK_SECONDS = 15  # How often to look at pods that have no node, or are refused.


def live_digests(children: Children) -> set[object]:
    """Of the pod templates that the children have now."""
    bodies = filter(None, [children.known("Deployment"), *children.all("StatefulSet")])
    return {pods.digest(body["spec"]["template"]) for body in bodies}


@dataclass
class Workload:
    children: Children
    owner: Json
    scheduling: Scheduling
    model: InspectedModel
    placement: Placement
    template: Json
    served: object
    """The digest of the last template that served."""
    is_held: bool = False
    """It stands in for the spec that is asked for."""
    recheck_seconds: float | None = None

    @property
    def pool(self) -> Pool:
        assert self.placement.pool
        return self.placement.pool

    @property
    def variant(self) -> str:
        """Of the runtime's image."""
        pool = self.pool
        return image_variant(pool.kind, self.scheduling.demand.backend(pool.kind, pool.hosts))

    @property
    def has_begun(self) -> bool:
        return pods.digest(self.template) in live_digests(self.children)

    def converge(self, may_stop: Callable[[], bool], was_ready: bool) -> Verdict:
        """`may_stop` is asked before a pod that serves is stopped to make room. It may raise."""
        scheduling, pool, children = self.scheduling, self.pool, self.children
        servers = [pod for pod in scheduling.state.pods_of(scheduling.key) if pods.is_server(pod)]
        alike = [pod for pod in servers if bool(pods.group_of(pod)) == (pool.hosts > 1)]
        others = [pod for pod in scheduling.servers if pod not in alike]
        keeps_others = self._keeps(others, alike, may_stop)
        to_groups = (pool.hosts > 1) != keeps_others
        selector = handover.selector(self.owner["name"], to_groups, scheduling.servers)
        companions = render_companions(self.owner, scheduling.demand.spec, selector=selector)
        records = self.model, self.placement
        for_groups = render_group_companions(self.owner, records, scheduling.config)
        has_groups = pool.hosts > 1 or keeps_others
        companions += [(child, has_groups) for child in for_groups]
        wanted = [child for child, exists in companions if exists]
        hindrance = None
        try:
            if live_digests(children) and not self.has_begun:
                self._rehearse(wanted)
            if pool.hosts == 1:
                live = self._deploy(wanted, alike, may_stop)
            else:
                live, hindrance = self._form_groups(wanted, may_stop)
        except (BlockedError, ApiError) as error:
            if isinstance(error, BlockedError) or error.is_refusal:
                scheduling.state.release(scheduling.key)  # Others may have the room meanwhile.
            raise
        if not keeps_others:
            kind = "Deployment" if pool.hosts > 1 else "StatefulSet"
            for other in children.all(kind):
                children.remove(kind, other["metadata"]["name"])
        for child, exists in companions:
            if not exists:
                children.remove(child["kind"], child["metadata"]["name"])
        verdict = diagnose(live, alike, was_ready, pool.hosts, self.variant)
        return with_hindrance(verdict, hindrance)

    def _rehearse(self, companions: list[Json]) -> None:
        """A refusal must come before a group is stopped, or a Service is changed."""
        owner, scheduling, children = self.owner, self.scheduling, self.children
        groups = {each["metadata"]["name"] for each in children.all("StatefulSet")}
        if self.pool.hosts == 1:
            spec, records = scheduling.demand.spec, (self.model, self.placement)
            body = render_deployment(owner, spec, self.template, SURGE, records, scheduling.config)
        else:
            name = next(names.unused_group_names(owner["name"], groups))
            body = render_group(owner, name, self.template, self.pool, [])
        try:
            children.rehearse([*companions, body])
        except ApiError as error:
            # An old group gives its place in the quota to the new one.
            if not (groups and self.pool.hosts > 1 and "count/statefulsets" in str(error)):
                raise

    def _keeps(self, others: list[Json], alike: list[Json], may_stop: Callable[[], bool]) -> bool:
        """Whether the pods of the other kind, single or in groups, serve on for now."""
        spec = self.scheduling.demand.spec
        if handover.is_due(spec, handover.worth_keeping(others, self.served), alike):
            return False
        cramped = handover.needs_room(spec, alike, self._headroom)
        return not (cramped and may_stop())

    def _headroom(self) -> Headroom:
        return self.scheduling.headroom(self.pool, pods.digest(self.template), self.has_begun)

    def _deploy(
        self, companions: list[Json], servers: list[Json], may_stop: Callable[[], bool]
    ) -> Json:
        scheduling, pool, children = self.scheduling, self.pool, self.children
        demand, live, begun = scheduling.demand, scheduling.deployment, self.has_begun
        strategy = choose_strategy(
            demand,
            pool,
            self.template,
            live,
            servers,
            self._headroom,
            self.is_held,
        )
        agreed = live and begun and stops_first(strategy_of(live)) and not self.is_held
        if stops_first(strategy) and not agreed and not may_stop():
            strategy = SURGE
        if stops_first(strategy) and not agreed and (name := self._replica_set_to_shrink()):
            strategy = SURGE
            if begun:
                own = [p for p in servers if pods.replica_set_of(p) == name and pods.is_serving(p)]
                children.shrink_replica_set(name, len(own) - 1)
        records = self.model, self.placement
        deployment = render_deployment(
            self.owner, demand.spec, self.template, strategy, records, scheduling.config
        )
        if demand.spec.autoscaling and live and not is_autoscaled(live):
            children.share_replicas(live)
        *_, applied = children.apply([*companions, deployment])
        refused = pods.condition(applied, "ReplicaFailure").get("status") == "True"
        rolling = not stops_first(strategy) or pods.digest(self.template) != self.served
        if rolling and (refused or any(map(pods.unschedulable_since, servers))):
            self.recheck_seconds = _STUCK_SECONDS
        return applied

    def _replica_set_to_shrink(self) -> str | None:
        """An old one whose pods hold room that the new pods need, if another's do not.

        The Deployment controller would stop the oldest, which may be on other hardware.
        """
        demand = self.scheduling.demand
        if demand.spec.rollout.strategy != "Auto" or demand.one_node:
            return None
        old = self.scheduling.in_the_way(self.pool, pods.digest(self.template))
        return None if all(old.values()) else min(filter(old.get, old), default=None)

    def _form_groups(
        self, companions: list[Json], may_stop: Callable[[], bool]
    ) -> tuple[Json, Verdict | None]:
        outcome = converge_groups(
            self.children,
            self.scheduling,
            self.owner,
            self.pool,
            self.template,
            companions,
            self.served,
            may_stop,
        )
        self.recheck_seconds = outcome.recheck_seconds
        return outcome.deployment, outcome.hindrance
