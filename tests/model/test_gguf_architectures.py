"""What a GGUF header says can be served, and what it caches, against the loaded llama.cpp."""

import ctypes
import logging
import re
from pathlib import Path

import numpy as np
import pytest

from arriero.backends.llamacpp import loader
from arriero.backends.llamacpp.backend import context_params
from arriero.backends.llamacpp.library import first_error, llama
from arriero.backends.llamacpp.slots import SEPARATE_CACHES
from arriero.backends.llamacpp.token_types import check_tables
from arriero.errors import ModelError
from arriero.model.architectures.gguf_support import ENCODERS, GENERATORS, PROBLEMS, RECURRENT
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.model.formats.gguf_names import choose_gguf
from arriero.model.formats.gguf_types import FILE_TYPES, TENSOR_TYPES
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import ONE_THREAD
from tests.support.gguf_headers import (
    HEADERS,
    INDEXER,
    INT,
    MTP,
    NORM,
    TEXT,
    WINDOW,
    function,
    header,
    made_up_model,
)
from tests.support.plans import cpu_plan


def enum_in(file, prefix):
    """From the C headers that are installed with the library. The bindings' copies are older."""
    text = (Path(llama.__file__).parents[1] / "include" / file).read_text()
    return {name: int(n) for name, n in re.findall(rf"^ *{prefix}(\w+) *= (\d+),", text, re.M)}


def test_the_tensor_types_are_those_of_ggml():
    name = function("ggml_type_name", TEXT, INT)
    block = function("ggml_blck_size", ctypes.c_int64, INT)
    size = function("ggml_type_size", ctypes.c_size_t, INT)
    theirs = {
        number: (name(number).decode().upper(), block(number), size(number))
        for number in range(enum_in("ggml.h", "GGML_TYPE_")["COUNT"])
        if block(number)
    }
    assert theirs == TENSOR_TYPES


def test_the_file_types_are_those_of_llama_cpp():
    theirs = enum_in("llama.h", "LLAMA_FTYPE_(?:ALL|MOSTLY)_")
    assert {number: name for name, number in theirs.items()} == FILE_TYPES


def test_each_architecture_of_llama_cpp_is_in_one_table():
    name = function("_Z15llama_arch_name8llm_arch", TEXT, INT)
    is_recurrent, is_hybrid, is_diffusion = (
        function(f"_Z{len(each)}{each}RK8llm_arch", ctypes.c_bool, ctypes.POINTER(INT))
        for each in ("llm_arch_is_recurrent", "llm_arch_is_hybrid", "llm_arch_is_diffusion")
    )
    names = {n: name(n).decode() for n in range(1024) if b"unknown" not in name(n)}
    assert sorted(names.values()) == sorted([*GENERATORS, *ENCODERS, *PROBLEMS])
    with_state = {names[n] for n in names if is_recurrent(INT(n)) or is_hybrid(INT(n))}
    assert with_state - set(PROBLEMS) == RECURRENT
    assert all("diffusion" in PROBLEMS[names[n]] for n in names if is_diffusion(INT(n)))


@pytest.mark.parametrize("architecture", HEADERS)
def test_the_facts_have_what_llama_cpp_would_cache(architecture, tmp_path, caplog):
    checkpoint = header(tmp_path, architecture, HEADERS[architecture])
    sizes = RequestedLimits(4096, kv_cache_tokens=65536, slots=4)
    plan = cpu_plan(checkpoint, "llamacpp", None, sizes)
    capacity, facts = loader.capacity_for(plan, ONE_THREAD), plan.served
    assert min(facts.heads, facts.kv_heads, facts.head_dim) > 0

    model = made_up_model(tmp_path / "model.gguf", allocates=False)
    with caplog.at_level(logging.DEBUG, "arriero.backends.llamacpp.library"):
        context = llama.llama_init_from_model(model, context_params(capacity, ONE_THREAD))
    assert context, first_error()
    llama.llama_free(context)
    llama.llama_model_free(model)

    def allocated(kind):
        return sum(map(float, re.findall(rf"{kind}: size = +(\S+) MiB", caplog.text))) * 2**20

    windowed = capacity.window_cache_tokens or capacity.total_tokens
    kv_bytes = sum(
        2 * group.values_per_token * (windowed if group.window else capacity.total_tokens)
        for group in facts.kv_layout
    )
    assert kv_bytes == pytest.approx(allocated("llama_kv_cache"), rel=0.01)
    state_bytes = (facts.state_bytes or 0) * capacity.all_slots
    assert state_bytes == pytest.approx(allocated("llama_memory_recurrent"), rel=0.01)


