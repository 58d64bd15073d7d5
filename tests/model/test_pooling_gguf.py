"""Embedders and cross-encoders in GGUF: our files, and files as other converters write them."""

import contextlib
import dataclasses

import gguf
import llama_cpp
import numpy as np
import pytest

from arriero.backends.llamacpp import library
from arriero.errors import ModelError
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.model.pooling import reading
from arriero.model.pooling.encoder import POSITIONS, encoder_shapes
from arriero.model.pooling.gguf_keys import SETTINGS_KEY, TOKENIZER_KEY
from arriero.model.pooling.weights import EncoderConfig
from tests.support.checkpoints import rewrite_gguf, to_gguf
from tests.support.pooling import (
    MS_MARCO,
    PAIRS,
    TEXTS,
    cosines,
    encode,
    make_cross_encoder,
    make_embedder,
    open_pooling,
    real_model,
    reference_embeddings,
)

NOT_OURS = {SETTINGS_KEY: None, TOKENIZER_KEY: None}
FAMILIES = ["bert", "roberta", "xlm-roberta", "qwen3", "llama"]
AWKWARD = [*TEXTS, "", " a  b ", "[SEP] </s> <|end_of_text|>", "a\x00b\u200b ΑΣ İ ## ▁"]


@pytest.fixture(scope="module", params=FAMILIES)
def embedder(request, tmp_path_factory):
    """The folder, and the file."""
    folder = tmp_path_factory.mktemp(request.param)
    options = {"prompts": {"query": "q: "}, "include_prompt": False, "max_seq_length": 100}
    make_embedder(folder / "model", request.param, normalize=False, **options)
    return folder / "model", to_gguf(folder / "model", folder / "model.gguf")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    return to_gguf(make_cross_encoder(folder / "model"), folder / "model.gguf")


def whole(weights, name):
    return np.concatenate(list(weights.blocks(name)))


