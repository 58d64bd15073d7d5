import contextlib
import os
import socket

import httpx2
import pytest

from tests.support.jax_backend import PROGRAMS
from tests.support.process import BIN, Process

SMALL = ["--max-batch-size=4", "--max-batch-prefill-tokens=4", "--max-total-tokens=256"]
SMALL += ["--max-batch-total-tokens=1024", "--n-threads=1", f"--cache-dir={PROGRAMS}"]


@pytest.fixture(scope="module", autouse=True)
def _every_core():
    """Undoes the pinning to cores: a group's processes compile at once, and none runs ggml."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    yield
    os.sched_setaffinity(0, own)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Hosts:
    """Real `arriero serve` processes on loopback."""

    def __init__(self, stack, model, count, *flags, env=None):
        self.port, self.processes = free_port(), []
        self._stack, self._env = stack, env
        self._command = [BIN / "arriero", "serve", model, "--port=0", "--grpc-port=0", *SMALL]
        self._command += [f"--hosts={count}", f"--coordinator=127.0.0.1:{self.port}", *flags]
        self._count = count

    def start(self, index, *flags):
        process = Process(*self._command, f"--host-index={index}", *flags, env=self._env)
        self.processes.append(self._stack.enter_context(process))
        return process

    def serve(self):
        """Starts the followers and then the leader, and returns an HTTP client for the leader."""
        for index in reversed(range(self._count)):
            self.start(index)
        self.processes.reverse()
        self.processes[0].wait_for("Ready after", 400)
        url = self.processes[0].wait_for(r"HTTP is on (http://[\d.:]+)")[1]
        return self._stack.enter_context(httpx2.Client(base_url=url, timeout=120))


@pytest.fixture
def hosts():
    made = []
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: made.append(Hosts(stack, *args, **options)) or made[-1]
        for group in made:  # Shown only on a failure.
            print(*(process.log for process in group.processes), sep="\n---\n")
