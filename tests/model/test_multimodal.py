"""The language model of a multimodal checkpoint: its tensors, files, templates and adapters."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from arriero.chat.learning.shape import learn_shape
from arriero.chat.messages import Conversation, Message
from arriero.chat.render import Renderer
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import load_tokenizer, open_checkpoint
from arriero.model.facts import read_facts
from arriero.model.tokenizer.tokenizer_json import chat_templates_in
from tests.support.checkpoints import copy_with, edit_json, edit_tensors, make_tiny
from tests.support.multimodal import make_multimodal

PUBLISHED = "language_model.model."


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return make_multimodal(tmp_path_factory.mktemp("llava"))


def opened(folder):
    return open_checkpoint(str(folder), Cache(folder / "cache"))


def shard(folder, file_of):
    """Splits the weights. A file named "absent" is listed in the index, and not written."""
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"{file_of(name)}.safetensors" for name in tensors}
    for file in {*weight_map.values()} - {"absent.safetensors"}:
        part = {name: tensors[name] for name in tensors if weight_map[name] == file}
        safetensors.torch.save_file(part, folder / file)
    edit_json(folder / "model.safetensors.index.json", weight_map=weight_map)


@pytest.mark.parametrize("prefix", [PUBLISHED, "model.language_model.", "model.text_model."])
def test_only_the_language_model_counts_under_any_prefix(llava, tmp_path, prefix):
    folder = copy_with(llava.path, tmp_path / "model")

    def rename(tensors):
        for name in [name for name in tensors if name.startswith(PUBLISHED)]:
            tensors[name.replace(PUBLISHED, prefix)] = tensors.pop(name)

    edit_tensors(folder, rename)
    facts, whole = read_facts(opened(folder)), llava.oracle
    text = whole.model.language_model.num_parameters() + whole.lm_head.weight.numel()
    assert (facts.architecture, facts.multimodal, facts.native_kernels) == ("llama", "llava", True)
    assert (facts.parameters, facts.weight_bytes) == (text, 2 * text)
    assert facts.unused_bytes == 2 * (whole.num_parameters() - text)


def test_a_shard_of_other_towers_is_neither_read_nor_fetched(llava, tmp_path):
    folder = copy_with(llava.path, tmp_path / "model")
    shard(folder, lambda name: "absent" if "vision" in name else "text")
    checkpoint = opened(folder)
    assert read_facts(checkpoint).parameters == read_facts(opened(llava.path)).parameters
    assert all(path.exists() for path in checkpoint.fetch())


def test_llava_as_published_leaves_its_sizes_to_the_defaults(tmp_path):
    text = {"model_type": "llama", "vocab_size": 32064, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llava", "text_config": text, "tie_word_embeddings": False})
    )
    (tmp_path / "model.safetensors").touch()
    assert opened(tmp_path).facts_from_config().parameters == 6_738_939_904


def test_mtp_layers_are_left_out_of_a_text_model(tmp_path):
    folder = make_tiny(tmp_path, "gemma")
    plain = read_facts(opened(folder))
    extra = {"model.layers.2.eh_proj.weight": torch.ones(2, 2), "mtp.fc.weight": torch.ones(2, 3)}
    edit_tensors(folder, lambda tensors: tensors.update(extra))
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    shard(folder, lambda name: "absent" if "layers.2." in name else "text")
    facts = read_facts(opened(folder))
    assert (facts.parameters, facts.unused_bytes, plain.unused_bytes) == (
        plain.parameters,
        24,
        None,
    )


@pytest.mark.parametrize(("top", "inner"), [(True, False), (False, True), (None, None)])
def test_a_missing_head_is_the_embedding_if_neither_level_denies_it(llava, tmp_path, top, inner):
    text = json.loads((llava.path / "config.json").read_text())["text_config"]
    text |= {} if inner is None else {"tie_word_embeddings": inner}
    stated = {} if top is None else {"tie_word_embeddings": top}
    folder = copy_with(llava.path, tmp_path / "model", text_config=text, **stated)
    assert "lm_head.weight" in opened(folder).tensors
    edit_tensors(folder, lambda tensors: tensors.pop("language_model.lm_head.weight"))
    assert opened(folder).config.tied
    assert "lm_head.weight" not in opened(folder).tensors

    edit_json(folder / "config.json", text_config=text | {"tie_word_embeddings": False})
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(ModelError, match=r"lacks the tensor lm_head\.weight"):
        read_facts(opened(folder))


def test_weights_with_no_language_model_are_refused(llava, tmp_path):
    folder = copy_with(llava.path, tmp_path / "model")
    safetensors.torch.save_file({"llm.norm.weight": torch.ones(2)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match="no tensor of its language model"):
        read_facts(opened(folder))


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_comes_first_and_may_take_only_parts(llava, tmp_path, file):
    folder = copy_with(llava.path, tmp_path / "model")
    parts = "{% for m in messages %}<{% for p in m.content %}{{ p.text }}{% endfor %}>{% endfor %}"
    edit_json(folder / file, chat_template=parts)
    checkpoint = opened(folder)
    _, template = load_tokenizer(checkpoint, None)
    renderer = Renderer(template, learn_shape(template))
    assert renderer.render(Conversation([Message("user", "Hello")]), []) == "<Hello>"
    assert file in checkpoint.needed_files()

    edit_json(folder / "tokenizer_config.json", chat_template="{{ tools }}")
    assert chat_templates_in(checkpoint.files) == {"default": parts, "tool_use": "{{ tools }}"}


def test_a_processors_files_leave_a_text_models_fingerprint_and_template_alone(llava, tmp_path):
    folder = make_tiny(tmp_path)
    before = opened(folder).fingerprint(), chat_templates_in(opened(folder).files)
    edit_json(folder / "processor_config.json", chat_template="other")
    shutil.copyfile(folder / "tokenizer.json", folder / "tiktoken.model")
    assert (opened(folder).fingerprint(), chat_templates_in(opened(folder).files)) == before
