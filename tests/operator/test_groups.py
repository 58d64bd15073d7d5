"""Replicas that span hosts: where they go, and how they roll, scale and give devices back."""

import pytest

from arriero.cli.main import serve_options
from arriero_operator.controller.diagnosis import diagnose, with_blocker
from arriero_operator.controller.group_workload import converge_groups, known_groups
from arriero_operator.controller.placer import Placer
from arriero_operator.kube import drift
from arriero_operator.kube.children import Children
from arriero_operator.objects import names
from arriero_operator.render.group import render_group, render_group_policy
from arriero_operator.render.pod import render_pod
from tests.operator.test_render import OWNER
from tests.operator.world import CONFIG, World, request_of
from tests.support.llamas import FACTS_8B, FACTS_70B, FACTS_405B
from tests.support.nodes import GKE, cpu, h100, l4, tpu, tpu_slice

KEY = "team", "llm"
LIMIT = CONFIG.unschedulable_seconds + 5
EDITED = {"limits": {"maxNewTokens": 9}}
DECLARED = {"hardware": [{"kind": "tpu", "type": "v5e", "count": 16}]}


def v5e(name="a"):
    return tpu_slice("v5e", "4x4", name)


def on(kind, **option):
    return {"hardware": [{"kind": kind, **option}]}


@pytest.mark.parametrize(
    ("facts", "nodes", "spec", "hardware"),
    [
        (FACTS_70B, [*v5e(), tpu("v5e", 8), h100()], {}, "16 x v5e on 4 hosts"),
        (FACTS_70B, [*v5e(), tpu("v6e", 8)], {}, "8 x v6e"),
        (FACTS_70B, [*v5e()[:3], *v5e("b")[:3]], {}, None),
        (
            FACTS_70B,
            tpu_slice("v6e", "2x4", "a"),
            on("tpu", type="v6e", count=8),
            "8 x v6e on 2 hosts",
        ),
        (FACTS_70B, [l4(4), l4(4), h100()], {}, "2 x h100"),
        (FACTS_405B, [h100(), h100(), h100()], {}, "16 x h100 on 2 hosts"),
        (FACTS_405B, [h100()], on("gpu"), None),
        (FACTS_405B, [], on("gpu", type="h100", count=16), "16 x h100 on 2 hosts"),
        (FACTS_405B, [], on("tpu", type="v6e", count=32), "32 x v6e on 8 hosts"),
        (FACTS_70B, [], on("gpu", type="a100", count=16), "16 x a100"),
        (FACTS_405B, [], on("gpu", type="a100", count=32), "32 x a100 on 4 hosts"),
        (FACTS_405B, [h100(16)], on("gpu", type="h100", count=16), "16 x h100"),
        (FACTS_8B, [h100()], on("gpu", hosts=2), "2 x h100 on 2 hosts"),
        (FACTS_8B, [cpu(), cpu()], on("cpu", hosts=2), "cpu on 2 hosts"),
    ],
)
def test_groups_come_after_single_hosts_of_their_kind(facts, nodes, spec, hardware):
    world = World(*nodes)
    assert world.hardware(facts=facts, **spec) == hardware
    world.wait(1)
    assert world.hardware(facts=facts, **spec | EDITED) == hardware


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"backend": "llamacpp"}, "llamacpp backend cannot span hosts"),
        ({"one_node": True}, "must be ReadWriteMany"),
        ({"tgiRouter": {"image": "tgi"}}, "tgiRouter cannot span hosts"),
    ],
)
def test_what_cannot_span_hosts_is_named(fields, words):
    assert words in World(h100(), h100()).place(facts=FACTS_405B, **fields).problem


def test_a_declared_host_is_asked_for_while_a_slice_of_the_same_size_is_busy():
    world = World(*(nodes := tpu_slice("v6e", "2x4", "a")))
    world.occupy(nodes[0])
    assert world.hardware(facts=FACTS_70B, **on("tpu", type="v6e", count=8)) == "8 x v6e"


def test_services_that_are_placed_together_get_a_whole_slice_each():
    world = World(*(node for pair in zip(v5e("a"), v5e("b"), strict=True) for node in pair))
    placed = [world.hardware(name, facts=FACTS_70B) for name in ("x", "y", "z")]
    assert placed == ["16 x v5e on 4 hosts"] * 2 + [None]


