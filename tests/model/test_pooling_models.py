"""Embedders and cross-encoders in safetensors, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from arriero.backends.pooling.pooler import pool, through_head
from arriero.cli.options import ServeOptions
from arriero.cli.planning import plan_checkpoint
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.facts import read_facts
from arriero.model.pooling import reading
from arriero.model.pooling.encoder import encoder_shapes
from tests.support.checkpoints import copy_with, edit_json, edit_tensors
from tests.support.pooling import (
    E5,
    MINILM,
    MS_MARCO,
    PAIRS,
    TEXTS,
    encode,
    make_cross_encoder,
    make_embedder,
    make_network,
    open_pooling,
    real_model,
    reference_embeddings,
    reference_logits,
)

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"
SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
AWKWARD = [*TEXTS, "", " ", "[SEP] </s> <|end_of_text|>", "a\x00b\u200b ΑΣ İ", "x" * 120]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("embedder"), dense=[(32, "Tanh")])


@pytest.fixture
def copy(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "copy")


def results(folder, inputs, task=None):
    """Our tokens, pooling and head, around transformers' network."""
    checkpoint = open_pooling(folder)
    task = task or read_facts(checkpoint).task
    config = reading.pooling_config(checkpoint, task)
    prompt = config.prompts.get(config.default_prompt, "")
    encodings = encode(folder, inputs, prompt=prompt, truncate_to=checkpoint.facts.context_length)
    network, states = transformers.AutoModel.from_pretrained(folder), []
    for each in encodings:
        given = {"input_ids": torch.tensor([each.tokens])}
        if each.first_segment is not None:
            types = torch.arange(len(each.tokens)) >= each.first_segment
            given["token_type_ids"] = types[None].long()
        states.append(network(**given).last_hidden_state[0].detach().numpy())
    pooled = pool(np.concatenate(states), encodings, config.modes)
    values = np.array(through_head(pooled, reading.pooling_head(checkpoint, task)))
    assert values.shape == (len(inputs), config.dimensions)
    return values / np.linalg.norm(values, axis=1, keepdims=True) if config.normalize else values


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"modes": MODES, "normalize": False}),
        ("bert", {"modes": MODES, "normalize": False, "include_prompt": False}),
        ("bert", {"dense": [(48, "Tanh"), (32, "Identity")], "max_seq_length": 20}),
        ("roberta", {"modes": ["cls"]}),
        ("xlm-roberta", {"include_prompt": False}),
        ("qwen3", {}),
        ("llama", {"modes": ["weightedmean"], "include_prompt": False}),
        ("mpnet", {}),
        ("distilbert", {}),
    ],
)
def test_embeddings_are_sentence_transformers(family, options, tmp_path):
    make_embedder(tmp_path, family, prompts={"q": "the query: "}, default_prompt="q", **options)
    assert_same(results(tmp_path, TEXTS), reference_embeddings(tmp_path))
    facts = read_facts(open_pooling(tmp_path))
    assert (facts.task, facts.native_kernels) == ("embed", family not in ("mpnet", "distilbert"))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet", "qwen3"])
def test_scores_are_sentence_transformers(family, tmp_path):
    pairs = [*PAIRS, ("why " * 90, "because " * 90)]
    make_cross_encoder(tmp_path, family)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=100)
    assert_same(results(tmp_path, pairs)[:, 0], reference_logits(tmp_path, pairs))


def test_a_decoder_scores_the_last_token_that_is_not_padding(tmp_path):
    make_cross_encoder(tmp_path, "llama", pad_token_id=1)  # The token that ends each pair.
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<|end_of_text|>")
    assert_same(results(tmp_path, PAIRS)[:, 0], reference_logits(tmp_path))


def test_the_layout_that_sentence_transformers_saves_today(embedder, tmp_path):
    model = SentenceTransformer(str(embedder), prompts={"query": "q: "}, truncate_dim=16)
    model.max_seq_length, model.default_prompt_name = 12, "query"
    model.save(str(tmp_path / "embedder"), create_model_card=False)
    theirs = reference_embeddings(tmp_path / "embedder", normalize_embeddings=True)
    assert_same(results(tmp_path / "embedder", TEXTS), theirs)

    original = make_cross_encoder(tmp_path / "original")
    CrossEncoder(str(original)).save(str(tmp_path / "reranker"), create_model_card=False)
    assert_same(results(tmp_path / "reranker", PAIRS)[:, 0], reference_logits(original))


