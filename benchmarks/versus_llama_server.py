"""Runs Arriero and llama-server in turns on the same GGUF files, and prints Markdown tables."""

import argparse
import json
import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from arriero.client.workloads import WORKLOADS, Workload
from benchmarks import bandwidth, chart, random_llama, servers
from benchmarks.chart import DEFAULTS, OURS, TUNED
from benchmarks.figures import spread, table
from benchmarks.peer import CACHE, ROOT, llama_server
from benchmarks.peer_settings import BEST, CANDIDATES
from benchmarks.turns import Measured, in_turns

TYPES = ("Q8_0", "Q4_K_M")


@dataclass(frozen=True)
class Size:
    """A model, and what is run on it by default."""

    model: str | None
    """None is Llama 3.1 8B's shape with random weights."""
    short_turns: int
    batch_turns: int
    long_turns: int
    types: tuple[str, ...] = TYPES
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    def turns(self, workload: str) -> int:
        if workload == "long-prompt":
            return self.long_turns
        return self.short_turns if WORKLOADS[workload].clients == 1 else self.batch_turns


SIZES = {
    "135M": Size(servers.DEFAULT_MODEL, 11, 3, 2),
    "1.7B": Size(servers.LARGER_MODEL, 5, 2, 1),
    "8B": Size(None, 3, 1, 1, ("Q4_K_M",), ("single", "distinct")),
}


def gguf_for(size: str, weight_type: str) -> str:
    if model := SIZES[size].model:
        return servers.gguf_of(model, weight_type)
    path = CACHE / "models" / f"random-llama31-8B-{weight_type}.gguf"
    if not path.exists():
        donor = Path(servers.gguf_of(servers.DEFAULT_MODEL, "Q8_0"))
        random_llama.write(path, random_llama.Shape(), weight_type, donor)
    return str(path)


def workload_for(size: str, name: str) -> Workload:
    """The large models' conversations are half as long."""
    workload = WORKLOADS[name]
    return workload if size == "135M" else replace(workload, turns=min(workload.turns, 2))


def peer_command(gguf: str, flags: str = "") -> list[str]:
    return [str(llama_server()), "--model", gguf, *shlex.split(flags)]


def search(gguf: str, size: str, workloads: list[str], turns: int) -> None:
    for workload in workloads:
        commands = {flags: peer_command(gguf, flags) for flags in ["", *CANDIDATES[workload]]}
        results = in_turns(commands, workload_for(size, workload), turns)
        rows = [
            (f"`{flags}`" if flags else "defaults", spread(results[flags].output))
            for flags in sorted(results, key=lambda flags: -median(results[flags].output))
        ]
        print(table((workload, "Tokens/s"), rows), end="\n\n", flush=True)


def compare(
    gguf: str, model: str, size: str, workloads: list[str], args: argparse.Namespace
) -> None:
    speeds, extras = {}, []
    for workload in workloads:
        commands = {OURS: servers.arriero_command(gguf)}
        if not args.skip_defaults:
            commands[DEFAULTS] = peer_command(gguf)
        commands[TUNED] = peer_command(gguf, BEST[workload])
        before = bandwidth.measure() if workload == "single" else None
        turns = args.turns or SIZES[size].turns(workload)
        speeds[workload] = results = in_turns(commands, workload_for(size, workload), turns)

        details: dict[str, Any] = {name: asdict(result) for name, result in results.items()}
        if before:
            ceiling = max(before, bandwidth.measure())
            weights = bandwidth.bytes_per_token(Path(gguf))
            details |= {"bandwidth": ceiling.bytes_per_second, "bytes_per_token": weights}
            extras.append(bandwidth_table(model, results, ceiling, weights))
        if workload == "long-prompt":
            extras.append(phases_table(model, results))
        merge(args.output / "details.json", model, workload, details)
        rates = {name: result.output for name, result in results.items()}
        merged = merge(args.output / "speed.json", model, workload, rates)
        chart.draw(merged, args.output / "speed.svg")
    print(speed_table(model, speeds), *extras, sep="\n\n", end="\n\n", flush=True)


def merge(path: Path, model: str, workload: str, result: object) -> dict[str, Any]:
    """Replaces one comparison in the file, whole: rates from different runs are not comparable."""
    content: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    content.setdefault(model, {})[workload] = result
    path.write_text(json.dumps(content, indent=1))
    return content


def speed_table(model: str, speeds: dict[str, dict[str, Measured]]) -> str:
    rows = []
    for workload, results in speeds.items():
        ours, *peers = (median(result.output) for result in results.values())
        against = [peers[0], max(peers)] if DEFAULTS in results else peers
        rates = (spread(result.output) for result in results.values())
        memory = " / ".join(f"{result.peak_megabytes:,.0f}" for result in results.values())
        rows.append([f"`{workload}`", *rates, *(f"{ours / peer:.2f}" for peer in against), memory])
    heads = ["Tuned", "Against tuned"]
    if DEFAULTS in next(iter(speeds.values())):
        heads = [DEFAULTS, "Tuned", "Against defaults", "Against best"]
    return table((model, OURS, *heads, "Peak MB"), rows)


def bandwidth_table(
    model: str, results: dict[str, Measured], ceiling: bandwidth.Bandwidth, weights: int
) -> str:
    rows = []
    for name, result in results.items():
        read = median(result.decode) * weights
        share = f"{read / ceiling.bytes_per_second:.0%}"
        rows.append((name, spread(result.decode), f"{read / 1e9:.1f}", share))
    heads = f"{model} `single`", "Decode tokens/s", "GB/s of weights", "Share of bandwidth"
    note = f"A token reads {weights / 1e6:,.0f} MB of weights. Memory reads at {ceiling}."
    return f"{table(heads, rows)}\n\n{note}"


def phases_table(model: str, results: dict[str, Measured]) -> str:
    rows = [(name, spread(each.prefill), spread(each.decode)) for name, each in results.items()]
    return table((f"{model} `long-prompt`", "Prefill tokens/s", "Decode tokens/s"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["135M", "1.7B"])
    parser.add_argument("--types", nargs="+", help="default: by the size")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: by the size")
    parser.add_argument("--turns", type=int, help="default: by the size and the workload")
    parser.add_argument("--skip-defaults", action="store_true", help="run only the tuned peer")
    parser.add_argument("--search", action="store_true", help="try the peer's settings instead")
    parser.add_argument(
        "--output", type=Path, default=ROOT / "build", help="for JSON and a chart, which are merged"
    )
    args = parser.parse_args()
    if "8B" in args.sizes and set(args.types or ()) - set(random_llama.TYPES):
        parser.error(f"8B comes only in {' and '.join(random_llama.TYPES)}")

    args.output.mkdir(parents=True, exist_ok=True)
    files = {(s, t): gguf_for(s, t) for s in args.sizes for t in args.types or SIZES[s].types}
    for (size, weight_type), gguf in files.items():
        workloads = args.workloads or list(SIZES[size].workloads)
        if args.search:
            search(gguf, size, workloads, args.turns or 2)
        else:
            compare(gguf, f"{size} {weight_type}", size, workloads, args)


if __name__ == "__main__":
    main()
