"""What the operator keeps in memory between reconciles. A restart rebuilds it from lists."""

import threading
from datetime import datetime

from arriero_operator.controller.adapter_poller import AdapterPoller
from arriero_operator.controller.disruption import DisruptionGuard
from arriero_operator.controller.progress import ProgressPoller
from arriero_operator.controller.reservations import Reservations
from arriero_operator.kube.cache import InformerCache
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.capacity import BoundPod
from arriero_operator.placement.nodes import Node
from arriero_operator.rollout.groups import GroupTimers


class CapacityState:
    """Free capacity, and each service's placement timers. A restart resets the timers."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Hold it from reading the free capacity until what was found is reserved."""
        self.reservations = Reservations()
        self.waiting_for_capacity: set[Key] = set()
        """Services that lack capacity, and so are reconciled whenever it changes."""
        self.unscheduled_since: dict[Key, datetime] = {}
        """Since when each service has had no node."""
        self.settled_since: dict[Key, datetime] = {}
        """Since when each service has had no pod that holds capacity without serving."""
        self.group_timers: dict[Key, GroupTimers] = {}
        self._capacity_changed = False

    def ready_nodes(self, of_pods: list[Json]) -> set[str]:
        nodes = (self.reservations.nodes.get(pod["spec"]["nodeName"]) for pod in of_pods)
        return {node.name for node in nodes if node and node.ready}

    def services_to_retry(self) -> set[Key]:
        """The services that wait for capacity, if it has changed since the last call."""
        with self.lock:
            changed, self._capacity_changed = self._capacity_changed, False
            return set(self.waiting_for_capacity) if changed else set()

    def release(self, owner: Key) -> None:
        """Drops the reservation and the timers of a service that will get no new pods for now."""
        with self.lock:
            self._capacity_changed |= self.reservations.reserved(owner) > 0
            self.reservations.release(owner)
            self.waiting_for_capacity.discard(owner)
            self.unscheduled_since.pop(owner, None)
            self.settled_since.pop(owner, None)
            self.group_timers.pop(owner, None)

    def mark_capacity_changed(self) -> None:
        self._capacity_changed = True

    def node_changed(self, old: Node | None, new: Node | None) -> set[Key]:
        self._capacity_changed = True
        # A node that has changed may no longer have what was reserved on it.
        affected = self.reservations.remove_node(old.name) if old else set()
        if new:
            self.reservations.nodes[new.name] = new
        return affected

    def pod_changed(self, old: BoundPod | None, new: BoundPod | None) -> None:
        if old:
            self.reservations.remove(old)
            self._capacity_changed = True
        if new:
            self.reservations.add(new)


class ClusterState:
    """The informer cache, and the scheduler state that it feeds. One lock guards both."""

    def __init__(self) -> None:
        self.capacity = CapacityState()
        self.cache = InformerCache(self.capacity, self.capacity.lock)
        self.progress = ProgressPoller()
        self.adapters = AdapterPoller()
        self.adapters_written: dict[Key, datetime] = {}
        """When each service's list of adapters last changed."""
        self.disruption = DisruptionGuard()

    def forget(self, key: Key) -> None:
        """Drops all that is kept about a service that has been deleted."""
        self.capacity.release(key)
        self.progress.follow(key, ())
        self.adapters.follow(key, (), {})
        self.adapters_written.pop(key, None)
        self.disruption.forget(key)
