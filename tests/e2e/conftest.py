import os
import secrets

import pytest

from devcluster.common import VALUES_VARIABLE
from tests.e2e.cluster import Namespace, install_chart, operator_log, uninstall_chart


@pytest.fixture(scope="session", autouse=True)
def _private_cluster():
    if VALUES_VARIABLE not in os.environ:
        pytest.exit("These tests change the cluster they are given: run them with `make e2e`.", 1)


@pytest.fixture(scope="module")
def chart():
    install_chart()
    yield
    log = operator_log()
    uninstall_chart()
    assert "Traceback" not in log


@pytest.fixture
def ns(chart):
    namespace = Namespace(f"test-{secrets.token_hex(4)}")
    namespace.create()
    yield namespace
    # pytest shows this only when the test has failed.
    print(namespace.kubectl("get", "aisvc,pods,events", "-owide"), operator_log(), sep="\n")
    namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")
