"""The tokenizer and chat template that a GGUF file carries."""

from collections.abc import Callable
from typing import Any

import tokenizers
from gguf.constants import TokenType

from arriero.errors import ModelError
from arriero.model.formats.gguf_header import END_IDS_KEY
from arriero.model.tokenizer.base import Tokenizer, Vocabulary
from arriero.model.tokenizer.fast_vocabulary import FastVocabulary
from arriero.model.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

_END_TEXTS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
}


def tokenizer_from_gguf(metadata: dict[str, Any], fallback: Callable[[], Tokenizer]) -> Tokenizer:
    """`fallback` loads a kind of tokenizer that is not rebuilt here."""
    keys = {k.removeprefix("tokenizer.ggml."): v for k, v in metadata.items()}
    if not isinstance(keys.get("tokens"), list):
        raise ModelError("The GGUF file holds no tokenizer; use one that does.")
    pre = PRE_TOKENIZERS.get(keys.get("pre", ""))
    if keys.get("model") != "gpt2" or pre is None:
        other = fallback()
        return Tokenizer(
            other.vocabulary,
            size=other.size,
            bos_id=other.bos_id,
            adds_bos=other.adds_bos,
            eos_id=other.eos_id,
            end_ids=metadata.get(END_IDS_KEY) or other.end_ids,
        )

    tokens: list[str] = keys["tokens"]
    kinds: list[int] = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    try:
        vocabulary = _rebuild(tokens, kinds, keys["merges"], pre)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(
            f"The GGUF file's tokenizer is damaged ({error}); download or convert it again."
        ) from error
    return Tokenizer(
        vocabulary,
        size=len(tokens),
        bos_id=keys.get("bos_token_id"),
        adds_bos=keys.get("add_bos_token", pre.adds_bos),
        eos_id=keys.get("eos_token_id"),
        end_ids=metadata.get(END_IDS_KEY)
        or [
            *(keys[key] for key in ("eot_token_id", "eom_token_id") if key in keys),
            *(token for token, text in enumerate(tokens) if text in _END_TEXTS),
        ],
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
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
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
