"""Checks and times the torch backend on a GPU, beside transformers' `generate`. Downloads nothing.

The model has Llama 3.1 8B's shape and random weights. `--toy` shrinks it, to try this on a CPU.
"""

import argparse
import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from arriero.backends import hardware, host
from arriero.backends.torch.devices.start import start_torch
from arriero.engine.engine import Engine
from arriero.engine.request import Request, Update
from arriero.errors import ArrieroError
from arriero.model.tokenizer.base import Tokenizer
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan

LLAMA31_8B = {"layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA31_8B |= {"heads": 32, "kv_heads": 8, "head_dim": 128}
TOY = LLAMA31_8B | {"layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 4096}
TOY |= {"head_dim": 2}


class Letters:
    """A stand-in vocabulary for a model with random weights."""

    special_ids = ()

    def piece(self, token: int) -> bytes:
        return bytes([ord("a") + token % 26])

    def encode(self, text: str) -> list[int]:
        return [ord(letter) - ord("a") for letter in text]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return [(at, at + 1) for at in range(len(text))]


def random_llama(shape: dict[str, Any], weight_type: str, target: Any) -> tuple[Any, ModelFacts]:
    import torch
    import transformers

    names = {"layers": "num_hidden_layers", "heads": "num_attention_heads"}
    names |= {"kv_heads": "num_key_value_heads"}
    settings = {names.get(key, key): value for key, value in shape.items()}
    config = transformers.AutoConfig.for_model("llama", max_position_embeddings=8192, **settings)
    dtype = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}[weight_type]
    torch.manual_seed(0)
    with target:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    count = model.num_parameters()
    stored = count, weight_type, count * dtype.itemsize
    facts = ModelFacts(
        "safetensors", "llama", None, *stored, **shape, context_length=8192, rope_scaling="none"
    )
    return model.eval().requires_grad_(False), facts


def seconds(work: Callable[[], Any]) -> float:
    """The best time of three runs, after a warm-up. `work` must wait for the device."""
    work()
    best = math.inf
    for _ in range(3):
        started = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - started)
    return best


def bandwidth(target: Any, size: int) -> float:
    """Memory bandwidth in bytes per second, read plus written, measured by a plain copy."""
    import torch

    first, second = torch.zeros(2, size // 4, device=target)
    return 20 * size / seconds(lambda: [second.copy_(first) for _ in range(10)][-1][0].item())


async def complete(engine: Engine, prompts: list[list[int]], tokens: int) -> None:
    updates: asyncio.Queue[Update] = asyncio.Queue()
    engine.submit([Request(p, tokens, ignore_eos=True) for p in prompts], updates.put_nowait)
    while engine.in_flight or not updates.empty():
        if error := (await updates.get()).error:
            raise error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    toy = parser.parse_args().toy
    gpu = hardware.find_gpus()
    on_gpu = gpu is not None
    if not (on_gpu or toy):
        sys.exit("No NVIDIA GPU can be opened here.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("arriero").setLevel(logging.DEBUG)  # Shows the self-check's result.
    device = start_torch("torch", "gpu" if on_gpu else "cpu", host.compute_threads())

    import torch

    from arriero.backends.torch import loader

    many, length = (4, 8) if toy else (128, 256)
    peak = bandwidth(device.target, 1 << (20 if toy else 30))
    weight_type = "F32" if gpu is None else "BF16" if gpu.bfloat16 else "F16"
    available = device.free_memory()
    model, facts = random_llama(TOY if toy else LLAMA31_8B, weight_type, device.target)

    def prompts(streams: int) -> Any:  # New each time, so that no prefix is in the cache.
        return torch.randint(facts.vocab_size, (streams, length))

    def generate(streams: int) -> None:
        ids = prompts(streams).to(device.target)
        lengths = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
        model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths).cpu()

    theirs = [n * length / seconds(lambda n=n: generate(n)) for n in (1, many)]  # type: ignore[misc]
    device.free_memory()  # Releases the memory that torch's allocator cached.
    options = PlanOptions("torch", weight_type, limits=RequestedLimits(context_tokens=2 * length))
    backend = loader.serve(
        model, make_plan(facts, Hardware(device.kind), options), device, available
    )
    text = Tokenizer(
        Letters(), size=facts.vocab_size, bos_id=None, adds_bos=False, eos_id=None, end_ids=()
    )
    engine = Engine(backend, text)

    async def rates() -> list[float]:
        loop = asyncio.get_running_loop()

        def rate(streams: int) -> float:
            def once() -> None:
                work = complete(engine, prompts(streams).tolist(), length)
                asyncio.run_coroutine_threadsafe(work, loop).result()

            return streams * length / seconds(once)

        async with engine.running():
            return [await asyncio.to_thread(rate, streams) for streams in (1, many)]

    ours = asyncio.run(rates())
    # A step reads every weight but the embedding's.
    read = facts.weight_bytes * (1 - facts.vocab_size * facts.hidden_size / facts.parameters)
    print(f"{device.name}, {weight_type}, {peak / 1e9:,.0f} GB/s in a copy.")
    print(f"The paged model agrees with the plain one. Streams have {length} tokens in and out.\n")
    print(f"| | Tokens/s, 1 stream | Share of the bandwidth | {many} streams |\n|---|---|---|---|")
    for name, (one, together) in (("Arriero", ours), ("transformers", theirs)):
        print(f"| {name} | {one:,.1f} | {one * read / peak:.0%} | {together:,.0f} |")


if __name__ == "__main__":
    try:
        main()
    except ArrieroError as error:
        sys.exit(str(error))