def with_tensors(source, path, changes, keys=None):
    """A copy in which a tensor that is changed to None is left out."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, field in reader.fields.items():
        if not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, data in ({t.name: t.data for t in reader.tensors} | changes).items():
        if data is not None:
            writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rewrite_gguf(path, path.with_suffix(".2.gguf"), keys)


def test_a_conversion_keeps_the_settings_the_tokens_and_the_weights(embedder):
    original, converted = map(open_pooling, embedder)
    facts = read_facts(converted)
    assert (facts.task, facts.context_length, facts.native_kernels) == ("embed", 100, True)
    assert reading.pooling_config(converted, "embed") == reading.pooling_config(original, "embed")
    assert encode(embedder[1], AWKWARD, prompt="q: ") == encode(embedder[0], AWKWARD, prompt="q: ")

    theirs, ours = map(reading.pooling_weights, (original, converted))
    config = theirs.config
    is_encoder = isinstance(config, EncoderConfig)
    for name in encoder_shapes(config) if is_encoder else config.tensor_shapes():
        first = config.first_position if name == POSITIONS else 0
        assert np.array_equal(whole(ours, name), whole(theirs, name)[first:])
        assert ours.in_gguf(name)[0] == embedder[1]
    if is_encoder:
        cropped = {"positions": 128, "first_position": 0, "norm_eps": np.float32(config.norm_eps)}
        assert ours.config == dataclasses.replace(config, **cropped)


@pytest.mark.parametrize(("weight_type", "least"), [("F32", 0.9999), ("Q8_0", 0.995)])
def test_stock_llamacpp_runs_a_conversion(embedder, weight_type, least, tmp_path):
    path = to_gguf(embedder[0], tmp_path / "model.gguf", weight_type)
    library.initialize()
    threads = {"n_threads": 1, "n_threads_batch": 1}
    model = llama_cpp.Llama(str(path), embedding=True, n_ctx=128, verbose=False, **threads)
    texts = [text for text in TEXTS if text.isascii() and "\t" not in text]
    with contextlib.closing(model):
        theirs = [model.embed(text) for text in texts]
    assert cosines(theirs, reference_embeddings(embedder[0], texts)).min() > least


def test_another_converters_file_normalizes_and_has_the_same_tokens(embedder, tmp_path):
    path = rewrite_gguf(embedder[1], tmp_path / "model.gguf", NOT_OURS)
    config = reading.pooling_config(checkpoint := open_pooling(path), "embed")
    assert (config.normalize, config.prompts, checkpoint.facts.context_length) == (True, {}, 128)
    assert encode(path, AWKWARD) == encode(embedder[0], AWKWARD)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_a_cross_encoder_keeps_its_head_and_its_pairs(family, tmp_path):
    folder = make_cross_encoder(tmp_path / "model", family)
    ours = to_gguf(folder, tmp_path / "ours.gguf")
    # Older files say neither that they rank, nor what lies between a pair's texts.
    unsaid = {"bert.pooling_type": None, "tokenizer.ggml.add_sep_token": None}
    expected = reading.pooling_head(open_pooling(folder), "rerank")
    for path in (ours, rewrite_gguf(ours, tmp_path / "theirs.gguf", NOT_OURS | unsaid)):
        assert read_facts(open_pooling(path)).task == "rerank"
        assert encode(path, PAIRS) == encode(folder, PAIRS)
        head = reading.pooling_head(open_pooling(path), "rerank")
        np.testing.assert_equal(*([vars(layer) for layer in each] for each in (head, expected)))


def test_a_real_vocabulary_is_known_to_be_uncased_without_being_told(tmp_path):
    folder = real_model(MS_MARCO)
    unsaid = {f"tokenizer.ggml.normalizer.{key}": None for key in ("lowercase", "strip_accents")}
    metadata = open_pooling(to_gguf(folder, tmp_path / "model.gguf", "Q8_0")).metadata
    kept = {key: value for key, value in metadata.items() if key not in NOT_OURS | unsaid}
    pairs = [("Who?", text) for text in AWKWARD]
    assert reading.from_gguf(kept, None).encode(pairs) == encode(folder, pairs)


def test_a_cased_vocabulary_is_known_by_its_capitals(reranker, tmp_path):
    unsaid = NOT_OURS | {"tokenizer.ggml.normalizer.lowercase": None}
    capital, small = encode(rewrite_gguf(reranker, tmp_path / "model.gguf", unsaid), ["A", "a"])
    assert capital != small


@pytest.mark.parametrize(
    ("tensors", "keys", "message"),
    [
        ({"cls.weight": None, "cls.bias": None}, {}, "lacks cls.weight.*scores would be wrong"),
        ({"cls.output.weight": np.ones((2, 64), "f4"), "cls.output.bias": None}, {}, "2 labels"),
        ({"cls.output.weight": np.ones(8, "f4")}, {}, "cls.output in .* has the wrong shape"),
        ({"token_types.weight": None}, {}, "the activation 'relu'"),
        ({}, {"bert.classifier.activation": "gelu"}, "the activation 'gelu'"),
        ({}, {"tokenizer.chat_template.rerank": "{query}"}, "generating yes or no"),
        ({}, {SETTINGS_KEY: "[]"}, "arriero.pooling is damaged"),
    ],
)
def test_a_head_that_would_score_wrongly_is_refused(tensors, keys, message, reranker, tmp_path):
    path = with_tensors(reranker, tmp_path / "model.gguf", tensors, keys)
    with pytest.raises(ModelError, match=message):
        reading.pooling_config(open_pooling(path), "rerank")


def test_an_encoder_that_we_lack_is_left_to_llamacpp(reranker, tmp_path):
    metadata = open_pooling(reranker).metadata
    keys = {f"nomic-{key}": value for key, value in metadata.items() if key.startswith("bert.")}
    keys |= {"general.architecture": "nomic-bert", "nomic-bert.pooling_type": 2} | NOT_OURS
    tensors = {name: None for name in open_pooling(reranker).tensors if name.startswith("cls")}
    tensors["dense_2.weight"] = np.ones((16, 64), "f4")
    checkpoint = open_pooling(with_tensors(reranker, tmp_path / "model.gguf", tensors, keys))
    facts, config = read_facts(checkpoint), reading.pooling_config(checkpoint, "embed")
    assert (facts.task, facts.native_kernels) == ("embed", False)
    assert (config.modes, config.dimensions) == (("cls",), 16)


def test_a_generator_embeds_by_its_last_token(tiny, tiny_gguf):
    checkpoint = open_pooling(tiny_gguf)
    assert read_facts(checkpoint).task is None
    assert reading.pooling_config(checkpoint, "embed").modes == ("lasttoken",)
    assert reading.pooling_weights(checkpoint).config.tied
    assert encode(tiny_gguf, TEXTS) == encode(tiny, TEXTS)
    with pytest.raises(ModelError, match="no head that scores a pair"):
        reading.pooling_config(checkpoint, "rerank")


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (make_embedder, {"dense": [(32, "Tanh")]}, "a Dense module"),
        (make_embedder, {"modes": ["max"]}, "the pooling max"),
        (make_cross_encoder, {"family": "qwen3"}, "a score on its last token"),
    ],
)
def test_what_gguf_cannot_express_is_not_converted(make, options, message, tmp_path):
    with pytest.raises(ModelError, match=f"{message}, which GGUF cannot express"):
        to_gguf(make(tmp_path / "model", **options), tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()


def test_rope_scaling_cannot_lengthen_a_table_of_positions(reranker):
    longer = open_checkpoint(str(reranker), Cache(), rope=RopeOverride.of("linear", 4))
    with pytest.raises(ModelError, match="no RoPE; leave out --rope-scaling"):
        read_facts(longer)
