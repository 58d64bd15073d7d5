"""Times what Arriero adds around the model, and compares it with llama-cpp-python's server."""

import re
import statistics
import sys
import tempfile
import time
import timeit

import grpc
import httpx2
import numpy as np

from arriero.api.shard.proto import generate_v3_pb2 as shard
from arriero.backends import host
from arriero.backends.contract import Capacity, Chunk, Sampling
from arriero.backends.native import library
from arriero.backends.native.backend import NativeBackend
from arriero.backends.native.program import Program
from arriero.backends.native.runner import Runner
from arriero.backends.scripted import ScriptedBackend
from arriero.client.workloads import WORKLOADS
from arriero.engine.prompt import Prompt
from arriero.engine.scheduler import Scheduler
from arriero.engine.sequence import SequenceState
from arriero.engine.spec_decode.draft_budget import MAX_DRAFTS
from benchmarks import servers
from benchmarks.figures import spread, table
from benchmarks.turns import in_turns

_STEPS = 200
_SAMPLING = {
    "greedy": Sampling(),
    "top-k, top-p and min-p": Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
    "top-p alone": Sampling(temperature=0.6, top_p=0.9),
    "no filter": Sampling(temperature=1),
}


def scheduling_ms(sequences: int) -> list[float]:
    """The scheduler's time for each of several steps in which all `sequences` decode."""
    backend = ScriptedBackend(lambda _: 0, 1, Capacity(sequences, 1024, 1 << 30, 4096, 4096))
    scheduler = Scheduler[SequenceState](backend, MAX_DRAFTS)
    for number in range(sequences):
        scheduler.add(SequenceState(Prompt([number]), max_length=1024))
    times = []
    for _ in range(_STEPS + 1):
        started = time.perf_counter()
        plan = scheduler.schedule()
        times.append(1000 * (time.perf_counter() - started))
        for work in plan:
            scheduler.kv_cache.lengths[work.slot] = work.end
            work.sequence.tokens.append(0)
    return times[1:]  # The first step admits the sequences.


def sampling_ms(sampling: Sampling) -> list[float]:
    """The native backend's time for a step that only samples, from Llama 3's vocabulary."""
    program = Program(1, 1)
    program.sample(program.tensor(128256))
    program.logits[:] = np.random.default_rng(0).normal(0, 3, program.logits.shape)
    runner = Runner(program, next(iter(library.usable_kernels().values())), 1)
    backend = NativeBackend(runner, Capacity(1, 16, 16, 1, 1, 16), "F32")
    step = [Chunk(0, [0], 0, 1, 1, sampling, draw=True)]
    return [1000 * each for each in timeit.repeat(lambda: backend.step(step), number=1, repeat=200)]


def decode_overhead_ms(gguf: str) -> float:
    """The latency of a Decode call at its client, minus the time in the backend."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*servers.arriero_command(gguf), f"--uds-path={folder}/s"]
        with servers.running(command) as server, grpc.insecure_channel(f"unix://{folder}/s-0") as c:
            path = "/generate.v3.TextGenerationService"
            prefill = c.unary_unary(
                f"{path}/Prefill",
                shard.PrefillRequest.SerializeToString,
                shard.PrefillResponse.FromString,
            )
            decode = c.unary_unary(
                f"{path}/Decode",
                shard.DecodeRequest.SerializeToString,
                shard.DecodeResponse.FromString,
            )
            stop = shard.StoppingCriteriaParameters(max_new_tokens=999, ignore_eos_token=True)
            request = shard.Request(inputs="Once upon a time", stopping_parameters=stop)
            batch = prefill(shard.PrefillRequest(batch=shard.Batch(requests=[request]))).batch
            started = time.perf_counter()
            for _ in range(_STEPS):
                batch = decode(shard.DecodeRequest(batches=[batch])).batch
            seconds = time.perf_counter() - started
            metrics = httpx2.get(f"{server.url}/metrics").text
    [in_backend] = re.findall(r'forward_duration_sum{method="decode"} (\S+)', metrics)
    return 1000 * (seconds - float(in_backend)) / _STEPS


def start_seconds(model: str) -> float:
    with servers.running(servers.arriero_command(model)) as server:
        return server.start_seconds


def main() -> None:
    gguf = servers.gguf_of(servers.DEFAULT_MODEL, "Q8_0")
    rows = [
        (f"Scheduling {count} sequences, ms", f"{statistics.median(scheduling_ms(count)):.2f}")
        for count in (64, 256, 1024)
    ]
    rows += [(f"Sampling, {name}, ms", spread(sampling_ms(s), 2)) for name, s in _SAMPLING.items()]
    added = [decode_overhead_ms(gguf) for _ in range(3)]
    rows.append(("A gRPC Decode beyond the backend's step, ms", spread(added)))
    for name, model in (("a GGUF file", gguf), ("a cached Hub model", servers.DEFAULT_MODEL)):
        starts = [start_seconds(model) for _ in range(6)]
        rows.append((f"From start to ready with {name}, s", spread(starts[1:])))
    theirs = [sys.executable, "-m", "llama_cpp.server", "--model", gguf, "--host", "127.0.0.1"]
    theirs += ["--interrupt_requests", "false"]  # Or each request would end the one before.
    theirs += ["--n_threads", str(host.compute_threads())]  # Its default is half as many.
    commands = {"Arriero": servers.arriero_command(gguf), "llama-cpp-python's server": theirs}
    for name, result in in_turns(commands, WORKLOADS["distinct"], 3).items():
        rows.append((f"Tokens/s on `distinct`: {name}", spread(result.output)))
    print(table(("What", "Median (range)"), rows))


if __name__ == "__main__":
    main()
