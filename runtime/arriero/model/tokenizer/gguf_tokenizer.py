"""The tokenizer and chat template that a GGUF file carries."""

import re
from collections.abc import Callable
from typing import Any

import tokenizers
from gguf.constants import TokenType

from arriero.errors import ModelError
from arriero.model.formats.gguf_header import END_IDS_KEY
from arriero.model.tokenizer.base import Tokenizer, Vocabulary
from arriero.model.tokenizer.fast_vocabulary import FastVocabulary
from arriero.model.tokenizer.gguf_special_tokens import kinds_and_end_ids, named_tokens
from arriero.model.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from arriero.model.tokenizer.sentencepiece_vocabulary import (
    BYTE_TEXTS,
    SPECIAL_KINDS,
    SentencePieceVocabulary,
)
from arriero.planning.architectures import NATIVE_FAMILIES


def needs_llamacpp(metadata: dict[str, Any]) -> bool:
    """Whether the file's tokenizer is of a kind that is not rebuilt here."""
    keys = tokenizer_keys(metadata)
    if keys.get("model") != "llama":
        return keys.get("model") != "gpt2" or keys.get("pre") not in PRE_TOKENIZERS
    # llama.cpp has rules of its own for other families, and finds Phi-3's by the model's name.
    return (
        metadata.get("general.architecture") not in NATIVE_FAMILIES.values()
        or bool(re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE))
        or bool(set(BYTE_TEXTS).difference(keys.get("tokens", ())))
    )


def tokenizer_from_gguf(metadata: dict[str, Any], fallback: Callable[[], Tokenizer]) -> Tokenizer:
    """`fallback` loads a kind of tokenizer that is not rebuilt here."""
    keys = tokenizer_keys(metadata)
    if not isinstance(keys.get("tokens"), list):
        raise ModelError("The GGUF file holds no tokenizer; use one that does.")
    if needs_llamacpp(metadata):
        tokenizer = fallback()
    else:
        try:
            tokenizer = _sentencepiece(keys) if keys["model"] == "llama" else _byte_level(keys)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise ModelError(
                f"The GGUF file's tokenizer is damaged ({error}); download or convert it again."
            ) from error
    return Tokenizer(
        tokenizer.vocabulary,
        size=tokenizer.size,
        bos_id=tokenizer.bos_id,
        adds_bos=tokenizer.adds_bos,
        eos_id=tokenizer.eos_id,
        end_ids=[*tokenizer.end_ids, *metadata.get(END_IDS_KEY, ())],
        named_tokens=named_tokens(keys),
        spelling=keys["tokens"].__getitem__,
    )


def tokenizer_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def _sentencepiece(keys: dict[str, Any]) -> Tokenizer:
    """A key that is missing or out of range has llama.cpp's default."""
    tokens = keys["tokens"]
    scores = list(map(float, keys.get("scores") or [0] * len(tokens)))
    kinds, end_ids = kinds_and_end_ids(keys)
    bos, eos = keys.get("bos_token_id", 1), keys.get("eos_token_id", 2)
    return Tokenizer(
        SentencePieceVocabulary(tokens, scores, kinds, bool(keys.get("add_space_prefix", True))),
        size=len(tokens),
        bos_id=bos if bos < len(tokens) else 1,
        adds_bos=keys.get("add_bos_token", True),
        eos_id=eos if eos < len(tokens) else 2,
        end_ids=end_ids,
    )


def _byte_level(keys: dict[str, Any]) -> Tokenizer:
    pre = PRE_TOKENIZERS[keys["pre"]]
    kinds, end_ids = kinds_and_end_ids(keys)
    return Tokenizer(
        _rebuild(keys["tokens"], kinds, keys["merges"], pre),
        size=len(keys["tokens"]),
        bos_id=keys.get("bos_token_id"),
        adds_bos=keys.get("add_bos_token", pre.adds_bos),
        eos_id=keys.get("eos_token_id"),
        end_ids=end_ids,
    )


def _rebuild(
    tokens: list[str], kinds: list[int], merges: list[str], pre: PreTokenizer
) -> Vocabulary:
    fast = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {text: token for token, text in enumerate(tokens) if kinds[token] != TokenType.UNUSED},
            [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)],
            ignore_merges=pre.ignore_merges,
        )
    )
    fast.pre_tokenizer = pre.build()
    if pre.nfc:
        fast.normalizer = tokenizers.normalizers.NFC()
    fast.add_tokens(
        [
            tokenizers.AddedToken(text, special=kind != TokenType.USER_DEFINED, normalized=False)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in SPECIAL_KINDS
        ]
    )
    return FastVocabulary(fast, byte_level=True)


def chat_templates_from_gguf(metadata: dict[str, Any]) -> dict[str, str]:
    prefix = "tokenizer.chat_template"
    return {
        key[len(prefix) + 1 :] or "default": value
        for key, value in metadata.items()
        if key.startswith(prefix) and isinstance(value, str)
    }
