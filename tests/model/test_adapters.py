import codecs
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from arriero.errors import ModelError
from arriero.model.adapters.base_model import check_name
from arriero.model.adapters.opening import open_adapter, open_model
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from tests.support.adapters import (
    THREE,
    PeftOracle,
    as_gguf,
    load_adapter,
    make_adapter,
    make_three,
)
from tests.support.checkpoints import edit_json, make_tiny, to_gguf

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def three(base, tmp_path_factory):
    return make_three(tmp_path_factory.mktemp("adapters"), base)


@pytest.fixture
def copy(three, tmp_path):
    return shutil.copytree(three["narrow"], tmp_path / "adapter")


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def deltas(adapter):
    matrices = {module.name: map(np.asarray, adapter.read(module)) for module in adapter.modules}
    return {name: b @ a for name, (a, b) in matrices.items()}


def edit_tensors(folder, **changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS)


@pytest.mark.parametrize("name", THREE)
def test_each_module_changes_its_matrix_as_in_peft(base, three, name, tmp_path):
    adapter, oracle = load_adapter(three[name], base, tmp_path), PeftOracle(base, three)
    theirs = {
        key: layer.get_delta_weight(name).detach().numpy()
        for key, layer in oracle.model.base_model.model.named_modules()
        if name in getattr(layer, "lora_A", ())
    }
    ours = deltas(adapter)
    assert ours.keys() == theirs.keys()
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-6)
    assert adapter.rank == THREE[name]["r"]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_gguf_adapter_reads_the_same_as_pefts(family, tmp_path):
    base = make_tiny(tmp_path / "base", family, head_dim=16)
    folder = make_adapter(tmp_path / "adapter", base, lora_alpha=12)
    file = as_gguf(tmp_path / "adapter.gguf", folder, base)
    peft, gguf = (load_adapter(each, base, tmp_path) for each in (folder, file))
    assert gguf.identity == peft.identity


def test_the_identity_follows_the_weights_and_their_scale(base, three, copy, tmp_path):
    original = load_adapter(three["narrow"], base, tmp_path).identity
    assert load_adapter(copy, base, tmp_path).identity == original
    edit_json(copy / CONFIG, lora_alpha=7)
    assert load_adapter(copy, base, tmp_path).identity != original


def test_a_config_works_however_it_was_saved(base, three, copy, tmp_path):
    config = json.loads((copy / CONFIG).read_text()) | {"peft_type": "lora", "new_option": None}
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (copy / CONFIG).write_bytes(codecs.BOM_UTF8 + text.encode())
    ours, original = (load_adapter(each, base, tmp_path) for each in (copy, three["narrow"]))
    assert ours.identity == original.identity


def test_what_trainers_leave_in_a_config_has_no_effect(base, three, copy, cache, tmp_path):
    left = {"loftq_config": {"loftq_bits": 4}, "lorap_emb_lr": 1e-6, "enable_lora": None}
    edit_json(copy / CONFIG, revision="unsloth", **left)
    ours, original = (load_adapter(each, base, tmp_path) for each in (copy, three["narrow"]))
    assert ours.identity == original.identity
    assert open_adapter(str(copy), cache).base_revision is None


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [1]),
        ("layer_replication", [[0, 1]]),
        ("target_parameters", ["experts.w"]),
        ("an_option_from_next_year", 1),
        ("r", 0),
        ("lora_alpha", "much"),
        ("alpha_pattern", {"(a+)+b": 1}),
        ("alpha_pattern", {"(.|.)" * 40: 1}),
        ("alpha_pattern", {"a{99999999999999999999}": 1}),
        ("init_lora_weights", "loftq"),
        ("rank_pattern", {"(": 1}),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(base, copy, tmp_path, option, value):
    edit_json(copy / CONFIG, **{option: value})
    with pytest.raises(ModelError, match=option):
        load_adapter(copy, base, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, "not a pair"),
        ({f"{Q}.lora_B.weight": np.full((64, 3), np.nan, "f4")}, "not finite"),
        ({f"{Q}.lora_B.weight": np.full((64, 3), 6e4, "f4")}, "too large"),
        ({f"{Q}.lora_B.weight": np.ones((64, 3), "i4")}, "not float32"),
        ({f"{Q}.lora_B.weight": np.ones((32, 3), "f4")}, r"shape \(32, 64\).*it is \(64, 64\)"),
        ({f"{Q}.lora_magnitude_vector": np.ones(64, "f4")}, "lora_magnitude_vector"),
        ({"base_model.model.lm_head.lora_A.weight": np.ones((3, 64), "f4")}, "lm_head"),
        ({"base_model.model.model.embed_tokens.weight": np.ones((4, 64), "f4")}, "embed_tokens"),
    ],
)
def test_a_bad_tensor_is_named(base, copy, tmp_path, changes, message):
    edit_tensors(copy, **changes)
    with pytest.raises(ModelError, match=message):
        load_adapter(copy, base, tmp_path)


