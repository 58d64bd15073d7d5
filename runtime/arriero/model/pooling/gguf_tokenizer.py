"""A pooling model's tokenizer in a GGUF file, rebuilt to give the original's tokens."""

from collections.abc import Callable
from typing import Any

import tokenizers
from gguf.constants import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers

from arriero.errors import ModelError
from arriero.model.pooling import gguf_keys
from arriero.model.pooling.splitters import FastSplitter, PlainSplitter, split_at_spaces
from arriero.model.pooling.tokenizer import Frame, FramingTokenizer, from_fast
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.gguf_tokenizer import tokenizer_from_gguf, tokenizer_keys
from arriero.planning.architectures import GGUF_ENCODERS

WORD_START = "▁"  # GGUF's WordPiece marks a word's first piece with it, and not the others with ##.

_SPLIT_AS_GPT2 = ("roberta-bpe", "jina-v1-en", "jina-v2-code", "jina-v2-de", "jina-v2-es")
# GGUF's spelling of each role, and llama.cpp's default.
_BERT_IDS = {"bos": 101, "seperator": 102, "unknown": 100, "padding": 0, "mask": 103}


def from_gguf(metadata: dict[str, Any], fallback: Callable[[], Tokenizer]) -> FramingTokenizer:
    keys, types = tokenizer_keys(metadata), gguf_keys.own_settings(metadata).token_types
    is_encoder = metadata.get("general.architecture") in GGUF_ENCODERS
    try:
        if types is not None:
            fast = tokenizers.Tokenizer.from_str(metadata[gguf_keys.TOKENIZER_KEY])
            return from_fast(fast, len(keys["tokens"]), types)
        if keys.get("model") == "bert":
            return _wordpiece(keys)
        if keys.get("model") == "t5":
            return _unigram(keys)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ModelError(
            f"The GGUF file's tokenizer is damaged ({error}); download or convert it again."
        ) from error
    if keys.get("pre") in _SPLIT_AS_GPT2:
        metadata = metadata | {"tokenizer.ggml.pre": "gpt-2"}
    plain = tokenizer_from_gguf(metadata, fallback)
    # Early converters did not say that RoBERTa's tokenizer adds these.
    is_roberta = is_encoder and keys["tokens"][:3] == ["<s>", "<pad>", "</s>"]
    start = plain.bos_id if keys.get("add_bos_token", is_roberta or plain.adds_bos) else None
    end = plain.eos_id if keys.get("add_eos_token", is_roberta) else None
    single, pair = _frames(start, end, keys.get("add_sep_token", is_roberta))
    return FramingTokenizer(plain.size, PlainSplitter(plain), single, pair)


def _frames(start: int | None, end: int | None, doubled: bool) -> tuple[Frame, Frame]:
    """A pair has the end token between its texts, and RoBERTa's has it twice."""
    starts, ends = ([] if token is None else [token] for token in (start, end))
    return Frame(starts, [], ends), Frame(starts, ends * (1 + doubled), ends)


def _id(keys: dict[str, Any], role: str, default: int | None) -> int | None:
    values = (keys.get(f"{role}_token_id"), default)
    return next((v for v in values if isinstance(v, int) and 0 <= v < len(keys["tokens"])), None)


def _kinds(keys: dict[str, Any]) -> list[int]:
    return list(keys.get("token_type") or [TokenType.NORMAL] * len(keys["tokens"]))


def _add_tokens(fast: tokenizers.Tokenizer, texts: list[str], kinds: list[int]) -> None:
    """Those that are found in the text before it is split."""
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    fast.add_tokens(
        [
            tokenizers.AddedToken(text, special=kind in special, normalized=kind not in special)
            for text, kind in zip(texts, kinds, strict=True)
            if kind in (*special, TokenType.USER_DEFINED)
        ]
    )


def _wordpiece(keys: dict[str, Any]) -> FramingTokenizer:
    defaults = _BERT_IDS | {"bos": keys.get("cls_token_id", _BERT_IDS["bos"])}
    ids, kinds = {role: _id(keys, role, token) for role, token in defaults.items()}, _kinds(keys)
    for token in ids.values():
        if token is not None and keys["tokens"][token].startswith(("[", "<")):
            kinds[token] = TokenType.CONTROL
    texts = list(map(_as_in_bert, keys["tokens"], kinds))
    # Most files do not say. An uncased vocabulary has next to no capitals.
    capitals = sum(text != text.lower() for text in texts if not text.endswith("]"))
    lowercase = keys.get("normalizer.lowercase", capitals < len(texts) / 100)
    vocabulary = {text: token for token, text in enumerate(texts)}
    fast = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=texts[ids["unknown"] or 0]))
    accents = keys.get("normalizer.strip_accents")
    fast.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=accents)
    fast.pre_tokenizer, fast.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    _add_tokens(fast, texts, kinds)
    single, pair = _frames(ids["bos"], ids["seperator"], doubled=False)
    if keys.get("token_type_count", 1) > 1:
        pair = Frame(pair.start, pair.middle, pair.end, second_type_from=len(pair.middle))
    return FramingTokenizer(len(texts), FastSplitter(fast), single, pair)


def _as_in_bert(text: str, kind: int) -> str:
    if kind in (TokenType.CONTROL, TokenType.UNKNOWN):
        return text
    return text[1:] if text.startswith(WORD_START) and text != WORD_START else f"##{text}"


def _unigram(keys: dict[str, Any]) -> FramingTokenizer:
    texts = keys["tokens"]
    scored = list(zip(texts, keys["scores"], strict=True))
    fast = tokenizers.Tokenizer(models.Unigram(scored, _id(keys, "unknown", 2)))
    if charsmap := keys.get("precompiled_charsmap"):  # Its bytes may be stored as signed.
        fast.normalizer = normalizers.Precompiled(bytes(byte & 0xFF for byte in charsmap))
    split_at_spaces(fast, keys.get("add_space_prefix", True))
    _add_tokens(fast, texts, _kinds(keys))
    start = _id(keys, "bos", None) if keys.get("add_bos_token", True) else None
    end = _id(keys, "eos", 1) if keys.get("add_eos_token", True) else None
    single, pair = _frames(start, end, keys.get("add_sep_token", start is not None))
    return FramingTokenizer(len(texts), FastSplitter(fast), single, pair)