def test_a_group_has_its_names_its_tpu_variables_and_one_slice(monkeypatch):
    theirs = {"topologyKey": "zone", "labelSelector": {}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [theirs]}}
    spec = {"facts": FACTS_70B, "podTemplate": {"spec": {"affinity": affinity}}}
    pool = World(*v5e()).place(**spec).placement.pool
    group = render_group(
        OWNER, "llm-0", render_pod("llm", request_of(**spec), pool, CONFIG), pool, []
    )
    pod = group["spec"]["template"]["spec"]
    [container] = pod["containers"]
    env = {each["name"]: each.get("value", "3") for each in container["env"]}
    assert env["TPU_WORKER_HOSTNAMES"] == ",".join(f"llm-0-{n}.llm-group" for n in range(4))
    assert (env["TPU_WORKER_ID"], container["resources"]["limits"]) == (
        "3",
        {"google.com/tpu": "4"},
    )
    for name in ("ARRIERO_HOST_INDEX", "ARRIERO_COORDINATOR"):
        monkeypatch.setenv(name, env[name])
    options = serve_options("a/b")
    assert (options.host_index, options.coordinator) == (3, "llm-0-0.llm-group:7077")
    assert "--hosts=4" in container["args"]
    [terms] = pod["affinity"]["podAffinity"].values()
    assert [term["topologyKey"] for term in terms] == ["zone", f"{GKE}nodepool"]
    assert drift.is_current(group, group)
    assert len(names.group_name("x" * 253, 99_999)) <= 52


def test_the_policy_opens_only_the_apis_and_none_where_another_policy_guards_them():
    own, public = render_group_policy(OWNER, CONFIG)["spec"]["ingress"]
    assert own == {"from": [{"podSelector": {"matchLabels": names.pod_labels("llm")}}]}
    assert [each["port"] for each in public["ports"]] == [8080, 50051]
    guarded = type(CONFIG)(guarded_namespaces=("team",))
    assert render_group_policy(OWNER, guarded)["spec"]["ingress"] == [own]


class Groups(World):
    """Also acts as the API server. The tests act as the scheduler and the kubelets."""

    def __init__(self, *nodes):
        super().__init__(*nodes)
        self.pods, self.children = {}, Children(self, self.state.cache, OWNER)

    def get(self, *_):
        return None

    def apply(self, body, force):
        body["metadata"] |= {"uid": "u", "resourceVersion": str(next(self._versions))}
        body["metadata"]["creationTimestamp"] = self.now.isoformat()
        return body

    def delete(self, *what):
        if len(what) == 1:
            super().delete(*what)

    def converge(self, **spec):
        """Returns the names of the groups that exist afterwards."""
        spec["facts"] = FACTS_70B
        request, placement = request_of(**spec), self.place(**spec).placement
        placer = Placer(self.state, CONFIG, KEY, request, None, self.now)
        template = render_pod("llm", request, placement.pool, CONFIG)
        for _ in range(2):  # Its own writes requeue it.
            self.result = converge_groups(self.children, placer, OWNER, placement.pool, template)
        return [group.name for group in known_groups(self.children, self.state, KEY)]

    def reason_after(self, seconds, **spec):
        self.converge(**spec)
        self.wait(seconds)
        self.converge(**spec)
        health = diagnose(self.result.deployment, self.state.cache.pods_of(KEY), hosts=4)
        return with_blocker(health, self.result.blocker).reason

    def run(self, group, nodes):
        self.pods[group] = [self.start_pod(node) for node in nodes]
        for pod in self.pods[group]:
            pod["metadata"]["labels"][names.GROUP_KEY] = group
            self.put(pod)

    def set_ready(self, body, ready):
        body["status"]["conditions"][0]["status"] = str(ready)
        self.put(body)

    def finish(self, group):
        for pod in self.pods.pop(group):
            self.delete(pod)


def test_a_rollout_surges_into_a_free_slice_and_keeps_the_old_group_until_then():
    world = Groups(*(a := v5e("a")), *(b := v5e("b")))
    assert world.converge() == world.converge() == ["llm-0"]
    world.run("llm-0", a)
    assert world.converge(**EDITED) == world.converge(**EDITED) == ["llm-0", "llm-1"]
    assert world.children.all("StatefulSet")[1]["metadata"]["annotations"][names.SLICES_KEY] == "b"
    world.run("llm-1", b)
    assert world.converge(**EDITED) == ["llm-1"]


