"""Bad edits to a model that serves, on a node that has room for just so many of its pods."""

import contextlib
import json

from arriero_operator.objects import pods
from devcluster.common import NODE_NAME, REGISTRY, run
from devcluster.releases import RELEASES
from tests.e2e.cluster import eventually

SEAT = "example.com/seat"


def seated(**container):
    """A podTemplate whose pods each request one seat, an extended resource of the node."""
    runtime = {"name": "runtime", "resources": {"limits": {SEAT: 1}}, **container}
    return {"spec": {"containers": [runtime]}}


def set_seats(count):
    sizes = {part: {SEAT: count and str(count)} for part in ("capacity", "allocatable")}
    flags = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": sizes})]
    run("kubectl", "patch", "node", NODE_NAME, *flags)


def servers(ns):
    return [pod for pod in ns.find("pods") if pods.is_server(pod)]


def serving(ns):
    return {pod["metadata"]["name"] for pod in servers(ns) if pods.is_serving(pod)}


@contextlib.contextmanager
def a_new_pod_crashes(ns):
    """Checks, after the block, that the serving pod was left alone."""
    healthy, known = serving(ns), {pod["metadata"]["name"] for pod in servers(ns)}
    yield

    def has_crashed():
        assert serving(ns) == healthy
        new = (pod for pod in servers(ns) if pod["metadata"]["name"] not in known)
        return any("No such option" in json.dumps(pods.containers(pod)) for pod in new)

    eventually(has_crashed, lambda: ns.kubectl("get", "pods"))


def make_typos_and_undo_them(ns, name):
    """Needs two seats. The pod that crashes holds one of them each time."""
    with a_new_pod_crashes(ns):
        ns.edit(name, {"args": ["--max-model-length=1024"]})
    with a_new_pod_crashes(ns):
        ns.kubectl("rollout", "undo", f"deployment/{name}")
    with a_new_pod_crashes(ns):
        template = seated(env=[{"name": "ONLY_WITH_THE_TYPO", "value": "1"}])
        ns.edit(name, {"args": ["--max-modle-len=1024"], "podTemplate": template})


def undo_to_the_typo(ns, name):
    healthy, before = serving(ns), ns.get("deployment", name)
    ns.kubectl("rollout", "undo", f"deployment/{name}")

    def is_restored():
        now = ns.get("deployment", name)
        changed = now["metadata"]["generation"] > before["metadata"]["generation"]
        return changed and now["spec"] == before["spec"]

    eventually(is_restored, lambda: ns.kubectl("get", "deployment", name, "-oyaml"))
    eventually(lambda: {pod["metadata"]["name"] for pod in servers(ns)} == healthy)


def have_a_typo_refused(ns, name):
    """Needs a node with one seat."""
    healthy = serving(ns)
    ns.edit(name, {"args": ["--max-model-length=1024"]})
    assert "No such option: --max-model-length" in ns.wait_for(name, "Stalled", "InvalidSpec")
    assert {pod["metadata"]["name"] for pod in servers(ns)} == serving(ns) == healthy


def have_a_typo_rolled_back(ns, name):
    """Needs one seat, and an image that is too old to check the typo."""
    healthy = serving(ns)
    ns.edit(name, {"podTemplate": seated(image=f"{REGISTRY}/arriero-runtime:{RELEASES[0]}")})
    asked = ns.get("aisvc", name)["spec"]
    eventually(lambda: serving(ns) - healthy, lambda: ns.kubectl("get", "aisvc,pods", "-owide"))
    message = ns.wait_for(name, "Stalled", "RuntimeFailed")
    assert "the last one that served" in message
    assert "No such option: --max-model-length" in message
    assert ("Warning", "RolledBack") in ns.events(name)
    assert ns.get("aisvc", name)["spec"] == asked
