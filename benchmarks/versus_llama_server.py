"""Runs Arriero and llama-server in turns on one GGUF file, and prints a Markdown table."""

import argparse
import asyncio
import json
import statistics
import sys
import time
from collections import defaultdict

import httpx2

from benchmarks import servers
from benchmarks.peer import llama_server
from benchmarks.workload import chat_request

PROMPT_WORDS = 32
OUTPUT_TOKENS = 128
REQUESTS_PER_CLIENT = {1: 5, 8: 2}  # By the number of clients.


async def output_rate(url: str, clients: int, requests: int, first_seed: int) -> float:
    """Output tokens per second, as the server counts them, with the time for prompts included."""

    async def client(http: httpx2.AsyncClient, number: int) -> int:
        tokens = 0
        for index in range(requests):
            body = chat_request(first_seed + number * requests + index, PROMPT_WORDS, OUTPUT_TOKENS)
            reply = await http.post("/v1/chat/completions", json=body)
            last_event = reply.raise_for_status().text.split("data: ")[-2]
            tokens += json.loads(last_event)["usage"]["completion_tokens"]
        return tokens

    async with httpx2.AsyncClient(base_url=url, timeout=600) as http:
        started = time.perf_counter()
        total = sum(await asyncio.gather(*(client(http, number) for number in range(clients))))
        seconds = time.perf_counter() - started
    if total != clients * requests * OUTPUT_TOKENS:
        sys.exit(f"{url} generated {total} tokens, which is not what was asked for.")
    return total / seconds


def spread(values: list[float]) -> str:
    digits = 0 if max(values) >= 20 else 2
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="a checkpoint or GGUF file")
    parser.add_argument("--quantize", default="Q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    gguf = servers.gguf_of(args.model, args.quantize)
    peer = [str(llama_server()), "--model", gguf]
    commands = {
        "Arriero": servers.arriero_command(gguf),
        "llama-server": peer,
        "llama-server `-np 8`": [*peer, "-np", "8"],
    }
    results: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in commands}
    names = list(commands)
    for number in range(args.rounds):
        # The order rotates, so that a slow spell of the machine does not favour anyone.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            row = results[name]
            with servers.running(commands[name]) as server:
                asyncio.run(output_rate(server.url, 1, 1, first_seed=0))
                for clients, requests in REQUESTS_PER_CLIENT.items():
                    seed = 1000 * number + 100 * clients
                    rate = asyncio.run(output_rate(server.url, clients, requests, seed))
                    row[f"Tokens/s, {clients} client{'s' * (clients > 1)}"].append(rate)
                row["Peak memory, MB"].append(server.megabytes("VmHWM"))
                row["Ready after, s"].append(server.start_seconds)
            print(name, *(f"{values[-1]:.1f}" for values in row.values()), file=sys.stderr)

    columns = list(results["Arriero"])
    print(f"| Server | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in results.items():
        print(f"| {name} | {' | '.join(spread(row[column]) for column in columns)} |")


if __name__ == "__main__":
    main()
