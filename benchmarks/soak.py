"""Loads one server on loopback with clients that hang up at random, and checks what is left."""

import argparse
import asyncio
import contextlib
import itertools
import random
import re
import sys
import time
from collections import Counter

import httpx2

from arriero.client.workloads import story
from benchmarks import servers

_HANG_UP_SHARE = 0.2
_FLAT_MEGABYTES = 10  # The most that memory may grow over the second half.
_SAMPLES = 10


async def one_request(http: httpx2.AsyncClient, seed: int, hangs_up: bool) -> str:
    chance = random.Random(seed)
    body = {
        "messages": [{"role": "user", "content": story(chance, chance.randint(2, 64))}],
        "max_tokens": chance.randint(4, 96),
        "ignore_eos": True,
        "stream": chance.random() < 0.5,
        "stream_options": {"include_usage": True},
    }
    with contextlib.suppress(TimeoutError):
        # Short enough to strike requests that wait, that prefill and that decode.
        async with asyncio.timeout(chance.uniform(0, 4) if hangs_up else None):
            reply = await http.post("/v1/chat/completions", json=body)
            whole = not body["stream"] or '"usage":{' in reply.text
            return f"status {reply.status_code}" if whole else "broken stream"
    return "hung up"


async def soak(server: servers.Running, clients: int, seconds: float) -> bool:
    outcomes: Counter[str] = Counter()
    memory = []
    seeds, deadline = itertools.count(), time.monotonic() + seconds

    async def client(http: httpx2.AsyncClient, number: int) -> None:
        while time.monotonic() < deadline:
            outcome = await one_request(http, next(seeds), number < clients * _HANG_UP_SHARE)
            outcomes[outcome] += 1

    async def watch() -> None:
        for _ in range(_SAMPLES):
            await asyncio.sleep(seconds / _SAMPLES)
            memory.append(server.megabytes("VmRSS"))

    limits = httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(base_url=server.url, timeout=600, limits=limits) as http:
        await asyncio.gather(watch(), *(client(http, number) for number in range(clients)))
        await asyncio.sleep(5)  # The step that was running at the last hang-up.
        metrics = (await http.get("/metrics")).text
    held = float(re.findall(r"^tgi_batch_current_max_tokens (\S+)", metrics, re.M)[0])
    growth = memory[-1] - memory[_SAMPLES // 2 - 1]

    print("Requests:", ", ".join(f"{count} {name}" for name, count in sorted(outcomes.items())))
    print(f"KV held at the end: {held:.0f} tokens")
    print("Memory at each tenth, MB:", " ".join(f"{value:.0f}" for value in memory))
    return outcomes.keys() == {"status 200", "hung up"} and not held and growth < _FLAT_MEGABYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    args = parser.parse_args()
    with servers.running(servers.arriero_command(servers.gguf_of(args.model, "Q8_0"))) as server:
        passed = asyncio.run(soak(server, args.clients, args.seconds))
    print("Passed" if passed else "Failed")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
