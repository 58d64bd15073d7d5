"""A cluster of plain values, on which the operator's own state and placement run."""

import itertools
from datetime import UTC, datetime, timedelta

from arriero_operator import names
from arriero_operator.cluster.state import ClusterState
from arriero_operator.config import Config
from arriero_operator.placement.record import Placement
from arriero_operator.placement.sizing import Demand
from arriero_operator.scheduling import Scheduling
from arriero_operator.spec import parse_spec
from tests.operator.specs import model
from tests.support.llamas import FACTS_8B

CONFIG = Config(runtime_image="runtime:1")
ALL_THREE = [{"kind": "tpu"}, {"kind": "gpu"}, {"kind": "cpu"}]


def demand_of(facts=FACTS_8B, replace="", one_node=False, **spec):
    return Demand(parse_spec(model() | spec), facts, replace, one_node)


class World:
    def __init__(self, *nodes):
        self.state = ClusterState()
        self.now = datetime(2026, 1, 1, tzinfo=UTC)
        self.placements = {}
        self._versions = itertools.count(1)
        for node in nodes:
            self.put(node)

    def put(self, body):
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self.state.put(body["kind"], body)
        return body

    def delete(self, body):
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self.state.drop(body["kind"], body)

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def place(self, name="llm", deployment=None, **demand):
        key = ("team", name)
        scheduling = Scheduling(self.state, CONFIG, key, demand_of(**demand), deployment, self.now)
        decision = scheduling.place(self.placements.get(name))
        # Through JSON, as it is stored.
        self.placements[name] = Placement.model_validate(decision.placement.to_json())
        return decision

    def headroom(self, name="llm", deployment=None, **demand):
        scheduling = Scheduling(
            self.state, CONFIG, ("team", name), demand_of(**demand), deployment, self.now
        )
        return scheduling.headroom(self.placements[name].pool)

    def hardware(self, name="llm", **demand):
        decision = self.place(name, **demand)
        return None if decision.problem else decision.placement.hardware

    def occupy(self, node, **requests):
        """With somebody else's pod, which takes all the devices unless told."""
        devices = {key: n for key, n in node["status"]["allocatable"].items() if "/" in key}
        return self._pod(node, requests or devices, {})

    def start_pod(self, node, name="llm"):
        """One of the service's own. With no node, it is unschedulable from now."""
        placement = self.placements[name]
        marks = {names.OWNER_KEY: name, names.POOL_KEY: placement.pool.id}
        metadata = {"annotations": marks, "labels": names.pod_labels(name)}
        return self._pod(node, placement.requests, metadata)

    def _pod(self, node, requests, metadata):
        spec = {"containers": [{"resources": {"requests": requests}}]}
        stuck = {"reason": "Unschedulable", "lastTransitionTime": self.now.isoformat()}
        status = {"conditions": [{"type": "PodScheduled", **stuck}]}
        if node:
            spec["nodeName"], status = (
                node["metadata"]["name"],
                {"conditions": [{"type": "Ready", "status": "True"}]},
            )
        identity = {"namespace": "team", "name": f"pod-{next(self._versions)}"}
        return self.put(
            {"kind": "Pod", "metadata": identity | metadata, "spec": spec, "status": status}
        )