@pytest.mark.parametrize(
    ("family", "auto_class", "own_task"),
    [
        ("roberta", "AutoModelForMaskedLM", "embed"),
        ("bert", "AutoModelForSequenceClassification", "rerank"),
        ("llama", "AutoModelForCausalLM", None),
    ],
)
def test_a_model_with_no_modules_embeds_by_default_rules(family, auto_class, own_task, tmp_path):
    make_network(tmp_path, family, auto_class, num_labels=1)
    facts = read_facts(open_pooling(tmp_path))
    assert (facts.task, facts.context_length, facts.native_kernels) == (own_task, 128, True)
    assert reading.pooling_weights(open_pooling(tmp_path)).config.layers == 2
    assert_same(results(tmp_path, TEXTS, "embed"), reference_embeddings(tmp_path))


def test_do_lower_case_comes_from_either_file(tmp_path):
    lowered = make_embedder(tmp_path / "roberta", "roberta")
    edit_json(lowered / TRANSFORMER, do_lower_case=True)
    cased = make_embedder(tmp_path / "bert")
    edit_json(cased / "tokenizer_config.json", do_lower_case=False)
    for folder, same in ((lowered, True), (cased, False)):
        assert_same(results(folder, TEXTS), reference_embeddings(folder))
        assert (encode(folder, ["Work"]) == encode(folder, ["work"])) == same


def test_xlm_r_drops_outer_spaces_whatever_its_tokenizer_json_says(tmp_path):
    path = make_embedder(tmp_path, "xlm-roberta") / "tokenizer.json"
    edit_json(path, pre_tokenizer=json.loads(path.read_text())["pre_tokenizer"]["pretokenizers"][1])
    assert_same(results(tmp_path, TEXTS), reference_embeddings(tmp_path))


@pytest.mark.parametrize(
    ("name", "task", "length", "normalize"),
    [(MINILM, "embed", 256, True), (E5, "embed", 512, True), (MS_MARCO, "rerank", 512, False)],
)
def test_real_models_are_read_and_tokenized_as_their_files_say(name, task, length, normalize):
    folder = real_model(name)
    facts = read_facts(checkpoint := open_pooling(folder))
    assert (facts.task, facts.context_length, facts.native_kernels) == (task, length, True)
    assert reading.pooling_config(checkpoint, task).normalize == normalize
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(AWKWARD).input_ids
    assert [each.tokens for each in encode(folder, AWKWARD)] == theirs


@pytest.mark.parametrize("keep", ["start", "end"])
def test_pairs_are_truncated_as_transformers_does(keep, tmp_path):
    side = {"start": "right", "end": "left"}[keep]
    make_cross_encoder(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, truncation_side=side)
    pairs = [(" ".join("abcdefg"[:n]), " ".join("1234567"[:m])) for n in range(8) for m in range(8)]
    for limit in range(4, 13):
        expected = theirs(pairs, truncation=True, max_length=limit)
        ours = encode(tmp_path, pairs, truncate_to=limit, keep=keep)
        assert [each.tokens for each in ours] == expected.input_ids
        assert [each.first_segment for each in ours] == [
            t.count(0) for t in expected.token_type_ids
        ]


