import subprocess
import sys

from devcluster import demo
from devcluster.common import run
from tests.e2e.cluster import uninstall_chart


def test_the_demo_prints_the_models_answer():
    try:
        done = subprocess.run(
            [sys.executable, "-m", "devcluster.demo"], stdout=subprocess.PIPE, text=True
        )
        assert done.returncode == 0
        assert " native " in done.stdout
        assert "Paris" in done.stdout.partition(demo.QUESTION)[2]
    finally:
        # A namespace goes slowly, and the gateway's tests would list the model in it.
        demo.kubectl("delete", "aisvc", "--all")
        run("kubectl", "delete", "namespace", demo.NAMESPACE, "--wait=false", "--ignore-not-found")
        uninstall_chart()
