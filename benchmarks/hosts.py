"""Times a decode step on one host and on several, as processes over loopback.

The model is so narrow that it computes almost nothing, so the added time is all coordination.
"""

import contextlib
import re
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx2
import psutil

from benchmarks import servers
from benchmarks.figures import spread, table
from benchmarks.peer import CACHE
from tests.support.checkpoints import make_tiny

_FLAGS = ["--grpc-port=0", "--n-threads=1", "--speculate=0", f"--cache-dir={CACHE / 'tests'}"]
_FLAGS += ["--max-batch-size=1", "--max-batch-prefill-tokens=1", "--max-total-tokens=256"]
_FLAGS += ["--max-batch-total-tokens=256"]
_BODY = {"prompt": [5], "max_tokens": 16, "temperature": 0, "ignore_eos": True}
_TURNS = 5


@contextlib.contextmanager
def group(model: str, backend: str, hosts: int) -> Iterator[tuple[str, list[int]]]:
    """Yields the leader's URL, and every host's process id."""
    command = [servers.ARRIERO, "serve", model, f"--backend={backend}", *_FLAGS]
    if hosts > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            command += [f"--hosts={hosts}", f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
    with contextlib.ExitStack() as stack:
        followers = []
        for index in range(1, hosts):
            own = [*command, f"--host-index={index}", "--port=0", "--log-level=WARN"]
            followers.append(stack.enter_context(subprocess.Popen(own)))
            stack.callback(followers[-1].terminate)
        leader = stack.enter_context(servers.running([*command, "--host-index=0"]))
        yield leader.url, [leader.pid, *(follower.pid for follower in followers)]


def step_milliseconds(url: str) -> float:
    """The mean time of one answer's decode steps, as the server measures it."""

    def totals() -> list[float]:
        series = r'^tgi_batch_forward_duration_(?:count|sum){method="decode"} (\S+)'
        return list(map(float, re.findall(series, httpx2.get(f"{url}/metrics").text, re.M)))

    before = totals()
    httpx2.post(f"{url}/v1/completions", json=_BODY, timeout=120).raise_for_status()
    steps, seconds = (now - then for now, then in zip(totals(), before, strict=True))
    return 1000 * seconds / steps


def compare(model: str, backend: str, hosts: int) -> list[str]:
    with group(model, backend, 1) as one, group(model, backend, hosts) as several:
        turns = [[step_milliseconds(url) for url, _ in (one, several)] for _ in range(_TURNS + 1)]
        memories = (
            [psutil.Process(pid).memory_info() for pid in pids] for _, pids in (one, several)
        )
        own = [", ".join(f"{(m.rss - m.shared) / 1e6:,.0f}" for m in each) for each in memories]
    return [*map(spread, zip(*turns[1:], strict=True)), " / ".join(own)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cases = [
            (f"{n} thin layers", str(make_tiny(Path(folder, str(n)), num_hidden_layers=n)), 2)
            for n in (1, 16)
        ]
        rows = [
            [f"`{backend}`", name, str(hosts), *compare(model, backend, hosts)]
            for backend in ("jax", "torch")
            for name, model, hosts in (*cases, ("SmolLM2-135M", servers.DEFAULT_MODEL, 3))
        ]
    heads = "Backend", "Model", "Hosts", "Step on one, ms", "On the group", "Own memory, MB"
    print(table(heads, rows))


if __name__ == "__main__":
    main()