def test_slots_with_caches_of_their_own_are_as_many_as_have_room(tmp_path):
    checkpoint = header(tmp_path, "minimax-m3", INDEXER)
    plan = cpu_plan(checkpoint, "llamacpp", None, RequestedLimits(1000, kv_cache_tokens=3840))
    capacity = loader.capacity_for(plan, ONE_THREAD)
    assert checkpoint.architecture in SEPARATE_CACHES
    assert context_params(capacity, ONE_THREAD, unified=False).n_ctx == 3 * 1024


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3moe", "phi3"])
def test_a_plain_model_has_no_new_facts(architecture, tmp_path):
    facts = header(tmp_path, architecture, WINDOW).facts
    assert {facts.kv_groups, facts.state_bytes, facts.unused_bytes, facts.multimodal} == {None}


def test_layers_for_multi_token_prediction_are_downloaded_and_not_loaded(tmp_path):
    tensors = NORM | {"blk.8.nextn.enorm.weight": np.zeros(100, np.float32)}
    facts = header(tmp_path, "glm4moe", MTP, tensors).facts
    assert (facts.parameters, facts.weight_bytes, facts.unused_bytes) == (8, 32, 400)
    assert [group.layers for group in facts.kv_groups] == [8]


@pytest.mark.parametrize(
    ("architecture", "keys", "reason"),
    [
        ("llama9", {}, "'llama9', which this release's llama.cpp lacks"),
        ("clip", {}, "mmproj"),
        ("llada", {}, "diffusion"),
        ("t5", {}, "T5"),
        ("t5encoder", {}, "T5"),
        ("eagle3", {}, "draft head"),
        ("qwen3tts", {}, "speech"),
        ("lfm2", {"attention.causal": False}, "neither generates nor embeds"),
        ("qwen35", {"ssm.state_size": "large"}, "qwen35.ssm.state_size is not a count"),
        ("jamba", {"attention.head_count_kv": [2, -2]}, "head_count_kv is not a count"),
        ("gemma3", {"block_count": 1 << 30}, "declares 1073741824 layers"),
        ("qwen35", {"nextn_predict_layers": 9}, "declares 0 layers"),
    ],
)
def test_what_cannot_generate_is_refused_from_its_header(architecture, keys, reason, tmp_path):
    with pytest.raises(ModelError, match=reason):
        read_facts(header(tmp_path, architecture, keys))


def test_a_file_with_only_the_layers_for_multi_token_prediction_is_refused(tmp_path):
    tensors = {"blk.8.nextn.enorm.weight": np.zeros(8, np.float32)}
    with pytest.raises(ModelError, match="draft head"):
        read_facts(header(tmp_path, "qwen35", MTP, tensors))


def test_a_reranker_whose_table_we_cannot_read_is_refused(tmp_path):
    tensors = {"token_embd.weight": np.zeros((64, 256), np.float64)}
    with pytest.raises(ModelError, match=r"token_embd\.weight in F64"):
        check_tables(header(tmp_path, "bert", tensors=tensors))


def test_the_model_is_chosen_from_among_its_projectors_and_draft_heads():
    names = ["mmproj-m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "m-MTP-Q8_0.gguf"]
    assert choose_gguf(names, None, "") == choose_gguf(names, "q8_0", "") == "m-MTP-Q8_0.gguf"
    for name in ("NVFP4", "F8_E4M3", "Q2_0"):
        assert choose_gguf([*names, f"m-{name}.gguf"], name, "") == f"m-{name}.gguf"


def test_a_projector_makes_a_model_multimodal_unless_it_may_be_for_another(tmp_path):
    def multimodal():
        return open_checkpoint(f"{tmp_path}/gemma-Q8_0.gguf", Cache(tmp_path)).facts.multimodal

    for name in ("gemma-Q8_0.gguf", "gemma-Q4_0.gguf", "mmproj-F16.gguf"):
        header(tmp_path, "clip" if "mmproj" in name else "gemma3", name=name)
    assert multimodal() == "gemma3"
    header(tmp_path, "llama", name="other-Q8_0.gguf")
    assert multimodal() is None
