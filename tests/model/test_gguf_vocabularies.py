"""The tokenizers that we rebuild from a GGUF file give llama.cpp's ids and text."""

import contextlib
import io
import random
from functools import cache

import gguf
import pytest
import sentencepiece

from arriero.backends.llamacpp.entrypoint import gguf_tokenizer
from arriero.backends.llamacpp.model import Model
from arriero.errors import ModelError, OptionError
from arriero.model.cache import Cache
from arriero.model.checkpoint import load_tokenizer, open_checkpoint
from arriero.model.formats.gguf_header import END_IDS_KEY
from arriero.model.tokenizer.sentencepiece_vocabulary import BYTE_TEXTS
from tests.support.checkpoints import CORPUS, ONE_THREAD, rewrite_gguf
from tests.support.no_llamacpp import without_llamacpp

Kind = gguf.TokenType
WORDS = " ".join(CORPUS).split()
ODD = [*" \n\t\0.,'/<>[]▁é龘🦙٣½\u00a0", "  ", " " * 7, "\r\n", "'ll", "12345", "aaaaa", "<0x41>"]
ADDED = {
    "[INST]": Kind.CONTROL,
    "[INST]x": Kind.USER_DEFINED,
    "<tool▁call>": Kind.USER_DEFINED,
    "<|im_end|>": Kind.NORMAL,
    "▁<PRE>": Kind.NORMAL,
    "[PAD7]": Kind.UNUSED,
    ",▁": Kind.NORMAL,  # Spans two words.
    ",▁the": Kind.NORMAL,
}


def random_texts(specials, count=300):
    rng = random.Random(0)
    for _ in range(count):
        kinds = rng.choices([WORDS, [" "], ODD, specials], [5, 4, 4, 1], k=rng.randrange(30))
        yield "".join(map(rng.choice, kinds))


@cache
def sentencepiece_keys():
    """Trained with Llama 2's settings, with tokens added as Mistral and fine-tunes add them."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=proto,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    tokens = [*map(model.id_to_piece, range(700)), *ADDED]
    kinds = [Kind.UNKNOWN, Kind.CONTROL, Kind.CONTROL, *[Kind.BYTE] * 256, *[Kind.NORMAL] * 441]
    return {
        "model": "llama",
        "tokens": tokens,
        "scores": [*map(model.get_score, range(700)), *[0.0] * len(ADDED)],
        "token_type": [*map(int, [*kinds, *ADDED.values()])],
        **dict.fromkeys(["pre", "merges", "add_bos_token"]),
        **dict.fromkeys(f"{role}_token_id" for role in ("bos", "eos", "eot", "eom")),
    }


@pytest.fixture
def with_keys(tiny_gguf, tmp_path):
    """A file of which only the tokenizer is usable."""

    def write(keys, **general):
        changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        changes |= {f"general.{key}": value for key, value in general.items()}
        path = rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", changes | {END_IDS_KEY: None})
        return open_checkpoint(str(path), Cache(tmp_path))

    return write


def load_without_llamacpp(checkpoint):
    with without_llamacpp():
        return load_tokenizer(checkpoint, lambda: gguf_tokenizer(checkpoint))[0]


def assert_same_as_llamacpp(checkpoint, specials):
    ours = load_without_llamacpp(checkpoint)
    with contextlib.closing(Model(checkpoint.fetch(), ONE_THREAD, vocab_only=True)) as model:
        theirs = model.tokenizer()
        for name in ("size", "bos_id", "adds_bos", "eos_id", "end_ids", "special_ids"):
            assert getattr(ours, name) == getattr(theirs, name), name
        for token in range(ours.size + 1):
            assert ours.piece(token) == theirs.piece(token)
        for text in random_texts(specials):
            assert ours.encode(text) == theirs.encode(text), text


@pytest.mark.parametrize(
    "changes",
    [{}, {"scores": None}, {"add_space_prefix": False, "add_bos_token": False, "eos_token_id": 9}],
    ids=["as trained", "all ties", "no prefix"],
)
def test_sentencepiece(changes, with_keys):
    checkpoint = with_keys(sentencepiece_keys() | changes)
    assert_same_as_llamacpp(checkpoint, ["<s>", "</s>", "<unk>", " <PRE>", *ADDED])


@pytest.mark.parametrize("pre", ["llama-bpe", "tekken", "qwen2", "smollm"])
def test_byte_level(pre, with_keys):
    checkpoint = with_keys({"pre": pre, "add_bos_token": None})
    assert_same_as_llamacpp(checkpoint, ["<|begin_of_text|>", "<|eot_id|>", "<|eot_id"])


@pytest.mark.parametrize("kind", ["pre-tokenizer", "Phi-3", "no byte fallback"])
def test_a_tokenizer_that_needs_llamacpp_names_the_extra(kind, with_keys):
    keys = {"pre": "falcon"} if kind == "pre-tokenizer" else dict(sentencepiece_keys())
    if kind == "no byte fallback":
        keys["tokens"] = [text.lower() if text in BYTE_TEXTS else text for text in keys["tokens"]]
    with pytest.raises(OptionError, match=r"The tokenizer of .* needs .*'\.\[llamacpp\]'"):
        load_without_llamacpp(with_keys(keys, name=kind))


@pytest.mark.parametrize("scores", [[1.0], "high", 3])
def test_damaged_scores_are_refused(scores, with_keys):
    with pytest.raises(ModelError, match="tokenizer is damaged"):
        load_without_llamacpp(with_keys(sentencepiece_keys() | {"scores": scores}))
