"""What the native backend refuses before a kernel runs, and what it holds once it is loaded."""

import struct

import gguf
import psutil
import pytest

from arriero.backends.contract import Chunk, Sampling
from arriero.backends.native import library
from arriero.backends.native.program import KvCache, Program
from arriero.errors import ArrieroError, ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import TOKENS, make_tiny, rewrite_gguf, to_gguf
from tests.support.native_backend import load_native
from tests.support.plans import cpu_plan


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return to_gguf(make_tiny(folder / "model"), folder / "tiny.gguf", "Q8_0")


@pytest.fixture
def no_kernels(monkeypatch):
    for name in ("arriero_pack", "arriero_run"):
        monkeypatch.setattr(library.functions(), name, lambda *_: pytest.fail("A kernel ran."))


@pytest.mark.parametrize(
    "changes",
    [
        {"embedding_length": 128},
        {"feed_forward_length": 64},
        {"block_count": 3},
        {"block_count": 1 << 30},
        {"attention.head_count": 8},
        {"attention.head_count_kv": 4},
        {"attention.key_length": 32, "rope.dimension_count": 32},
        # These two fit every tensor's shape.
        {"attention.key_length": 1, "rope.dimension_count": 1}
        | {"attention.head_count": 64, "attention.head_count_kv": 32},
        {"attention.value_length": 32},
    ],
    ids=str,
)
@pytest.mark.usefixtures("no_kernels")
def test_dimensions_that_lie_are_refused(changes, tiny, tmp_path):
    keys = {f"llama.{key}": value for key, value in changes.items()}
    with pytest.raises(ArrieroError, match=r"convert it again|only llama.cpp"):
        load_native(rewrite_gguf(tiny, tmp_path / "lying.gguf", keys))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("columns", 48, "not whole blocks of Q8_0"),
        ("rows", 1 << 40, "truncated"),
        ("type", gguf.GGMLQuantizationType.Q4_K, "not whole blocks of Q4_K"),
        ("type", gguf.GGMLQuantizationType.F32, "overlap"),
        ("offset", 1 << 40, "truncated"),
    ],
)
@pytest.mark.usefixtures("no_kernels")
def test_a_tensor_whose_size_lies_is_refused(field, value, message, tiny, tmp_path):
    data, name = bytearray(tiny.read_bytes()), b"blk.0.ffn_up.weight"
    offset, code = {"columns": (4, "Q"), "rows": (12, "Q"), "type": (20, "I"), "offset": (24, "Q")}[
        field
    ]
    struct.pack_into(f"<{code}", data, data.index(name) + len(name) + offset, value)
    (tmp_path / "lying.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        load_native(tmp_path / "lying.gguf")


@pytest.mark.parametrize(
    ("weight_type", "keys", "backend"),
    [
        ("Q4_K_M", {}, "native"),
        ("Q3_K_M", {}, "llamacpp"),
        ("Q3_K_M", {"general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M)}, "llamacpp"),
        ("Q8_0", {"llama.attention.causal": False}, "llamacpp"),
        ("Q8_0", {"prism.hadamard.version": 1}, "llamacpp"),
    ],
)
def test_a_gguf_is_chosen_by_its_tensors_and_keys(weight_type, keys, backend, tmp_path):
    folder = make_tiny(tmp_path / "model", hidden_size=256, intermediate_size=256)
    path = rewrite_gguf(
        to_gguf(folder, tmp_path / "a.gguf", weight_type), tmp_path / "b.gguf", keys
    )
    plan = cpu_plan(open_checkpoint(str(path), Cache()), "auto", None, RequestedLimits())
    assert plan.backend.name == backend


def test_a_program_refuses_shapes_that_do_not_agree():
    program = Program(4, 4)
    narrow, wide = program.tensor(32), program.tensor(64)
    with pytest.raises(ValueError, match="shapes"):
        program.add_linear(narrow, library.Matrix(rows=64, columns=64), wide)
    with pytest.raises(ValueError, match="shapes"):
        program.attention((wide, narrow, narrow), wide, KvCache(2, 1, 1, 16), 0, None)


@pytest.mark.parametrize("history", [[400], [-1], TOKENS[:33]])
def test_a_step_that_breaks_the_contract_raises(history, tiny):
    backend = load_native(tiny, sizes=RequestedLimits(step_tokens=32, slots=4))
    with pytest.raises(ValueError, match=r"vocabulary|capacity"):
        backend.step([Chunk(0, history, 0, len(history), len(history), Sampling(), True)])


def test_memory_holds_one_copy_of_the_weights_until_it_is_closed(q8_gguf):
    process, size = psutil.Process(), q8_gguf.stat().st_size
    backend = load_native(q8_gguf, threads=3, sizes=RequestedLimits())
    assert str(q8_gguf) not in [mapping.path for mapping in process.memory_maps()]
    loaded, threads = process.memory_info().rss, process.num_threads()
    backend.close()
    assert 0.95 * size < loaded - process.memory_info().rss < 1.2 * size
    assert process.num_threads() < threads
