"""Mixes ordinary clients with troublesome ones on one server, limited to its estimated memory."""

import argparse
import asyncio
import contextlib
import itertools
import math
import multiprocessing
import random
import re
import statistics
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import httpx2

from arriero.client.workloads import story
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.net.files import raise_file_limit
from arriero.planning.hardware import Hardware
from arriero.planning.memory import whole_granules
from arriero.planning.options import PlanOptions
from arriero.planning.plan import make_plan
from arriero.units import MIB
from arriero_operator.placement.planning import USUAL_CONTEXT
from arriero_operator.placement.sizing import CONTEXTS
from benchmarks import figures, servers
from benchmarks.soak_clients import ANSWER_SECONDS, KINDS, Kind, Target
from benchmarks.soak_limit import memory_limit
from benchmarks.soak_probes import time_probes

_HANG_UP_SHARE = 0.2
_PROBE_SECONDS = 1
_LEAST_PER_CLIENT_MINUTE = 1  # The fewest ordinary requests that must be served.
_LEAST_SHARE_SERVED = 0.25  # Of ordinary attempts. A refused client retries each second.
_FLAT_MEGABYTES = 10  # How far final memory may exceed the peak of the run's first half.
_SAMPLES = 10
_USUAL_FILE_LIMIT = ["sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "sh"]
_ORDINARY = "ordinary"


@dataclass
class SoakResults:
    endings: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    answers: list[float] = field(default_factory=list)
    megabytes: list[float] = field(default_factory=list)
    peak_megabytes: float = 0
    probes: dict[str, list[float]] = field(default_factory=dict)
    held: dict[str, float] = field(default_factory=dict)


async def one_request(http: httpx2.AsyncClient, seed: int, hangs_up: bool) -> str:
    chance = random.Random(seed)
    body = {
        "messages": [{"role": "user", "content": story(chance, chance.randint(2, 64))}],
        "max_tokens": chance.randint(4, 32),
        "ignore_eos": True,
        "stream": chance.random() < 0.5,
        "stream_options": {"include_usage": True},
    }
    try:
        # Hang-ups land on requests that are queued, in prefill and in decode.
        async with asyncio.timeout(chance.uniform(0, 4) if hangs_up else ANSWER_SECONDS):
            reply = await http.post("/v1/chat/completions", json=body)
    except TimeoutError:
        return "hung up" if hangs_up else "no answer"
    except httpx2.TransportError as error:
        return type(error).__name__
    broken = reply.status_code == 200 and '"usage":{' not in reply.text
    return "broken reply" if broken else str(reply.status_code)


async def soak(
    server: servers.Running, target: Target, clients: int, seconds: float
) -> SoakResults:
    results, seeds, deadline = SoakResults(), itertools.count(), time.monotonic() + seconds

    async def ordinary(http: httpx2.AsyncClient, hangs_up: bool) -> None:
        while time.monotonic() < deadline:
            began = time.monotonic()
            ending = await one_request(http, next(seeds), hangs_up)
            if ending == "200" and not hangs_up:
                results.answers.append(time.monotonic() - began)
            results.endings["hanging up" if hangs_up else _ORDINARY][ending] += 1
            await asyncio.sleep(0 if ending in ("200", "hung up") else 1)  # As Retry-After says.

    async def troublesome(kind: Kind) -> None:
        endings = results.endings[kind.act.__name__]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(target.chance.uniform(0, min(seconds / 3, 20)))
                while True:
                    try:
                        endings.update(await kind.act(target))
                    except ConnectionError as error:
                        endings[type(error).__name__] += 1
                    await asyncio.sleep(kind.pause_seconds * target.chance.uniform(0.5, 1.5))

    async def watch() -> None:
        while len(results.megabytes) < _SAMPLES and server.process.poll() is None:
            results.megabytes.append(server.megabytes("VmRSS"))
            results.peak_megabytes = server.megabytes("VmHWM")
            await asyncio.sleep(seconds / (_SAMPLES - 1))

    limits, loop = httpx2.Limits(max_connections=None), asyncio.get_running_loop()
    async with httpx2.AsyncClient(base_url=server.url, timeout=None, limits=limits) as http:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as prober:
            probes = loop.run_in_executor(prober, time_probes, target.port, seconds)
            await asyncio.gather(
                watch(),
                *(ordinary(http, n < clients * _HANG_UP_SHARE) for n in range(clients)),
                *map(troublesome, KINDS),
            )
            results.probes = await probes
        await asyncio.sleep(5)  # Lets the step that was running at the last hang-up finish.
        if server.process.poll() is None:
            results.peak_megabytes = server.megabytes("VmHWM")
            metrics = (await http.get("/metrics")).text
            for name in ("tgi_batch_current_max_tokens", "arriero_request_memory_bytes"):
                results.held[name] = float(re.findall(rf"^{name} (\S+)", metrics, re.M)[0])
    return results


def report(results: SoakResults, limit: int) -> None:
    rows = [
        (name.replace("_", " "), ", ".join(f"{n:,} {how}" for how, n in sorted(endings.items())))
        for name, endings in results.endings.items()
    ]
    print(figures.table(("Clients", "Endings"), rows))
    for path, times in (results.probes | {"Answers": results.answers or [math.inf]}).items():
        middle = statistics.median(times)
        print(f"{path}: {len(times)} timed, median {middle:.3f} s, slowest {max(times):.3f} s")
    print("Memory, MB:", " ".join(f"{value:.0f}" for value in results.megabytes))
    print(f"Peak {results.peak_megabytes:.0f} MB, of a computed need of {limit / 1e6:.0f} MB")


def faults(results: SoakResults, limit: int, clients: int, seconds: float) -> list[str]:
    right = {kind.act.__name__: kind.right for kind in KINDS}
    right |= {_ORDINARY: {"200", "429"}, "hanging up": {"200", "429", "hung up"}}
    problems = [
        f"{name} ended in {', '.join(sorted(wrong))}"
        for name, endings in results.endings.items()
        if (wrong := endings.keys() - right[name])
    ]
    ordinary = results.endings[_ORDINARY]
    least = max(
        _LEAST_PER_CLIENT_MINUTE * clients * seconds / 60, _LEAST_SHARE_SERVED * ordinary.total()
    )
    if ordinary["200"] < least:
        problems.append(f"{ordinary['200']} ordinary requests were served, and {least:.0f} must be")
    for path, times in results.probes.items():
        if max(times) > _PROBE_SECONDS:
            problems.append(f"{path} took {max(times):.2f} s")
    if results.peak_megabytes * 1e6 > limit:
        problems.append("memory went over the computed need")
    half = _SAMPLES // 2
    if len(results.megabytes) == _SAMPLES:
        growth = min(results.megabytes[-2:]) - max(results.megabytes[: half + 1])
        if growth >= _FLAT_MEGABYTES:
            problems.append(f"memory grew by {growth:.0f} MB in the second half")
    return problems + [f"{name} is {n:.0f} at the end" for name, n in results.held.items() if n]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, default=20, help="ordinary; a fifth hang up")
    parser.add_argument("--seconds", type=float, default=300)
    args = parser.parse_args()
    raise_file_limit()

    gguf, grpc_port = servers.gguf_of(args.model, "Q8_0"), servers.free_port()
    facts = open_checkpoint(gguf, Cache()).facts
    context = min(USUAL_CONTEXT, facts.context_length)
    kv_tokens = whole_granules(CONTEXTS * context)
    need = make_plan(facts, Hardware("cpu"), PlanOptions()).needs.total(kv_tokens)
    limit = math.ceil(need / MIB) * MIB  # A cgroup would round it down to whole pages.
    command = [
        *_USUAL_FILE_LIMIT,
        *(servers.ARRIERO, "serve", gguf, f"--grpc-port={grpc_port}"),
        # As the operator starts it.
        *(f"--max-total-tokens={context}", f"--max-batch-total-tokens={kv_tokens}"),
        "--host-cache-tokens=0",
        "--disable-mmap",  # Or the weights' pages may be charged to whoever read them first.
    ]
    with memory_limit(limit) as cgroup:
        if cgroup is None:
            print("No cgroup can be made here, so the peak is only compared with the need.")
        with servers.running(cgroup.around(command) if cgroup else command) as server:
            port = int(server.url.rpartition(":")[2])
            target = Target(port, grpc_port, context, random.Random(0))
            results = asyncio.run(soak(server, target, args.clients, args.seconds))
            problems = faults(results, limit, args.clients, args.seconds)
            if (code := server.process.poll()) is not None:
                problems.insert(0, f"the server ended with {code}; -9 is a kill for memory")
            server.log.seek(0)
            if trace := re.search(r"Traceback.*\n(?: .*\n)*.*", server.log.read()):
                problems.append(f"the server logged\n{trace[0]}")
    report(results, limit)
    print("\n".join(f"Failed: {problem}" for problem in problems) or "Passed")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
