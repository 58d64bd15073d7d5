"""Runs the JAX backend and transformers' `generate` in turns, in float32 unless told."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable

import httpx2

from benchmarks import servers
from benchmarks.versus_llama_server import spread

PROMPT_TOKENS, OUTPUT_TOKENS = 32, 64
CLIENTS = (1, 8)


def prompts(clients: int, seed: int) -> list[list[int]]:
    firsts = (1000 + (seed * max(CLIENTS) + client) * PROMPT_TOKENS for client in range(clients))
    return [list(range(first, first + PROMPT_TOKENS)) for first in firsts]


def transformers_rate(model: str, dtype: str) -> Callable[[list[list[int]]], float]:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, device_map=device
    )

    def rate(batch: list[list[int]]) -> float:
        tokens, started = torch.tensor(batch, device=device), time.perf_counter()
        lengths = {"min_new_tokens": OUTPUT_TOKENS, "max_new_tokens": OUTPUT_TOKENS}
        loaded.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths)
        return len(batch) * OUTPUT_TOKENS / (time.perf_counter() - started)

    return rate


async def served_rate(url: str, batch: list[list[int]]) -> float:
    body = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    async with httpx2.AsyncClient(base_url=url, timeout=600) as http:
        started = time.perf_counter()
        posts = (http.post("/v1/completions", json=body | {"prompt": each}) for each in batch)
        replies = [reply.raise_for_status().json() for reply in await asyncio.gather(*posts)]
        seconds = time.perf_counter() - started
    return float(sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds)


def host_work() -> str:
    program = [sys.executable, "-m", "benchmarks.host_work"]
    whole, in_jax = map(float, subprocess.check_output(program).split())
    return f"{whole:.2f} ms a step, of which {in_jax:.2f} inside JAX's calls"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rates: dict[tuple[str, int], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as cache:
        theirs = transformers_rate(args.model, args.dtype)  # Also downloads the model.
        command = [*servers.arriero_command(args.model), "--backend=jax", f"--dtype={args.dtype}"]
        command.append(f"--cache-dir={cache}")
        with servers.running(command) as cold:
            pass
        with servers.running(command) as server:
            theirs([[1000]])
            asyncio.run(served_rate(server.url, [[1000]]))
            for number in range(args.rounds):
                for clients in CLIENTS:
                    batch = prompts(clients, seed=2 * number + (clients > 1))
                    rates["Arriero", clients].append(asyncio.run(served_rate(server.url, batch)))
                    rates["transformers", clients].append(theirs(batch))
            peak = server.megabytes("VmHWM")
    print(
        f"| | {' | '.join(f'Tokens/s, {clients} at once' for clients in CLIENTS)} |\n|---|---|---|"
    )
    for name in ("Arriero", "transformers"):
        print(f"| {name} | {' | '.join(spread(rates[name, clients]) for clients in CLIENTS)} |")
    print(f"\nReady after {cold.start_seconds:.1f} s cold, and {server.start_seconds:.1f} s warm.")
    print(f"Peak memory: {peak:.0f} MB. Host work at batch 8: {host_work()}.")


if __name__ == "__main__":
    main()