def test_token_types_are_given_only_if_the_tokenizer_names_them(tmp_path):
    make_cross_encoder(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    assert encode(tmp_path, PAIRS)[0].first_segment is None
    assert_same(results(tmp_path, PAIRS)[:, 0], reference_logits(tmp_path))


def test_tokens_are_spelt_and_placed(embedder):
    tokenizer = reading.pooling_tokenizer(open_pooling(embedder), None)
    tokens = tokenizer.encode(["é Working"])[0].tokens
    assert list(map(tokenizer.spelling, tokens)) == ["[CLS]", "e", "work", "##ing", "[SEP]"]
    assert tokenizer.offsets("é Working") == [(0, 0), (0, 2), (3, 7), (7, 10), (0, 0)]
    assert tokenizer.decode(tokens) == "[CLS] e working [SEP]"


def test_old_tensor_names_and_buffers(embedder, copy):
    def rename(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{old}"] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(128)[None]
        tensors["cls.predictions.bias"] = torch.zeros(400)

    edit_tensors(copy, rename)
    weights = reading.pooling_weights(open_pooling(copy))
    state = transformers.AutoModel.from_pretrained(embedder).state_dict()
    shapes = encoder_shapes(weights.config)
    assert shapes.keys() == {name for name in state if not name.startswith("pooler")}
    for name, shape in shapes.items():
        assert np.array_equal(
            np.concatenate(list(weights.blocks(name))).reshape(shape), state[name]
        )


@pytest.mark.parametrize(
    ("family", "config", "feature"),
    [
        ("bert", {"hidden_act": "relu"}, "the activation 'relu'"),
        ("bert", {"is_decoder": True}, "causal attention"),
        ("qwen2", {"is_causal": False}, "bidirectional attention"),
        ("qwen2", {"auto_map": {"AutoModel": "modeling.Own"}}, "code of its own"),
    ],
)
def test_a_network_that_we_lack_is_left_to_torch(family, config, feature, tmp_path):
    edit_json(make_embedder(tmp_path, family) / "config.json", **config)
    assert read_facts(open_pooling(tmp_path)).native_kernels is False
    with pytest.raises(ModelError, match=f"has {feature}.*only the torch backend"):
        reading.pooling_weights(open_pooling(tmp_path))


def test_an_unknown_classifier_is_left_to_transformers(tmp_path):
    checkpoint = open_pooling(make_cross_encoder(tmp_path, "electra"))
    assert reading.needs_transformers_head(checkpoint, "rerank")
    assert reading.pooling_config(checkpoint, "rerank").dimensions == 1
    with pytest.raises(ModelError, match="classifier of ElectraForSequenceClassification"):
        reading.pooling_head(checkpoint, "rerank")


@pytest.mark.parametrize("family", ["bert", "electra"])
def test_several_labels_are_refused(family, tmp_path):
    with pytest.raises(ModelError, match="a classifier with 3 labels"):
        read_facts(open_pooling(make_cross_encoder(tmp_path, family, num_labels=3)))


def test_a_causal_embedder_that_is_asked_to_generate_has_its_whole_context(tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "model")
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Transformer"}]')
    edit_json(folder / TRANSFORMER, max_seq_length=64)
    checkpoint = open_pooling(folder)
    assert read_facts(checkpoint).context_length == 64
    options = ServeOptions(str(folder), task="generate")
    plan = plan_checkpoint(checkpoint, Cache(tmp_path), options, None)
    assert plan.source == read_facts(open_pooling(tiny))


def test_a_generative_reranker_is_served_only_if_asked_to_generate(tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "model")
    modules = [{"type": f"sentence_transformers.{kind}"} for kind in ("Transformer", "LogitScore")]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / SETTINGS, model_type="CrossEncoder")
    edit_json(folder / TRANSFORMER, transformer_task="text-generation")
    checkpoint = open_pooling(folder)
    assert read_facts(checkpoint).task == "rerank"
    for task in ("rerank", "embed"):
        with pytest.raises(ModelError, match=r"generating yes or no.*--task generate"):
            reading.pooling_config(checkpoint, task)
    assert checkpoint.tensors.keys() == open_pooling(tiny).tensors.keys()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (POOLING, {"pooling_mode": "median"}, "pooling_mode in 1_Pooling/config.json is wrong"),
        (POOLING, None, "lacks 1_Pooling/config.json"),
        (DENSE, {"activation_function": "torch.nn.GELU"}, "the activation torch.nn.GELU"),
        (DENSE, {"use_residual": True}, "the option use_residual"),
        (DENSE, {"in_features": 8}, "takes 8 values but gets 64"),
        (DENSE, {"out_features": 8}, r"linear.weight has shape \(32, 64\), not \(8, 64\)"),
        ("2_Dense/model.safetensors", None, "lacks 2_Dense/model.safetensors"),
        (SETTINGS, {"model_type": "SparseEncoder"}, "the type SparseEncoder"),
        (SETTINGS, {"default_prompt_name": "other"}, "default prompt 'other'"),
        (TRANSFORMER, {"max_seq_length": "long"}, "max_seq_length in sentence_bert_config.json"),
        (TRANSFORMER, {"modality_config": {"message": {}}}, "a chat template"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "the option is_causal"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor encoder.layer.2"),
        ("config.json", {"is_encoder_decoder": True}, "not supported in safetensors"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(file, change, message, copy):
    if change is None:
        (copy / file).unlink()
    else:
        edit_json(copy / file, **change)
    with pytest.raises(ModelError, match=message):
        read_facts(open_pooling(copy))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, {"type": "custom_st.Transformer"}, "the module custom_st.Transformer"),
        (0, {"path": "0_Transformer"}, "the module Transformer in the folder '0_Transformer'"),
        (2, {"type": "sentence_transformers.models.LayerNorm"}, "LayerNorm after Pooling"),
        (3, {"type": "sentence_transformers.models.Pooling"}, "Pooling after Dense"),
        (1, {"type": 7}, "not a JSON list of modules"),
    ],
)
def test_other_modules_are_refused_by_name(index, change, message, copy):
    modules = json.loads((copy / "modules.json").read_text())
    modules[index] |= change
    (copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelError, match=message):
        read_facts(open_pooling(copy))
