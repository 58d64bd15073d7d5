"""From each earlier release to this one, under load.

The chart, the values file, the images and the examples are the release's own, so the objects and
the model cache are what it really wrote.
"""

import os
import tomllib

import pytest
import yaml

import arriero
from devcluster.common import REGISTRY, ROOT, TAG, VALUES_VARIABLE, run
from devcluster.demo import OPERATOR_NAMESPACE, RELEASE
from devcluster.releases import RELEASES, source_of
from tests.e2e.cluster import (
    CHART,
    SOURCE,
    Namespace,
    check_operator_log,
    eventually,
    manifest,
    operator_log,
    uninstall_chart,
)
from tests.e2e.traffic import client, complete, steady_traffic
from tests.support.nodes import tpu

# On a claim that one node mounts, so its pods are replaced one by one with no surge.
CACHED = {
    "model": {"source": SOURCE, "servedName": "smol"},
    "hardware": [{"kind": "cpu"}],
    "replicas": 2,
    "cache": {"claimName": "cache"},
    "apiKeySecretRef": {"name": "key"},
    "limits": {"maxTotalTokens": 1024, "maxBatchSize": 4},
    "resources": {"requests": {"cpu": "50m"}},
    "args": ["--max-batch-prefill-tokens=128"],
    "podTemplate": {"metadata": {"annotations": {"team": "search"}}},
}


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def values(release, hub):
    """Helm's flags. A copy of values.yaml sets every value that the release had."""
    files = source_of(release) / "charts/arriero/values.yaml", os.environ[VALUES_VARIABLE]
    settings = f"runtime.hubEndpoint={hub.url},networkPolicy.enabled=true"
    settings += ",networkPolicy.modelNamespaces={default}"
    return [*(f"--values={file}" for file in files), f"--set={settings}"]


@pytest.fixture
def chart(release, values):
    run("kubectl", "delete", "crd/inferenceservices.arriero.dev", "--ignore-not-found")
    old = source_of(release) / "charts/arriero"
    helm("install", old, *values, f"--set-string=image.tag={release}", "--create-namespace")
    yield
    uninstall_chart()


def helm(verb, chart, *flags):
    run("helm", verb, RELEASE, chart, f"--namespace={OPERATOR_NAMESPACE}", "--wait", *flags)


def tags(namespace):
    images = (pod["spec"]["containers"][0]["image"] for pod in namespace.find("pods"))
    return [image.rpartition(":")[2] for image in images]


def identities(ns, kinds):
    return {
        (each["kind"], each["metadata"]["name"], each["metadata"]["uid"]) for each in ns.find(kinds)
    }


def stored(ns, name):
    """What the release decided, and what users' own objects and programs rely on."""
    status, deployment = ns.get("aisvc", name)["status"], ns.get("deployment", name)
    return {
        "model": status["model"],
        "placement": status["placement"],
        "url": status["url"],
        "selectors": [status["selector"], deployment["spec"]["selector"]],
        "annotations": dict.fromkeys(deployment["metadata"]["annotations"]),
    }


def part_like(new, old):
    """`new`, without the fields that have been added since `old`."""
    if not (isinstance(new, dict) and isinstance(old, dict)):
        return new
    return {key: part_like(new[key], old[key]) for key in old.keys() & new.keys()}


def weight_files(cache):
    found = (path for path in cache.rglob("*") if path.suffix in (".gguf", ".safetensors"))
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in found}


def test_the_images_default_tag_is_not_that_of_a_release(release):
    """Nodes would go on running the image that they have under it."""
    charts = source_of(release) / "charts/arriero", CHART
    old, new = (yaml.safe_load((chart / "Chart.yaml").read_text()) for chart in charts)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert old["appVersion"] != new["appVersion"] == project["version"] == arriero.__version__


def test_an_upgrade_keeps_what_was_stored_and_fails_no_request(
    release, values, ns, pools, tmp_path, show
):
    examples = source_of(release) / "examples"
    tmp_path.chmod(0o777)
    ns.bind_claim("cache", tmp_path)
    for secret in ("key", "hf-token"):
        ns.kubectl("create", "secret", "generic", secret, "--from-literal=token=sesame")
    ns.apply(manifest("cached", CACHED))
    ns.apply(yaml.safe_load((examples / "smollm2.yaml").read_text()))
    for name in ("cached", "smollm2"):
        ns.wait_for(name, "Ready", "Serving")
    pools.add(tpu("v6e", 1), tpu("v6e", 1))  # The second would be smollm2's, were it placed anew.
    ns.apply(yaml.safe_load((examples / "llama31.yaml").read_text()))
    pools.wait_for("llama31", "v6e-1")
    pools.report(*pools.pods("llama31"), ready=True)
    ns.wait_for("llama31", "Ready", "Serving")
    eventually(lambda: sorted(tags(ns)) == [release] * 3 + [f"{release}-tpu"])

    before = {name: stored(ns, name) for name in ("cached", "smollm2", "llama31")}
    old_pods, files = identities(ns, "replicasets,pods"), weight_files(tmp_path)
    lasting = identities(ns, "deployments,services,pdb")
    assert {path.suffix for path in files} == {".gguf", ".safetensors"}
    plain, keyed = client(ns, "smollm2"), client(ns, "cached")
    keyed.headers["Authorization"] = "Bearer sesame"
    answer = complete(plain)
    assert "Paris" in answer

    def check_settled():
        for name, old in before.items():
            ns.wait_for(name, "Ready", "Serving")
            assert part_like(stored(ns, name), old) == old

    with steady_traffic(plain, 0.2) as answers, steady_traffic(keyed, 0.2) as more:
        # First the chart alone, as with a values file that pins image.tag.
        helm("upgrade", CHART, "--reuse-values")
        eventually(lambda: tags(Namespace(OPERATOR_NAMESPACE)) == [release])
        check_operator_log(operator_log())
        # Then the operator, which must leave every pod where it is.
        held_back = f"--set=runtime.image={REGISTRY}/arriero-runtime:{release}"
        helm("upgrade", CHART, "--reset-then-reuse-values", f"--set=image.tag={TAG}", held_back)
        eventually(lambda: tags(Namespace(OPERATOR_NAMESPACE)) == [TAG])
        for name in before:  # A new generation that asks for nothing, to see it reconciled.
            ns.edit(name, {"rollout": {"strategy": "Auto"}})
            assert ns.get("aisvc", name)["metadata"]["generation"] == 2
        check_settled()
        assert identities(ns, "replicasets,pods") == old_pods
        check_operator_log(operator_log())

        # Last the runtime. No kubelet would start a new pod on the TPU.
        ns.kubectl("delete", "aisvc/llama31", "--cascade=background")
        eventually(lambda: not ns.get("deployment", "llama31") and not pools.pods("llama31"))
        ns.kubectl("delete", "pods", "-larriero.dev/inference-service=llama31", "--force")
        del before["llama31"]
        lasting = {each for each in lasting if not each[1].startswith("llama31")}
        helm("upgrade", CHART, *values)
        eventually(lambda: tags(ns) == [TAG] * 3, lambda: ns.kubectl("get", "pods"))
        check_settled()

    assert {*answers, *more, complete(plain), complete(keyed)} == {answer}
    show(f"From {release}: {len(answers) + len(more)} requests, none failed")
    assert identities(ns, "deployments,services,pdb") == lasting
    assert weight_files(tmp_path) == files
    check_operator_log(operator_log())
    for example in examples.glob("*.yaml"):
        ns.kubectl("apply", "--dry-run=server", "--validate=strict", f"--filename={example}")
