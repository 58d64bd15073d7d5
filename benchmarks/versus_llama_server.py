"""Runs Arriero and llama-server in turns on one GGUF file, and prints a Markdown table."""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
import time
from collections import defaultdict, deque

import httpx2

from benchmarks import servers
from benchmarks.peer import llama_server
from benchmarks.workload import chat_request

PROMPT_WORDS = 32
OUTPUT_TOKENS = 128
# By the number of clients. Many short turns, as a shared machine's speed drifts by the minute.
TURNS = {1: 15, 8: 5}


async def output_rate(url: str, clients: int, first_seed: int) -> float:
    """Output tokens per second, as the server counts them, with the time for prompts included."""

    async def client(http: httpx2.AsyncClient, number: int) -> int:
        body = chat_request(first_seed + number, PROMPT_WORDS, OUTPUT_TOKENS)
        reply = await http.post("/v1/chat/completions", json=body)
        last_event = reply.raise_for_status().text.split("data: ")[-2]
        return int(json.loads(last_event)["usage"]["completion_tokens"])

    async with httpx2.AsyncClient(base_url=url, timeout=600) as http:
        started = time.perf_counter()
        total = sum(await asyncio.gather(*(client(http, number) for number in range(clients))))
        seconds = time.perf_counter() - started
    if total != clients * OUTPUT_TOKENS:
        sys.exit(f"{url} generated {total} tokens, which is not what was asked for.")
    return total / seconds


def spread(values: list[float]) -> str:
    digits = 1 if max(values) >= 2 else 2
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="a checkpoint or GGUF file")
    parser.add_argument("--quantize", default="Q8_0")
    args = parser.parse_args()

    gguf = servers.gguf_of(args.model, args.quantize)
    peer = [str(llama_server()), "--model", gguf]
    commands = {
        "Arriero": servers.arriero_command(gguf),
        "llama-server": peer,
        "llama-server `-np 8`": [*peer, "-np", "8"],
    }
    rates: dict[tuple[str, int], list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:  # An idle server takes no processor time.
        up = {name: stack.enter_context(servers.running(line)) for name, line in commands.items()}
        order = deque(up)
        for server in up.values():
            asyncio.run(output_rate(server.url, 1, first_seed=0))
        for clients, turns in TURNS.items():
            for turn in range(turns):
                order.rotate()
                for name in order:
                    rate = asyncio.run(
                        output_rate(up[name].url, clients, 1000 * clients + 10 * turn)
                    )
                    rates[name, clients].append(rate)
                    print(f"{name}, {clients} at once: {rate:.1f}", file=sys.stderr)

        print("| Server | Tokens/s, 1 client | 8 clients | Peak memory, MB | Ready after, s |")
        print("|---|---|---|---|---|")
        for name, server in up.items():
            cells = [name, *(spread(rates[name, clients]) for clients in TURNS)]
            cells += [f"{server.megabytes('VmHWM'):.0f}", f"{server.start_seconds:.1f}"]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
