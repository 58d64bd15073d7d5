"""Measures the gateway over loopback, in front of three real replicas of the 135M model."""

import asyncio
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp

from arriero.client.connection import Connection, Json, connect
from arriero.client.load import run_workload
from arriero.client.workloads import WORKLOADS, Workload
from benchmarks import servers
from benchmarks.figures import spread, table

REPLICAS, STREAMS = 3, 1024
_TURNS = 7  # One turn's figure drifts with the machine's speed, and with how keys hash.
_PAIRS = 500


class AtRandom:
    """Picks a replica at random, as a plain Service does for each new connection."""

    def __init__(self, connections: list[Connection]) -> None:
        self._connections, self._chance = connections, random.Random(0)

    def chat(self, body: Json) -> Iterator[Json]:
        return self._chance.choice(self._connections).chat(body)


def computed_tokens(server: Any, workload: Workload, seed: str) -> float:
    report = run_workload(server, workload, seed).report()
    if report["failed"]:
        sys.exit(f"A request failed: {report['first_error']}")
    return float(report["prompt_tokens"] - report["cached_tokens"])


def routing(gateway: str, replicas: list[str]) -> None:
    rows = []
    with contextlib.ExitStack() as stack:
        ours, *direct = (stack.enter_context(connect(u, None, None)) for u in (gateway, *replicas))
        routers = {"gateway": ours, "random": AtRandom(direct)}
        for questions in (4, 8):
            workload = replace(WORKLOADS["conversations"], turns=questions)
            counts = [
                [computed_tokens(router, workload, f"{name}{questions}{n}") for n in range(_TURNS)]
                for name, router in routers.items()
            ]
            ratio = statistics.median(counts[0]) / statistics.median(counts[1])
            rows.append([f"{questions} turns", *map(spread, counts), f"{ratio:.2f}"])
    print(table(("Prompt tokens computed", "Gateway", "Random", "Ratio"), rows), end="\n\n")


async def median_ms(session: aiohttp.ClientSession, urls: list[str], stream: bool) -> list[float]:
    """Each URL's median latency for a one-token answer, whose prompt every replica has cached."""
    body = {"prompt": "Once upon a time", "max_tokens": 1, "stream": stream}
    times: dict[str, list[float]] = {url: [] for url in urls}
    for url in urls * _PAIRS:
        started = time.perf_counter()
        async with session.post(f"{url}/v1/completions", json=body) as response:
            await response.read()
        times[url].append(1000 * (time.perf_counter() - started))
    return [statistics.median(times[url]) for url in urls]


async def latency(gateway: str, replica: str) -> None:
    rows = []
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for stream in (True, False):
            urls = [gateway, replica]
            turns = [await median_ms(session, urls, stream) for _ in range(_TURNS)]
            through, direct = (list(column) for column in zip(*turns, strict=True))
            added = [ours - theirs for ours, theirs in turns]
            cells = (spread(ms, 2) for ms in (through, direct, added))
            rows.append(["Streamed" if stream else "Whole", *cells])
    print(table(("Median ms", "Gateway", "Direct", "Added"), rows), end="\n\n")


async def many_streams(gateway: servers.Running) -> None:
    spans: list[tuple[float, float]] = []

    async def one(session: aiohttp.ClientSession, number: int) -> None:
        body = {"prompt": f"{number}.", "max_tokens": 16, "ignore_eos": True, "stream": True}
        async with session.post(f"{gateway.url}/v1/completions", json=body) as response:
            opened = time.monotonic()
            if b'"finish_reason":"length"' not in (text := await response.read()):
                sys.exit(f"A stream ended in {text[-300:]!r}")
            spans.append((opened, time.monotonic()))

    idle, connector = gateway.megabytes("VmRSS"), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        await asyncio.gather(*(one(session, number) for number in range(STREAMS)))
    at_once = max(sum(start <= at <= end for start, end in spans) for at, _ in spans)
    row = [str(at_once), f"{idle:.0f}", f"{gateway.megabytes('VmHWM'):.0f}"]
    print(table(("Streams open at once", "MB before", "Peak MB"), [row]))


def main() -> None:
    serve = servers.arriero_command(servers.gguf_of(servers.DEFAULT_MODEL, "Q8_0"))
    serve += ["--n-threads=1", "--max-batch-size=256", f"--max-concurrent-requests={STREAMS}"]
    serve += ["--max-batch-total-tokens=16384"]
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(servers.running(serve)).url for _ in range(REPLICAS)]
        command = [str(Path(sys.executable).with_name("arriero-gateway"))]
        gateway = stack.enter_context(
            servers.running([*command, *(f"--upstream={url}" for url in replicas)])
        )
        routing(gateway.url, replicas)
        asyncio.run(latency(gateway.url, replicas[0]))
        asyncio.run(many_streams(gateway))


if __name__ == "__main__":
    main()
