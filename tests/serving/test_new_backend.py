"""CONTRIBUTING.md's example backend, added to a copy of the source as it says."""

import re
import shutil
import subprocess
import sys
import textwrap

from devcluster.common import ROOT
from tests.support.process import Serving

PLACE = """
from tests.operator.world import World
from tests.support.nodes import cpu, l4
placement = World(l4(), cpu()).place(backend="toy").placement
print(placement.hardware, placement.backend, placement.weight_type)
"""


def test_a_backend_is_one_folder_and_one_entry(smollm, tmp_path):
    blocks = re.findall(r"```python\n(.*?) *```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    entrypoint, entry = map(textwrap.dedent, blocks)
    package = shutil.copytree(ROOT / "runtime/arriero", tmp_path / "arriero")
    (package / "backends/toy").mkdir()
    (package / "backends/toy/__init__.py").touch()
    (package / "backends/toy/entrypoint.py").write_text(entrypoint)
    table = package / "planning/backends.py"
    table.write_text(table.read_text().replace("_SPECS = (", f"_SPECS = ({entry},"))
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'operator'}"}

    with Serving(smollm, "--backend=toy", env=env) as server:
        assert "Using the toy backend" in server.log
        body = {"prompt": "Hello", "max_tokens": 3}
        assert (
            server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 3
        )

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=env, cwd=ROOT, text=True)

    assert python("-c", PLACE) == "cpu toy F32\n"
    assert "- toy\n" in python("-m", "arriero_operator.api.crd")
