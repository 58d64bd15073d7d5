"""Runs a paged backend and transformers' `generate` in turns, in float32 by default."""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable

import httpx2

from benchmarks import servers
from benchmarks.figures import spread

# The tokens of each client's prompt and answer.
WORKLOADS = {
    "1 client": [(32, 64)],
    "8 clients": [(32, 64)] * 8,
    "8 of mixed lengths": [
        (16, 48),
        (24, 80),
        (32, 32),
        (40, 96),
        (48, 64),
        (56, 40),
        (64, 88),
        (72, 56),
    ],
}

Batch = list[tuple[list[int], int]]


def batch_of(lengths: list[tuple[int, int]], chance: random.Random) -> Batch:
    return [(chance.choices(range(1000, 9000), k=prompt), answer) for prompt, answer in lengths]


def transformers_rate(model: str, dtype: str) -> Callable[[Batch], float]:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, device_map=device
    )

    def rate(batch: Batch) -> float:
        """Tokens per second for one padded batch, which runs until its longest answer ends."""
        width, most = max(len(prompt) for prompt, _ in batch), max(count for _, count in batch)
        tokens = torch.tensor([[0] * (width - len(p)) + p for p, _ in batch], device=device)
        lengths, started = {"min_new_tokens": most, "max_new_tokens": most}, time.perf_counter()
        loaded.generate(tokens, attention_mask=(tokens > 0).long(), do_sample=False, **lengths)
        return sum(count for _, count in batch) / (time.perf_counter() - started)

    return rate


async def served_rate(url: str, batch: Batch) -> float:
    body = {"temperature": 0, "ignore_eos": True}
    async with httpx2.AsyncClient(base_url=url, timeout=600) as http:
        started = time.perf_counter()
        posts = (
            http.post("/v1/completions", json=body | {"prompt": p, "max_tokens": n})
            for p, n in batch
        )
        replies = [reply.raise_for_status().json() for reply in await asyncio.gather(*posts)]
        seconds = time.perf_counter() - started
    return float(sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds)


def host_work() -> str:
    program = [sys.executable, "-m", "benchmarks.host_work"]
    whole, in_jax = map(float, subprocess.check_output(program).split())
    return f"{whole:.2f} ms a step, of which {in_jax:.2f} inside JAX's calls"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["jax", "torch"])
    parser.add_argument("--model", default=servers.DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as cache:
        theirs = transformers_rate(args.model, args.dtype)  # Also downloads the model.
        command = [*servers.arriero_command(args.model), f"--backend={args.backend}"]
        command += [f"--dtype={args.dtype}", f"--cache-dir={cache}"]
        command.append("--speculate=0")  # Random prompts get answers that repeat themselves.
        with servers.running(command) as cold:
            pass
        with servers.running(command) as server:
            theirs([([1000], 8)])
            asyncio.run(served_rate(server.url, [([1000], 8)]))
            for _ in range(args.rounds):
                for name, lengths in WORKLOADS.items():
                    batch = batch_of(lengths, chance)
                    rates["Arriero", name].append(asyncio.run(served_rate(server.url, batch)))
                    rates["transformers", name].append(theirs(batch))
            peak = server.megabytes("VmHWM")
    print(f"| Tokens/s | {' | '.join(WORKLOADS)} |\n|---|---|---|---|")
    for who in ("Arriero", "transformers"):
        print(f"| {who} | {' | '.join(spread(rates[who, name]) for name in WORKLOADS)} |")
    print(f"\nReady after {cold.start_seconds:.1f} s cold, and {server.start_seconds:.1f} s warm.")
    print(f"Peak memory: {peak:.0f} MB.")
    if args.backend == "jax":
        print(f"Host work at batch 8: {host_work()}.")


if __name__ == "__main__":
    main()
