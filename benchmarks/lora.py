"""Compares eight clients on four LoRA adapters with the same clients on a server that has none."""

import argparse
import json
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

from arriero.client.connection import connect
from arriero.client.load import run_workload
from arriero.client.workloads import WORKLOADS
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.weights import weights_of
from benchmarks import servers
from benchmarks.figures import spread, table
from benchmarks.turns import warmed_up

NAMES = ("one", "two", "three", "four")
WORKLOAD = replace(WORKLOADS["distinct"], clients=2)  # For each adapter.
BASE, ADAPTED = "No adapters", "Four adapters"


def write_adapter(folder: Path, shapes: dict[str, tuple[int, ...]], rank: int, seed: int) -> None:
    """In PEFT's layout, on all seven matrices of every layer."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            for side, size in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                tensors[f"{module}.lora_{side}.weight"] = rng.normal(0, 0.02, size).astype("f4")
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def tokens_per_second(url: str, turn: int) -> float:
    """A server without adapters takes any name, so both get the same requests."""

    def clients_of(name: str) -> int:
        with connect(url, None, name) as server:
            report = run_workload(server, WORKLOAD, f"{turn}/{name}").report()
        if error := report["first_error"]:
            sys.exit(f"A request to {url} failed: {error}")
        return int(report["output_tokens"])

    started = time.perf_counter()
    with ThreadPoolExecutor(len(NAMES)) as pool:
        return sum(pool.map(clients_of, NAMES)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="on the Hub, or a GGUF file")
    parser.add_argument("--type", default="Q8_0")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()

    gguf = servers.gguf_of(args.model, args.type)
    shapes = weights_of(open_checkpoint(gguf, Cache())).config.tensor_shapes()
    # With speculation, the speed would depend on how much each adapter repeats itself.
    command = [*servers.arriero_command(gguf), "--backend", args.backend, "--speculate", "0"]
    rates: dict[str, list[float]] = {BASE: [], ADAPTED: []}
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name in enumerate(NAMES):
            write_adapter(Path(scratch, name), shapes, args.rank, seed)
        adapters = [f"--lora={name}={scratch}/{name}" for name in NAMES]
        with warmed_up({BASE: command, ADAPTED: [*command, *adapters]}) as up:
            order = deque(up)
            for turn in range(args.turns):
                for name in order:
                    rates[name].append(tokens_per_second(up[name].url, turn))
                    print(f"{name}: {rates[name][-1]:.1f}", file=sys.stderr)
                order.rotate()
            peaks = {name: server.megabytes("VmHWM") for name, server in up.items()}
    base = median(rates[BASE])
    rows = [
        (name, spread(each), f"{median(each) / base:.0%}", f"{peaks[name]:,.0f}")
        for name, each in rates.items()
    ]
    print(table(("", "Output tokens/s", "Share", "Peak MB"), rows))


if __name__ == "__main__":
    main()