def test_with_no_free_slice_groups_are_replaced_one_at_a_time_and_scale_whole():
    world, spec = Groups(*(a := v5e("a")), *(b := v5e("b"))), {"replicas": 3}
    assert world.converge(**spec) == ["llm-0", "llm-1"]
    assert "no room for more" in world.result.blocker.message
    world.run("llm-0", a), world.run("llm-1", b)
    spec |= EDITED
    assert world.converge(**spec) == world.converge(**spec) == ["llm-0"]
    world.finish("llm-1")
    assert world.converge(**spec) == world.converge(**spec) == ["llm-0", "llm-1"]
    world.run("llm-1", b)
    assert world.converge(**spec) == ["llm-1"]
    assert world.converge(**spec | {"replicas": 0}) == []


def test_a_partly_scheduled_group_gives_its_devices_back_and_lets_others_have_a_turn():
    world = Groups(*(a := v5e("a")), *(b := v5e("b")))
    world.converge(replicas=2)
    world.run("llm-0", a), world.run("llm-1", [*b[:3], None])
    assert world.converge(replicas=2) == ["llm-0", "llm-1"]
    world.wait(LIMIT)
    assert world.converge(replicas=2) == ["llm-0"]
    world.finish("llm-1")
    assert world.converge(replicas=2) == ["llm-0"]
    assert "given its devices back" in world.result.blocker.message
    assert world.hardware("other", facts=FACTS_70B) == "16 x v5e on 4 hosts"
    world.state.capacity.release(("team", "other"))
    world.wait(LIMIT)
    assert world.converge(replicas=2) == ["llm-0", "llm-1"]


@pytest.mark.parametrize("lost", [1, 4])
@pytest.mark.parametrize("spec", [{}, DECLARED], ids=["found", "declared"])
def test_a_group_that_loses_nodes_starts_again_in_another_slice(lost, spec):
    world = Groups(*(a := v5e("a")), *v5e("b"))
    world.converge(**spec)
    world.run("llm-0", a)
    world.converge(**spec)
    for node in a[:lost]:
        world.set_ready(node, False)
    assert world.converge(**spec) == ["llm-0"]
    world.wait(LIMIT)
    assert world.converge(**spec) == ["llm-1"]


def test_the_only_group_leaves_a_drained_node_for_a_free_slice():
    world = Groups(*(a := v5e("a")), *v5e("b"))
    world.converge()
    world.run("llm-0", a)
    world.converge()
    a[3]["spec"]["unschedulable"] = True
    world.put(a[3])
    world.finish("llm-0")
    world.run("llm-0", [*a[:3], None])
    world.converge()
    world.wait(LIMIT)
    assert world.converge() == ["llm-1"]


def test_an_old_group_that_restarts_during_a_rollout_is_kept():
    world = Groups(*(a := v5e("a")), *v5e("b"))
    world.converge()
    world.run("llm-0", a)
    world.converge(**EDITED)
    world.set_ready(world.pods["llm-0"][1], False)
    assert world.converge(**EDITED) == ["llm-0", "llm-1"]
    assert world.hardware("other", facts=FACTS_70B) is None


def test_only_a_group_that_has_never_served_misses_the_progress_deadline():
    world = Groups(*(a := v5e("a")))
    world.converge()
    world.run("llm-0", a)
    leader = world.pods["llm-0"][0]
    world.set_ready(leader, False)
    assert world.reason_after(CONFIG.startup_seconds + 1199) == "Progressing"
    assert world.reason_after(1) == "ProgressDeadlineExceeded"
    world.set_ready(leader, True)
    assert world.reason_after(1) == "Serving"
    world.set_ready(leader, False)
    assert world.reason_after(CONFIG.progress_deadline_seconds) == "Progressing"


def test_refused_pods_stay_the_reason_past_the_deadline():
    world = Groups(*v5e())
    assert world.reason_after(CONFIG.progress_deadline_seconds, **DECLARED) == "PodsRefused"
    assert world.result.deployment["status"]["conditions"]


def test_a_declared_group_gives_an_autoscaler_its_time_and_then_takes_the_old_slice():
    world = Groups(*(a := v5e("a")))
    world.converge(**DECLARED)
    world.run("llm-0", a)
    assert world.converge(**DECLARED | EDITED) == ["llm-0", "llm-1"]
    world.run("llm-1", [None] * 4)
    world.wait(LIMIT)
    assert world.converge(**DECLARED | EDITED) == ["llm-0", "llm-1"]
    world.wait(CONFIG.provision_seconds)
    assert world.converge(**DECLARED | EDITED) == ["llm-1"]


def test_a_group_whose_pods_are_refused_makes_way_for_other_hardware():
    world = Groups(*v5e(), h100())
    world.converge()
    assert "kubectl describe statefulset llm-0" in world.result.blocker.message
    world.wait(LIMIT)
    assert world.hardware(facts=FACTS_70B) == "2 x h100"
