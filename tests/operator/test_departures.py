"""A pod that cannot follow its plan. The simulated kubelet runs the runtime's real planning."""

from unittest import mock

import pytest

from arriero.backends.hardware import Accelerator
from arriero.cli.planning import choose_plan
from arriero.planning.reports import PLAN_VARIABLE, DepartureError, encode_error
from arriero.units import GIB
from arriero_operator.controller import serving
from arriero_operator.objects import names, pods
from arriero_operator.objects.quantities import amounts
from arriero_operator.render.pod import render_pod
from tests.operator.simulation import Simulation
from tests.operator.world import ALL_THREE
from tests.support.llamas import FACTS_8B
from tests.support.nodes import cpu, discovered, gpu, l4
from tests.support.plans import installed, serve_options_of


class Cluster(Simulation):
    """`unusable` are the backends that cannot use the GPUs of `nodes`."""

    def __init__(self, nodes, spec, unusable=(), bfloat16=True):
        super().__init__(nodes, spec)
        self.unusable, self._bfloat16, self._outcomes = unusable, bfloat16, {}

    def outcome_of(self, pod):
        """The plan that the pod serves, or its error."""
        if (uid := pod["metadata"]["uid"]) not in self._outcomes:
            options = serve_options_of(pod["spec"])
            found = Accelerator("gpu", "GPU", 1, self._bfloat16)
            try:
                outcome = choose_plan(FACTS_8B, options, found, installed(*self.unusable))
            except DepartureError as error:
                outcome = error
            self._outcomes[uid] = outcome
        return self._outcomes[uid]

    def _status_of(self, pod, age):
        if not (pods.is_server(pod) and isinstance(self.outcome_of(pod), DepartureError)):
            return super()._status_of(pod, age)
        status = super()._status_of(pod, 0)
        ended = {"exitCode": 1, "message": encode_error(self.outcome_of(pod))}
        status["containerStatuses"][0]["lastState"] = {"terminated": ended}
        return status

    @property
    def placement(self):
        return self.resource["status"]["placement"]

    def served(self):
        """What the pods really run, which the status must show."""
        self.run(300)
        assert self.health[:2] == ("Ready", "Serving"), str(self)
        [actual] = {(p.backend.name, p.weight_type) for p in map(self.outcome_of, self.servers)}
        assert (self.placement["backend"], self.placement["weightType"]) == actual
        return actual

    def disk(self):
        [runtime] = self.servers[0]["spec"]["containers"]
        assert runtime["resources"]["requests"] == self.placement["requests"]
        return round(amounts(self.placement["requests"])["ephemeral-storage"] / GIB)

    def uids(self):
        return {pod["metadata"]["uid"] for pod in self.servers}


def test_with_an_old_driver_the_pod_is_sized_for_llamacpp_and_the_status_says_why():
    cluster = Cluster([l4()], {}, unusable=["torch"])
    assert cluster.served() == ("llamacpp", "BF16")
    assert cluster.disk() == 31
    why = "The plan was torch with BF16 weights, but no torch."
    assert cluster.placement["departure"]["reason"] == why
    assert pods.condition(cluster.resource, "Placed")["message"].endswith(why)
    assert [e["type"] for e in cluster.api.list("Event") if e["reason"] == "PlanChanged"] == [
        "Warning"
    ]
    options = serve_options_of(cluster.servers[0]["spec"])
    assert (options.host_cache_tokens, options.max_batch_total_tokens) == (
        0,
        cluster.placement["kvCacheTokens"],
    )


def test_a_departure_outlives_a_restore_and_an_edit_and_ends_on_request():
    cluster = Cluster([l4(), l4()], {}, unusable=["torch"])
    cluster.served()
    before, cluster.unusable = cluster.uids(), ()
    del cluster.resource["status"]
    cluster.api.restart_operator()
    cluster.edit(replicas=2)  # The new pod could run torch, but follows the plan.
    assert cluster.served() == ("llamacpp", "BF16")
    assert before < cluster.uids()

    cluster.resource["metadata"]["annotations"] = {names.REPLACE_KEY: "driver upgraded"}
    cluster.api.store(cluster.resource)
    assert cluster.served() == ("torch", "BF16")
    assert (cluster.disk(), cluster.placement.get("departure")) == (16, None)


def test_a_gpu_of_unknown_type_without_bfloat16_shows_f16():
    v100 = gpu("v100", 1, discovered("Tesla-V100-SXM2-32GB", 32768))
    assert Cluster([v100], {}, bfloat16=False).served() == ("torch", "F16")


@pytest.mark.parametrize("node", [cpu, l4])
def test_the_status_follows_args_as_they_come_and_go(node):
    cluster = Cluster([node()], {})
    planned = cluster.served()
    cluster.edit(args=["--quantize=Q4_K_M"])
    assert cluster.served() == ("llamacpp", "Q4_K_M")
    cluster.edit(args=None)
    assert cluster.served() == planned
    assert "departure" not in cluster.placement


def test_a_departure_that_the_nodes_have_no_disk_for_moves_to_the_next_option():
    cluster = Cluster([l4(disk="25Gi"), cpu()], {"hardware": ALL_THREE}, unusable=["torch"])
    assert cluster.served() == ("llamacpp", "Q8_0")
    assert cluster.placement["hardware"] == "cpu"


def test_pods_of_a_release_without_plans_are_not_restarted_to_add_one():
    def as_released(*arguments, **_):
        return render_pod(*arguments, with_plan=False)

    cluster = Cluster([l4(), l4()], {})
    with mock.patch.object(serving, "render_pod", as_released):
        cluster.served()
    before = cluster.uids()
    cluster.api.restart_operator()
    cluster.edit(rollout={"strategy": "Auto"})
    cluster.served()
    assert cluster.uids() == before
    assert PLAN_VARIABLE not in str(cluster.servers)

    cluster.edit(limits={"maxNewTokens": 9})
    cluster.served()
    assert PLAN_VARIABLE in str(cluster.servers)
