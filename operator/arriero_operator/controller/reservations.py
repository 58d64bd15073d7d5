"""Each node's free capacity: allocatable, less bound pods, less reservations for new pods.

Without reservations, services that are placed together would all choose the same last device.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from arriero_operator.objects.names import Key
from arriero_operator.objects.quantities import Amounts
from arriero_operator.placement.capacity import BoundPod, NodeCapacity, pods_that_fit
from arriero_operator.placement.constraints import Constraints
from arriero_operator.placement.nodes import Node


@dataclass
class _Reservation:
    constraints: Constraints
    requests: Amounts
    only_nodes: list[str] | None
    nodes: list[str] = field(default_factory=list, compare=False)
    """The node of each reserved pod."""


class Reservations:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._taken: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._bound_pods: defaultdict[Key, list[BoundPod]] = defaultdict(list)
        self._by_owner: dict[Key, _Reservation] = {}

    def remove_node(self, name: str) -> set[Key]:
        """Returns the services that had a pod or a reservation on the node."""
        self.nodes.pop(name, None)
        reserved = {
            owner for owner, reservation in self._by_owner.items() if name in reservation.nodes
        }
        for owner in reserved:
            self.release(owner)
        bound_pods = self._bound_pods.items()
        return reserved | {owner for owner, pods in bound_pods if any(p.node == name for p in pods)}

    def add(self, pod: BoundPod) -> None:
        self._taken[pod.node].update(pod.requests)
        if pod.owner:
            self._bound_pods[pod.owner].append(pod)
            if (reservation := self._by_owner.get(pod.owner)) and reservation.nodes:
                self._unreserve(reservation, pod.node if pod.node in reservation.nodes else None)
        # kube-scheduler knows nothing of reservations, so move any that this pod has displaced.
        if pod.node in self.nodes and min(self._free(pod.node).values(), default=0) < 0:
            for reservation in self._by_owner.values():
                if pod.node in reservation.nodes:
                    pods = len(reservation.nodes)
                    while pod.node in reservation.nodes:
                        self._unreserve(reservation, pod.node)
                    self._fill(reservation, pods)

    def remove(self, pod: BoundPod) -> None:
        self._subtract(pod.node, pod.requests)
        if pod.owner:
            self._bound_pods[pod.owner].remove(pod)
            if not self._bound_pods[pod.owner]:
                del self._bound_pods[pod.owner]

    def node_capacities(
        self, owner: Key, without_its_pods: bool, without: Iterable[BoundPod] = ()
    ) -> list[NodeCapacity]:
        """`owner`'s reservation counts as free, as do all of its pods, or else `without`."""
        own: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for pod in self._bound_pods.get(owner, ()) if without_its_pods else without:
            own[pod.node].update(pod.requests)
        if reservation := self._by_owner.get(owner):
            for name in reservation.nodes:
                own[name].update(reservation.requests)
        node_capacities = []
        for name, node in self.nodes.items():
            free = self._free(name)
            if name in own:
                free = {resource: n + own[name][resource] for resource, n in free.items()}
            node_capacities.append(NodeCapacity(node, free))
        return node_capacities

    def reserve(
        self,
        owner: Key,
        constraints: Constraints,
        requests: Amounts,
        pods: int,
        only_nodes: list[str] | None = None,
    ) -> bool:
        """Reserves capacity for this many more pods. Returns whether they all fit.

        `only_nodes` restricts the nodes to use, in order of preference.
        """
        reservation = self._by_owner.get(owner)
        wanted = _Reservation(constraints, requests, only_nodes)
        if reservation is None or reservation != wanted:
            self.release(owner)
            reservation = self._by_owner[owner] = wanted
        while len(reservation.nodes) > pods:
            self._unreserve(reservation)
        self._fill(reservation, pods)
        if not reservation.nodes:
            del self._by_owner[owner]
        return len(reservation.nodes) == pods

    def reserved(self, owner: Key) -> int:
        return len(self._by_owner[owner].nodes) if owner in self._by_owner else 0

    def release(self, owner: Key) -> None:
        reservation = self._by_owner.pop(owner, None)
        while reservation and reservation.nodes:
            self._unreserve(reservation)

    def _fill(self, reservation: _Reservation, pods: int) -> None:
        for name in self.nodes if reservation.only_nodes is None else reservation.only_nodes:
            if len(reservation.nodes) >= pods:
                return
            node, rules = self.nodes.get(name), reservation.constraints
            if (
                node
                and node.schedulable
                and rules.selects(node)
                and not rules.untolerated_taint(node)
            ):
                fitting = pods_that_fit(reservation.requests, self._free(name))
                for _ in range(min(fitting, pods - len(reservation.nodes))):
                    reservation.nodes.append(name)
                    self._taken[name].update(reservation.requests)

    def _unreserve(self, reservation: _Reservation, node: str | None = None) -> None:
        node = node or reservation.nodes[-1]
        reservation.nodes.remove(node)
        self._subtract(node, reservation.requests)

    def _subtract(self, node: str, requests: Amounts) -> None:
        self._taken[node].subtract(requests)
        if not any(self._taken[node].values()):
            del self._taken[node]

    def _free(self, name: str) -> Amounts:
        taken: Amounts = self._taken.get(name) or {}
        return {r: n - taken.get(r, 0) for r, n in self.nodes[name].allocatable.items()}
