"""Compares Arriero with llama-server when they do not have their cores to themselves."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from arriero.client.workloads import Workload, story
from benchmarks import servers
from benchmarks.chart import OURS, TUNED
from benchmarks.figures import spread, table
from benchmarks.peer_settings import BEST
from benchmarks.soak_limit import Cgroup
from benchmarks.turns import in_turns
from benchmarks.versus_llama_server import peer_command

TURNS = 3
WORKLOAD = Workload(1, 16, story)  # Short, as a server may slow to a token a second.
CPU_CGROUPS = Path("/sys/fs/cgroup/cpu")


@contextlib.contextmanager
def idle() -> Iterator[list[str]]:
    """Each of these yields the words to put before a server's command."""
    yield []


@contextlib.contextmanager
def busy_neighbour() -> Iterator[list[str]]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield []
        finally:
            process.terminate()


@contextlib.contextmanager
def quota_of_one_cpu() -> Iterator[list[str]]:
    [own] = re.findall(r"^\d+:cpu(?:,\w+)*:/(.*)$", Path("/proc/self/cgroup").read_text(), re.M)
    folder = CPU_CGROUPS / own / f"arriero-bench-{os.getpid()}"
    folder.mkdir()
    try:
        (folder / "cpu.cfs_quota_us").write_text((folder / "cpu.cfs_period_us").read_text())
        yield Cgroup(folder).around([])
    finally:
        folder.rmdir()


def main() -> None:
    gguf = servers.gguf_of(servers.DEFAULT_MODEL, "Q8_0")
    commands = {OURS: servers.arriero_command(gguf), TUNED: peer_command(gguf, BEST["single"])}
    conditions = {"Idle": idle, "Beside a process that spins": busy_neighbour}
    if os.access(CPU_CGROUPS, os.W_OK):  # It needs root, and cgroup v1.
        conditions["With a quota of one CPU"] = quota_of_one_cpu
    rows = []
    for label, condition in conditions.items():
        with condition() as prefix:
            wrapped = {name: [*prefix, *command] for name, command in commands.items()}
            results = in_turns(wrapped, WORKLOAD, TURNS)
        rows.append([label, *(spread(result.output) for result in results.values())])
    print(table(("Output tokens/s", *commands), rows))


if __name__ == "__main__":
    main()
