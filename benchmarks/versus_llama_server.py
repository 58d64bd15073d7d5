"""Runs Arriero and llama-server in turns on the same GGUF files, and prints Markdown tables."""

import argparse
import contextlib
import json
import shlex
import statistics
import sys
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path

from arriero.client.connection import connect
from arriero.client.load import run_workload
from arriero.client.workloads import WORKLOADS, Workload, story
from benchmarks import chart, servers
from benchmarks.figures import spread, table
from benchmarks.peer import ROOT, llama_server
from benchmarks.peer_settings import BEST, CANDIDATES

SIZES = {"135M": servers.DEFAULT_MODEL, "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
TYPES = ("Q8_0", "Q4_0")
TURNS = {"135M": 5, "1.7B": 3}
ONE_CLIENT_TURNS = {"135M": 21, "1.7B": 11}  # They are short, and a machine's speed drifts.
OURS, DEFAULTS, TUNED = "Arriero", "llama-server", "llama-server, tuned"
# Spelt out, because the servers' defaults differ. These are llama-server's.
SAMPLING = {"top_k": 40, "min_p": 0.05}
WARM_UP = Workload(1, 8, story)


def workload_for(size: str, name: str) -> Workload:
    """The large model's conversations are half as long."""
    workload = WORKLOADS[name]
    return replace(workload, turns=min(workload.turns, 2)) if size == "1.7B" else workload


def output_rate(url: str, workload: Workload, seed: str) -> float:
    with connect(url, None, None) as server:
        report = run_workload(server, workload, seed, extra=SAMPLING).report()
    if report["failed"]:
        sys.exit(f"A request to {url} failed: {report['first_error']}")
    return float(report["output_tokens_per_second"])


def in_turns(
    commands: dict[str, list[str]], workload: Workload, turns: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Returns each server's token rates and peak megabytes. An idle server uses no CPU."""
    rates: dict[str, list[float]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        up = {name: stack.enter_context(servers.running(line)) for name, line in commands.items()}
        for server in up.values():
            output_rate(server.url, WARM_UP, "warm-up")
        order = deque(up)
        for turn in range(turns):
            for name in order:
                rates[name].append(output_rate(up[name].url, workload, str(turn)))
                print(f"{name}: {rates[name][-1]:.2f}", file=sys.stderr)
            order.rotate()
        return rates, {name: server.megabytes("VmHWM") for name, server in up.items()}


def peer_command(gguf: str, flags: str = "") -> list[str]:
    return [str(llama_server()), "--model", gguf, *shlex.split(flags)]


def search(gguf: str, size: str, workloads: list[str], turns: int) -> None:
    for workload in workloads:
        commands = {flags: peer_command(gguf, flags) for flags in ["", *CANDIDATES[workload]]}
        rates, _ = in_turns(commands, workload_for(size, workload), turns)
        ranked = sorted(rates, key=lambda flags: -statistics.median(rates[flags]))
        rows = [(f"`{flags}`" if flags else "defaults", spread(rates[flags])) for flags in ranked]
        print(table((workload, "Tokens/s"), rows), end="\n\n", flush=True)


def compare(
    gguf: str, size: str, workload: str, turns: int
) -> tuple[dict[str, list[float]], list[str]]:
    commands = {OURS: servers.arriero_command(gguf), DEFAULTS: peer_command(gguf)}
    commands[TUNED] = peer_command(gguf, BEST[workload])
    rates, peaks = in_turns(commands, workload_for(size, workload), turns)
    ours, defaults, tuned = map(statistics.median, rates.values())
    ratios = f"{ours / defaults:.2f}", f"{ours / max(defaults, tuned):.2f}"
    memory = " / ".join(f"{peak:,.0f}" for peak in peaks.values())
    return rates, [*map(spread, rates.values()), *ratios, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, help="default: by the size and the workload")
    parser.add_argument("--search", action="store_true", help="try the peer's settings instead")
    parser.add_argument("--output", type=Path, default=ROOT / "build", help="for JSON and a chart")
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    files = {(s, t): servers.gguf_of(SIZES[s], t) for s in args.sizes for t in args.types}
    rates: chart.Rates = defaultdict(dict)
    for (size, weight_type), gguf in files.items():
        if args.search:
            search(gguf, size, args.workloads, args.turns or 2)
            continue
        model, rows = f"{size} {weight_type}", []
        for workload in args.workloads:
            usual = (ONE_CLIENT_TURNS if WORKLOADS[workload].clients == 1 else TURNS)[size]
            rates[model][workload], cells = compare(gguf, size, workload, args.turns or usual)
            rows.append([f"`{workload}`", *cells])
        heads = model, OURS, DEFAULTS, "Tuned", "Against defaults", "Against best", "Peak MB"
        print(table(heads, rows), end="\n\n", flush=True)
        (args.output / "speed.json").write_text(json.dumps(rates, indent=1))
        chart.draw(rates, args.output / "speed.svg")


if __name__ == "__main__":
    main()
