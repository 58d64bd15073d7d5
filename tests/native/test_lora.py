"""Adapters of different ranks and targets share a step with the base, and match PEFT."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from arriero.backends.contract import Chunk, Sampling
from arriero.errors import ModelError
from arriero.model.adapters.adapter import LoraModule
from tests.support.adapters import PeftOracle, load_adapter, make_three
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.native_backend import INSTRUCTION_SETS, load_native
from tests.support.numerics import TOP, worst

HISTORY = TOKENS[:60]
ORDER = ["wide", None, "narrow", "mixed"]  # By slot, and not in the order of their ids.
VARIANTS = {
    "llama, whose rows are permuted": {},
    "qwen3": {"family": "qwen3", "head_dim": 24},
    "odd sizes": {"hidden_size": 70, "intermediate_size": 45, "head_dim": 10}
    | {"num_attention_heads": 7, "num_key_value_heads": 1, "attention_bias": True},
}


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    base = make_tiny(folder / "base", **VARIANTS[request.param])
    folders = make_three(folder, base)
    oracle = PeftOracle(base, folders)
    return SimpleNamespace(
        base=base,
        adapters={name: load_adapter(each, base, folder) for name, each in folders.items()},
        ids={name: number for number, name in enumerate([None, *folders])},
        expected={name: oracle.logprobs(HISTORY, name) for name in ORDER},
    )


def load(model, weight_type, **options):
    backend = load_native(model.base, weight_type, max_total_lora_rank=27, **options)
    assert backend.capacity.lora_ranks == 27
    for name, adapter in model.adapters.items():
        backend.add_adapter(model.ids[name], adapter)
    return backend


def scores(backend, ids, stride):
    found, last = [[] for _ in ids], len(HISTORY) - 1
    for first in range(0, last, stride):
        span = range(first, min(first + stride, last))
        chunks = [
            Chunk(slot, HISTORY, first, span.stop, len(HISTORY), TOP, scored=span, adapter=adapter)
            for slot, adapter in enumerate(ids)
        ]
        for own, result in zip(found, backend.step(chunks), strict=True):
            own += result.scored
    for slot in range(len(ids)):
        backend.release(slot)
    return found


def test_three_adapters_and_the_base_in_one_step_match_peft(model):
    for kernels in INSTRUCTION_SETS:
        backend = load(model, "F32", threads=2, kernels=kernels)
        found = scores(backend, [model.ids[name] for name in ORDER], stride=15)
        for name, own in zip(ORDER, found, strict=True):
            # The KV cache and the adapters are float16.
            assert worst(own, model.expected[name]) < 0.02, (kernels, name)
            assert all(worst(own, model.expected[other]) > 0.5 for other in set(ORDER) - {name})


def test_neither_other_adapters_nor_threads_change_a_bit(model):
    ids = [model.ids[name] for name in ORDER]
    together = scores(load(model, "Q8_0", threads=3), ids, stride=13)
    backend = load(model, "Q8_0")
    assert together == [scores(backend, [each], stride=1)[0] for each in ids]
    assert [together[1]] == scores(load_native(model.base, "Q8_0"), [0], stride=64)


def test_outputs_keep_their_adapters_beside_chunks_that_have_none(model):
    backend = load(model, "F32")
    for silent in range(len(ORDER)):
        chunks = [
            Chunk(n, HISTORY[:end], 0, end, end, TOP, draw=n != silent, adapter=model.ids[name])
            for n, (name, end) in enumerate(zip(ORDER, (9, 1, 40, 2), strict=True))
        ]
        for name, chunk, result in zip(ORDER, chunks, backend.step(chunks), strict=True):
            backend.release(chunk.slot)
            assert len(result.drawn) == chunk.draw
            for choice in result.drawn:
                assert worst([choice], model.expected[name][chunk.end - 1 :][:2]) < 0.02


def zeros(*modules):
    def read(module):
        shapes = (module.rank, module.inputs), (module.outputs, module.rank)
        return tuple(np.zeros(shape, np.float32).data for shape in shapes)

    return SimpleNamespace(modules=modules, read=read)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("plain"), hidden_size=64, intermediate_size=128)
    return load_native(folder, max_total_lora_rank=1 << 14)


def test_an_adapter_takes_two_bytes_a_weight_until_it_is_removed(plain):
    names = [f"model.layers.{n}.mlp.{kind}_proj" for n in (0, 1) for kind in ("gate", "up")]
    plain.add_adapter(1, zeros(*(LoraModule(name, 1 << 14, 64, 128) for name in names)))
    size, loaded = 2 * len(names) * (64 + 128) << 14, psutil.Process().memory_info().rss
    plain.remove_adapter(1)
    assert 0.9 * size < loaded - psutil.Process().memory_info().rss < 1.1 * size


@pytest.mark.parametrize(
    "module",
    [LoraModule("model.layers.0.mlp.up_proj", 2, 64, 96), LoraModule("lm_head", 2, 64, 384)],
)
def test_a_module_that_the_model_lacks_is_refused(plain, module):
    with pytest.raises(ModelError, match=f"no linear layer {module.name}"):
        plain.add_adapter(2, zeros(module))
    [result] = plain.step([Chunk(0, [5], 0, 1, 1, Sampling(), draw=True)])
    plain.release(0)
    assert result.drawn
