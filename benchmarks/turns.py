"""Sends the same workload to several servers in alternating turns, as a machine's speed drifts."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from arriero.client.connection import connect
from arriero.client.load import Answer, Run, run_workload
from arriero.client.workloads import Workload, story
from benchmarks import servers

# Spelt out, because the servers' defaults differ. These are llama-server's.
_SAMPLING = {"top_k": 40, "min_p": 0.05}
_WARM_UP = Workload(1, 8, story)


@dataclass
class Measured:
    """One server's tokens per second in each turn."""

    output: list[float] = field(default_factory=list)
    """Over the whole turn, prefill included."""
    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)
    """This and `prefill` are measured only if a turn is one request."""
    peak_megabytes: float = 0

    def add(self, run: Run) -> None:
        self.output.append(run.report()["output_tokens_per_second"])
        if len(run.answers) == 1 and len((answer := run.answers[0]).arrivals) > 1:
            self.decode.append((answer.tokens - 1) / decode_seconds(answer))
            if answer.usage:
                computed = answer.usage.prompt - answer.usage.cached
                self.prefill.append(computed / (answer.arrivals[0] - answer.sent))


def decode_seconds(answer: Answer) -> float:
    """The time for all tokens but the first, which is the prefill's."""
    return answer.arrivals[-1] - answer.arrivals[0]


def send(url: str, workload: Workload, seed: str) -> Run:
    with connect(url, None, None) as server:
        run = run_workload(server, workload, seed, extra=_SAMPLING)
    if error := run.report()["first_error"]:
        sys.exit(f"A request to {url} failed: {error}")
    return run


@contextlib.contextmanager
def warmed_up(commands: dict[str, list[str]]) -> Iterator[dict[str, servers.Running]]:
    """All run at once. An idle server uses no CPU."""
    with contextlib.ExitStack() as stack:
        up = {name: stack.enter_context(servers.running(line)) for name, line in commands.items()}
        for server in up.values():
            send(server.url, _WARM_UP, "warm-up")
        yield up


def in_turns(commands: dict[str, list[str]], workload: Workload, turns: int) -> dict[str, Measured]:
    """Each turn has new prompts, which are the same for all servers."""
    results = {name: Measured() for name in commands}
    with warmed_up(commands) as up:
        order = deque(up)
        for turn in range(turns):
            for name in order:
                results[name].add(send(up[name].url, workload, str(turn)))
                print(f"{name}: {results[name].output[-1]:.2f}", file=sys.stderr)
            order.rotate()
        for name, server in up.items():
            results[name].peak_megabytes = server.megabytes("VmHWM")
    return results
