"""The tokenizers that we rebuild from a GGUF file give llama.cpp's ids and text."""

import contextlib
import io
import itertools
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
from arriero.model.tokenizer import gguf_special_tokens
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


def assert_same_as_llamacpp(checkpoint, specials, texts=300):
    ours = load_without_llamacpp(checkpoint)
    with contextlib.closing(Model(checkpoint.fetch(), ONE_THREAD, vocab_only=True)) as model:
        theirs = model.tokenizer()
        for name in ("size", "bos_id", "adds_bos", "eos_id", "end_ids", "special_ids"):
            assert getattr(ours, name) == getattr(theirs, name), name
        for token in range(ours.size + 1):
            assert ours.piece(token) == theirs.piece(token)
        for text in random_texts(specials, texts):
            assert ours.encode(text) == theirs.encode(text), text
    return ours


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


@pytest.fixture(params=["llama", "gpt2"])
def with_tokens(request, with_keys, tiny_gguf):
    """Adds tokens to each kind of vocabulary, and compares it with llama.cpp's reading of it."""
    base = sentencepiece_keys()
    if request.param == "gpt2":
        metadata = open_checkpoint(str(tiny_gguf), Cache()).metadata
        base = {key: metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type")}
        base["pre"] = "qwen2"

    def load(texts, kind=Kind.NORMAL, **roles):
        # llama.cpp takes any one of several spellings of a role, so the base must offer none.
        tokens = [text.replace("<PRE>", "<x>") for text in base["tokens"]]
        texts = [text for text in texts if text not in tokens]
        tokens += texts
        keys = base | {"tokens": tokens, "scores": None}
        keys["token_type"] = [*base["token_type"], *[int(kind)] * len(texts)]
        for role, token in roles.items():
            keys[f"{role}_token_id"] = tokens.index(token) if isinstance(token, str) else token
        ours = assert_same_as_llamacpp(with_keys(keys), texts, texts=20)
        return ours, {tokens[token] for token in ours.end_ids} & {*texts}

    return load


QWEN_CODER = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]
QWEN_CODER_ENDS = ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|endoftext|>"]
HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]


@pytest.mark.parametrize("kind", [Kind.USER_DEFINED, Kind.CONTROL, Kind.NORMAL, Kind.UNUSED])
def test_a_coders_padding_and_separators_end_a_reply(kind, with_tokens):
    ours, ends = with_tokens([*QWEN_CODER, *QWEN_CODER_ENDS], kind)
    assert ends == {*QWEN_CODER_ENDS}
    assert ours.special_ids >= {*ours.encode("".join(QWEN_CODER), add_bos=False)}


def test_a_key_wins_over_a_spelling(with_tokens):
    texts = [*QWEN_CODER, *QWEN_CODER_ENDS, "<a>", "<b>", "<c>", "<d>"]
    roles = {"fim_pad": "<a>", "fim_rep": 9999, "fim_sep": "<b>", "eom": "<c>"}
    ours, ends = with_tokens(texts, prefix="<d>", fim_suf="<d>", padding="<d>", **roles)
    assert ends == {"<a>", "<b>", "<c>", "<|repo_name|>", "<|endoftext|>"}
    assert ours.named_tokens == {"pad_token": "<d>"}


@pytest.mark.parametrize("ends", [{"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"}])
def test_the_end_of_one_harmony_message_is_not_the_end_of_the_reply(ends, with_tokens):
    ours, found = with_tokens([*HARMONY, *sorted(ends)], Kind.CONTROL, eot="<|end|>")
    assert found == ends
    assert ours.special_ids.isdisjoint(ours.encode("".join(HARMONY), add_bos=False))
    assert with_tokens([*HARMONY, min(ends)])[1] == {"<|end|>", min(ends)}


@pytest.mark.parametrize("marker", ["<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'])
def test_the_closing_strike_tag_is_text_in_some_families(marker, with_tokens):
    ours, _ = with_tokens(["</s>", marker], Kind.CONTROL, eos=marker)
    assert b"</s>" not in map(ours.piece, ours.special_ids)


def test_every_spelling_that_we_know_means_the_same_to_llamacpp(with_tokens):
    roles = [role.texts.split() for role in gguf_special_tokens._ROLES]
    ends = gguf_special_tokens._END_TEXTS
    for texts in itertools.zip_longest(*roles, ends[::2], ends[1::2]):
        with_tokens([text for text in texts if text])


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
