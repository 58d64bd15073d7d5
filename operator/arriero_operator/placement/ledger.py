"""What each node has free: less what pods take, and less what we have promised to pods to come.

Without the promises, services that are placed together would all choose the same last device.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from arriero_operator.names import Key
from arriero_operator.placement.constraints import Constraints
from arriero_operator.placement.nodes import Node
from arriero_operator.placement.survey import Room, how_many
from arriero_operator.quantities import Amounts


@dataclass(frozen=True)
class Tenant:
    """A pod that has a node and has not ended."""

    node: str
    requests: Amounts
    owner: Key | None
    """The InferenceService that it serves, if any."""


@dataclass
class _Promise:
    constraints: Constraints
    requests: Amounts
    among: list[str] | None
    nodes: list[str] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._taken: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._tenants: defaultdict[Key, list[Tenant]] = defaultdict(list)
        self._promises: dict[Key, _Promise] = {}

    def remove_node(self, name: str) -> set[Key]:
        """Returns the services that had, or were promised, a place on it."""
        self.nodes.pop(name, None)
        promised = {owner for owner, promise in self._promises.items() if name in promise.nodes}
        for owner in promised:
            self.release(owner)
        tenants = self._tenants.items()
        return promised | {owner for owner, pods in tenants if any(t.node == name for t in pods)}

    def add(self, tenant: Tenant) -> None:
        self._taken[tenant.node].update(tenant.requests)
        if tenant.owner:
            self._tenants[tenant.owner].append(tenant)
            if (promise := self._promises.get(tenant.owner)) and promise.nodes:
                self._unpromise(promise, tenant.node if tenant.node in promise.nodes else None)
        # The scheduler knows nothing of our promises, and may have taken another's place.
        if tenant.node in self.nodes and min(self._free(tenant.node).values(), default=0) < 0:
            for promise in self._promises.values():
                if tenant.node in promise.nodes:
                    pods = len(promise.nodes)
                    while tenant.node in promise.nodes:
                        self._unpromise(promise, tenant.node)
                    self._fill(promise, pods)

    def remove(self, tenant: Tenant) -> None:
        self._give_back(tenant.node, tenant.requests)
        if tenant.owner:
            self._tenants[tenant.owner].remove(tenant)
            if not self._tenants[tenant.owner]:
                del self._tenants[tenant.owner]

    def rooms(
        self, owner: Key, without_its_pods: bool, leaving: Iterable[Tenant] = ()
    ) -> list[Room]:
        """What is promised to `owner` counts as free, as do all its pods or else the `leaving`."""
        own: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for tenant in self._tenants.get(owner, ()) if without_its_pods else leaving:
            own[tenant.node].update(tenant.requests)
        if promise := self._promises.get(owner):
            for name in promise.nodes:
                own[name].update(promise.requests)
        rooms = []
        for name, node in self.nodes.items():
            free = self._free(name)
            if name in own:
                free = {resource: n + own[name][resource] for resource, n in free.items()}
            rooms.append(Room(node, free))
        return rooms

    def promise(
        self,
        owner: Key,
        constraints: Constraints,
        requests: Amounts,
        pods: int,
        among: list[str] | None = None,
    ) -> bool:
        """Holds room for this many more pods. Returns whether there is room for them all.

        `among` has the only nodes to take, in order.
        """
        promise = self._promises.get(owner)
        if promise is None or (promise.constraints, promise.requests, promise.among) != (
            constraints,
            requests,
            among,
        ):
            self.release(owner)
            promise = self._promises[owner] = _Promise(constraints, requests, among)
        while len(promise.nodes) > pods:
            self._unpromise(promise)
        self._fill(promise, pods)
        if not promise.nodes:
            del self._promises[owner]
        return len(promise.nodes) == pods

    def promised(self, owner: Key) -> int:
        return len(self._promises[owner].nodes) if owner in self._promises else 0

    def release(self, owner: Key) -> None:
        promise = self._promises.pop(owner, None)
        while promise and promise.nodes:
            self._unpromise(promise)

    def _fill(self, promise: _Promise, pods: int) -> None:
        for name in self.nodes if promise.among is None else promise.among:
            if len(promise.nodes) >= pods:
                return
            node, rules = self.nodes.get(name), promise.constraints
            if node and node.schedulable and rules.selects(node) and not rules.foreign_taint(node):
                room = how_many(promise.requests, self._free(name))
                for _ in range(min(room, pods - len(promise.nodes))):
                    promise.nodes.append(name)
                    self._taken[name].update(promise.requests)

    def _unpromise(self, promise: _Promise, node: str | None = None) -> None:
        node = node or promise.nodes[-1]
        promise.nodes.remove(node)
        self._give_back(node, promise.requests)

    def _give_back(self, node: str, requests: Amounts) -> None:
        self._taken[node].subtract(requests)
        if not any(self._taken[node].values()):
            del self._taken[node]

    def _free(self, name: str) -> Amounts:
        taken: Amounts = self._taken.get(name) or {}
        return {r: n - taken.get(r, 0) for r, n in self.nodes[name].allocatable.items()}
