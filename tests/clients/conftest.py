"""One server for all the clients, which find it as their users' programs would."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.clients import loopback
from tests.clients.tides import API_KEY, HEIGHTS, INSTRUCTIONS, QUESTION, THOUGHTS
from tests.support.process import Process

ROOT = Path(__file__).parents[2]
# The server may have to download its tokenizer, so it keeps the developer's proxy.
OWN_ENVIRONMENT = dict(os.environ)

# The developer's own keys and settings must not reach the clients.
for name in list(os.environ):
    if name.startswith(
        ("ANTHROPIC_", "CO_", "COHERE_", "GUIDELLM_", "LANGCHAIN_", "LITELLM_", "OPENAI_")
    ):
        del os.environ[name]
# Some clients go out as soon as they are imported.
loopback.confine()


@pytest.fixture(autouse=True)
def only_loopback():
    yield
    attempts, loopback.attempts[:] = list(loopback.attempts), []
    assert not attempts


def in_main_venv(program):
    """A command that runs without the variables that confine the clients."""
    unset = [f"-u{name}" for name in os.environ.keys() - OWN_ENVIRONMENT.keys()]
    return ("env", *unset, ROOT / ".venv/bin" / program)


@pytest.fixture(scope="session")
def pooling_urls(tmp_path_factory):
    """Of a real embedder and a real reranker."""
    fetch = (
        "import tests.support.pooling as p\nfor n in p.MINILM, p.MS_MARCO: print(p.real_model(n))"
    )
    command = (*in_main_venv("python"), "-c", fetch)
    folders = subprocess.check_output(command, env=OWN_ENVIRONMENT, cwd=ROOT, text=True)
    flags = (f"--api-key={API_KEY}", f"--cache-dir={tmp_path_factory.mktemp('cache')}")
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                Process(
                    *in_main_venv("arriero"), "serve", folder, "--port=0", "--grpc-port=0", *flags
                )
            )
            for folder in folders.splitlines()
        ]
        for each in servers:
            each.wait_for("Ready after")
        yield [each.wait_for(r"HTTP is on (http://[\d.:]+)")[1] for each in servers]


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    record = tmp_path_factory.mktemp("server") / "prompts.jsonl"
    command = (*in_main_venv("python"), "-m", "tests.clients.server", record)
    with Process(*command, env=OWN_ENVIRONMENT, cwd=ROOT, stdin=subprocess.PIPE) as process:
        folder, url = process.wait_for(r"Serving (.+) on (\S+)\n").groups()
        os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY=API_KEY)
        os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY=API_KEY)
        yield SimpleNamespace(url=url, folder=folder, record=record, process=process)


@pytest.fixture
def server(running):
    """The server, with `prompts()` for what the model has been asked in this test."""
    running.record.write_text("")
    running.prompts = lambda: [json.loads(line) for line in running.record.read_text().splitlines()]
    logged = len(running.process.log)
    yield running
    print(running.process.log[logged:])


class Harbour:
    """The tool, and the checks that a client has been through the whole loop with it."""

    def __init__(self, server):
        self._server = server
        self._runs = []

        def tide(port: str, days: int, high: bool) -> float:
            """Gives the height of the tide in metres."""
            self._runs.append((port, days, high))
            return HEIGHTS[port]

        self.tide = tide

    def check_loop(self, *, thoughts_replayed):
        # Frameworks run the calls in parallel. `repr` tells 2 from 2.0, and True from 1.
        assert repr(sorted(self._runs)) == repr([("Bilbao", 2, True), ("Vigo", 2, True)])
        first, second = (prompt["text"] for prompt in self._server.prompts())
        for part in (INSTRUCTIONS, QUESTION, self.tide.__doc__):
            assert first.count(part) == second.count(part) == 1
        for port, height in HEIGHTS.items():
            assert json.dumps({"port": port, "days": 2, "high": True}) in second
            assert f"<tool_response>\n{height}\n</tool_response>" in second
        assert second.count("<|im_start|>assistant") == 1
        assert (f"<think>\n{THOUGHTS[0]}\n</think>" in second) == thoughts_replayed


@pytest.fixture
def harbour(server):
    return Harbour(server)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["prose", "structured"])
def structured(request):
    return request.param
