import os
import secrets

import pytest

from devcluster.common import MODEL, MODEL_VARIABLE, NODE_ADDRESS, VALUES_VARIABLE
from tests.e2e.cluster import (
    Namespace,
    check_operator_log,
    install_chart,
    operator_log,
    uninstall_chart,
)
from tests.e2e.pools import Pools
from tests.support.checkpoints import make_tiny
from tests.support.hub_stub import HubStub
from tests.support.llamas import (
    AWQ,
    FP8,
    LLAMA31_8B,
    LLAMA31_70B,
    LLAMA31_405B,
    sparse_q4_k_m,
    sparse_safetensors,
)
from tests.support.tiny_checkpoints import build, sample_config


@pytest.fixture(scope="session", autouse=True)
def _private_cluster():
    if VALUES_VARIABLE not in os.environ:
        pytest.exit("These tests change the cluster they are given: run them with `make e2e`.", 1)


@pytest.fixture(scope="module")
def chart_flags():
    return []


@pytest.fixture(scope="module")
def chart(chart_flags):
    install_chart(*chart_flags)
    yield
    log = operator_log()
    uninstall_chart()
    check_operator_log(log)


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """Another Hub than the cluster's own, which also has large models and can misbehave."""
    folder = tmp_path_factory.mktemp("hub")
    (folder / "gguf").mkdir()
    sparse_q4_k_m(folder / "gguf/llama-8b-Q4_K_M.gguf", LLAMA31_8B)
    repos = {
        MODEL: os.environ[MODEL_VARIABLE],
        "llama/8b": sparse_safetensors(folder / "8b", LLAMA31_8B),
        "llama/70b": sparse_safetensors(folder / "70b", LLAMA31_70B),
        "llama/70b-fp8": sparse_safetensors(folder / "70b-fp8", LLAMA31_70B, FP8),
        "llama/70b-awq": sparse_safetensors(folder / "70b-awq", LLAMA31_70B, AWQ),
        "llama/405b-fp8": sparse_safetensors(folder / "405b-fp8", LLAMA31_405B, FP8),
        "org/hybrid": build(sample_config("linear-attention"), folder / "hybrid").path,
        "llama/8b-gguf": folder / "gguf",
        "org/tiny": make_tiny(folder / "tiny"),
    }
    repos["meta-llama/Llama-3.1-8B-Instruct"] = repos["llama/8b"]
    with HubStub(repos, NODE_ADDRESS) as stub:
        yield stub


@pytest.fixture
def show(capsys):
    def show(text):
        with capsys.disabled():
            print(f"\n{text}")

    return show


@pytest.fixture
def pools(ns):
    added = Pools(ns)
    yield added
    added.clear()


@pytest.fixture
def ns(chart):
    namespace = Namespace(f"test-{secrets.token_hex(4)}")
    namespace.create()
    yield namespace
    # pytest shows this only when the test has failed.
    print(namespace.kubectl("get", "aisvc,pods,events", "-owide"), operator_log(), sep="\n")
    namespace.kubectl("delete", "aisvc", "--all")
    namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")