def test_a_config_of_other_weights_is_refused(copy, cache):
    edit_json(copy / CONFIG, r=4)
    with pytest.raises(ModelError, match=r"has rank 3, and adapter_config\.json says 4"):
        open_adapter(str(copy), cache)


def test_what_is_no_adapter_says_so(base, copy, cache):
    with pytest.raises(ModelError, match=r"neither adapter_config\.json nor a GGUF"):
        open_adapter(str(base), cache)
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    with pytest.raises(ModelError, match="save the adapter as safetensors"):
        open_adapter(str(copy), cache)


def test_a_file_that_changes_during_a_load_is_noticed(base, copy, tmp_path):
    adapter = load_adapter(copy, base, tmp_path)
    (copy / WEIGHTS).write_bytes(b"short")
    with pytest.raises(ModelError, match="changed while it was being loaded"):
        adapter.read(adapter.modules[0])


def test_a_base_of_another_size_or_architecture_is_refused(base, three, tmp_path):
    shallow = make_tiny(tmp_path / "shallow", "qwen2", num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"layers\.1\.self_attn.*no such matrix"):
        load_adapter(three["narrow"], shallow, tmp_path)
    file = as_gguf(tmp_path / "adapter.gguf", three["narrow"], base)
    with pytest.raises(ModelError, match="architecture 'llama', and the model's is 'qwen2'"):
        load_adapter(file, shallow, tmp_path)


@pytest.mark.parametrize(
    ("served", "suits"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", True),
        ("NousResearch/Meta-Llama-3.1-8B-Instruct", True),
        ("bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", True),
        ("someone/llama-3.1-8b-instruct-Q8_0-GGUF/model.gguf", True),
        ("nvidia/Llama-3.1-8B-Instruct-NVFP4", True),
        ("someone/Llama-3.1-8B-Instruct-MXFP4-GGUF", True),
        ("someone/Llama-3.1-8B-Instruct-qat-q4_0-unquantized", True),
        ("/models/anything", True),
        ("s3://bucket/anything", True),
        ("meta-llama/Llama-3.1-8B", False),
        ("meta-llama/Meta-Llama-3-8B-Instruct", False),
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", False),
    ],
)
def test_a_base_of_the_same_shape_is_told_apart_by_its_hub_id(base, cache, served, suits):
    checkpoint, trained_on = (
        open_checkpoint(str(base), cache),
        "unsloth/Llama-3.1-8B-Instruct-bnb-4bit",
    )
    checkpoint.name = served
    if suits:
        assert check_name("ours", trained_on, checkpoint) is None
    else:
        with pytest.raises(
            ModelError, match=f"trained on '{trained_on}', and the model is {served}"
        ):
            check_name("ours", trained_on, checkpoint)


def test_an_adapter_as_the_model_opens_the_base_that_it_names(base, copy, cache):
    assert open_model(str(base), cache)[1] is None
    checkpoint, adapter = open_model(str(copy), cache)
    assert (checkpoint.name, adapter.name, adapter.rank) == (str(base), str(copy), 3)

    for named, message in [("/no/such", "which is not here"), (None, "names no base")]:
        edit_json(copy / CONFIG, base_model_name_or_path=named)
        with pytest.raises(ModelError, match=f"{message}; serve its base.*--lora"):
            open_model(str(copy), cache)


def test_an_adapter_beside_its_base_is_applied(base, copy, cache):
    shutil.copytree(base, copy, dirs_exist_ok=True)
    edit_json(copy / CONFIG, base_model_name_or_path="someone/elsewhere")
    checkpoint, adapter = open_model(str(copy), cache)
    assert (checkpoint.name, adapter.rank) == (str(copy), 3)


def test_a_merged_model_is_served_though_its_adapters_files_are_left(base, copy, cache, caplog):
    as_gguf(copy / "file.gguf", copy, base)
    assert open_model(str(copy), cache)[1].file == WEIGHTS
    (copy / "file.gguf").unlink()
    to_gguf(base, copy / "file.gguf")
    checkpoint, adapter = open_model(str(copy), cache)
    assert (checkpoint.parts[0], adapter) == ("file.gguf", None)
    assert "without the LoRA adapter beside it" in caplog.text

    shutil.copytree(base, copy, dirs_exist_ok=True)
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    with pytest.raises(ModelError, match="save the adapter as safetensors"):
        open_model(str(copy), cache)
    (copy / "adapter_model.bin").unlink()
    assert open_model(str(copy), cache)[1] is None
