"""Real failures on the real node, and what the status says of each."""

from tests.e2e.cluster import SOURCE, eventually, manifest


def apply(ns, source=SOURCE, **fields):
    ns.apply(manifest("llm", {"model": {"source": source}, **fields}))


def test_a_missing_model_is_reported_in_the_runtimes_own_words(ns):
    apply(ns, "hf://nobody/no-such-model")
    message = ns.wait_for("llm", "Stalled", "RuntimeFailed")
    assert "nobody/no-such-model" in message
    assert "Traceback" not in ns.kubectl("logs", "deployment/llm")
    assert ("Warning", "RuntimeFailed") in ns.events("llm")
    assert "RuntimeFailed" in ns.kubectl("get", "aisvc")


def test_a_misspelt_flag(ns):
    apply(ns, args=["--n-treads=2"])
    assert "No such option: --n-treads" in ns.wait_for("llm", "Stalled", "RuntimeFailed")


def test_too_little_memory(ns):
    apply(ns, resources={"limits": {"memory": "24Mi"}})
    assert "resources.limits.memory" in ns.wait_for("llm", "Stalled", "OutOfMemory")


def test_no_node_is_large_enough(ns):
    apply(ns, resources={"requests": {"cpu": 4000}})
    assert "Insufficient cpu" in ns.wait_for("llm", "Reconciling", "Unschedulable")


def test_a_missing_secret(ns):
    apply(ns, apiKeySecretRef={"name": "absent"})
    assert 'secret "absent" not found' in ns.wait_for("llm", "Stalled", "ContainerConfigError")


def test_a_missing_claim(ns):
    apply(ns, "pvc://absent/model")
    assert '"absent"' in ns.wait_for("llm", "Stalled", "ClaimNotFound")


def test_a_quota_that_refuses_the_pods(ns):
    ns.kubectl("create", "quota", "none", "--hard=pods=0")
    eventually(lambda: ns.get("quota", "none")["status"])
    apply(ns)
    assert "exceeded quota" in ns.wait_for("llm", "Stalled", "PodsRefused")
