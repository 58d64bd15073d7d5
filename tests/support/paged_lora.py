"""Holds a paged backend's adapters to an oracle: in one batch, and while they come and go."""

import asyncio
import copy

import numpy as np
import torch

from arriero.backends.contract import Chunk
from arriero.engine.engine import Engine
from arriero.engine.request import Request
from arriero.model.adapters.adapter import LoraModule
from arriero.model.cache import Cache
from arriero.model.checkpoint import load_tokenizer, open_checkpoint
from tests.support.adapters import THREE, PeftOracle, load_adapter, make_adapter, make_three
from tests.support.checkpoints import TOKENS
from tests.support.numerics import TOP
from tests.support.oracle import Oracle

RANKS = 27
"""What narrow, mixed and wide take. Late then needs the rows of the first and of the last."""
_RANKS = {"narrow": 3, "mixed": 8, "wide": 16, "late": 19}


def peft_adapters(folder, base, strength=0.3):
    """The four adapters by name, and PEFT with them."""
    folders = make_three(folder, base, strength)
    late = {"r": _RANKS["late"], "target_modules": ["o_proj", "up_proj"]}
    folders["late"] = make_adapter(folder / "late", base, 4, strength, **late)
    adapters = {name: load_adapter(each, base, folder / "cache") for name, each in folders.items()}
    return adapters, PeftOracle(base, folders)


class SeededAdapter:
    """An `Adapter` that needs no PEFT. `shapes` has each module's outputs and inputs."""

    def __init__(self, rank, shapes):
        self.rank = rank
        self.modules = [LoraModule(name, rank, i, o) for name, (o, i) in shapes.items()]

    def read(self, module):
        random = np.random.default_rng([self.rank, *module.name.encode()])
        a = random.normal(0, module.inputs**-0.5, (self.rank, module.inputs))
        b = random.normal(0, 0.3 * self.rank**-0.5, (module.outputs, self.rank))
        return a.astype(np.float32).data, b.astype(np.float32).data


class MergedOracle:
    """transformers with each of four adapters merged into the weights, for where PEFT is absent."""

    def __init__(self, base):
        plain = Oracle(base)
        weights = {name.removesuffix(".weight"): w for name, w in plain.model.named_parameters()}
        names = [name for name in weights if name.endswith("_proj") and "expert" not in name]
        self.adapters, self._oracles = {}, {None: plain}
        for (name, rank), own in zip(
            _RANKS.items(), (names[::3], names[1:], names, names[::2]), strict=True
        ):
            adapter = self.adapters[name] = SeededAdapter(rank, {n: weights[n].shape for n in own})
            merged = self._oracles[name] = copy.copy(plain)
            merged.model = copy.deepcopy(plain.model)
            for module in adapter.modules:
                a, b = map(np.asarray, adapter.read(module))
                merged.model.get_submodule(module.name).weight.data += torch.from_numpy(b @ a)

    def logprobs(self, tokens, adapter=None):
        return self._oracles[adapter].logprobs(tokens)


def lora_errors(backend, adapters, oracle, length=11, decodes=3):
    """The largest difference in a logprob, by adapter. It leaves the backend empty.

    Three adapters and the base share each step. Then two are replaced while the others decode.
    """
    ids = {None: 0} | {name: 2**40 + number for number, name in enumerate(adapters)}
    running, choices, histories = {}, {}, {}

    def start(slot, name):
        if name:
            backend.add_adapter(ids[name], adapters[name])
        history = histories[name] = TOKENS[: length + slot]
        size, choices[name] = len(history), []
        running[name] = Chunk(slot, history, 0, size, size, TOP, True, adapter=ids[name])
        running[name].scored = range(size - 1)

    def run():
        for _ in range(1 + decodes):
            results = backend.step(list(running.values()))
            for (name, chunk), result in zip(running.items(), results, strict=True):
                choices[name] += result.scored + result.drawn
                chunk.history.append(result.drawn[0].token)
                chunk.start, chunk.end, chunk.scored = chunk.end, chunk.end + 1, range(0)

    def end(*names):
        for name in names:
            backend.release(running.pop(name).slot)
            if name:
                backend.remove_adapter(ids[name])

    for slot, name in enumerate(["narrow", None, "mixed", "wide"]):
        start(slot, name)
    run()
    end("narrow", "wide")
    start(0, "late")
    run()
    end(*running)

    found = {}
    for name, history in histories.items():
        expected = oracle.logprobs(history, name)[:-1]
        if name:  # Or a backend that ignored the adapter would pass.
            assert np.abs(expected - oracle.logprobs(history)[:-1]).max() > 0.1
        found[name] = max(
            float(abs(logprob - row[token]))
            for choice, row in zip(choices[name], expected, strict=True)
            for token, logprob in [(choice.token, choice.logprob), *choice.top]
        )
    return found


def errors_after_caching(backend, base, adapters, oracle):
    """Through an engine: wide caches a prompt, then all three and the base get it in one batch."""
    tokenizer, _ = load_tokenizer(open_checkpoint(str(base), Cache()), None)
    engine, prompt = Engine(backend, tokenizer, 0), TOKENS[: backend.capacity.page_tokens + 3]

    async def answers(ids):
        updates = asyncio.Queue()
        options = {"ignore_eos": True, "output_kind": "final_only"}
        requests = [Request(prompt, 4, TOP, adapter=each, **options) for each in ids]
        engine.submit(requests, updates.put_nowait)
        return sorted([await updates.get() for _ in ids], key=lambda update: update.index)

    async def run():
        async with engine.running():
            ids = {name: await engine.add_adapter(adapters[name]) for name in THREE} | {None: 0}
            await answers([ids["wide"]])
            return dict(zip(ids, await answers(list(ids.values())), strict=True))

    found = {}
    for name, update in asyncio.run(run()).items():
        assert bool(update.finish.cached_tokens) == (name == "wide")
        expected = oracle.token_logprobs(prompt + [token.id for token in update.tokens], name)
        found[name] = np.abs([token.logprob for token in update.tokens] - expected[-4:]).max()
    return found
