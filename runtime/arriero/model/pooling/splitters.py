"""Turns texts into tokens and back, with no special tokens added."""

from collections.abc import Collection
from typing import Protocol

import tokenizers
from tokenizers import decoders, pre_tokenizers

from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.fast_vocabulary import FastVocabulary


class Splitter(Protocol):
    @property
    def special_ids(self) -> Collection[int]: ...

    def split(self, texts: list[str]) -> list[list[int]]: ...

    def offsets(self, text: str) -> list[tuple[int, int]]: ...

    def decode(self, tokens: list[int]) -> str: ...

    def spelling(self, token: int) -> str: ...


class FastSplitter:
    """Any tokenizer of the tokenizers library. This turns off its padding and truncation."""

    def __init__(self, fast: tokenizers.Tokenizer) -> None:
        self._fast, self._vocabulary = fast, FastVocabulary(fast, byte_level=False)
        self.special_ids = frozenset(self._vocabulary.special_ids)

    def split(self, texts: list[str]) -> list[list[int]]:
        # The batch call releases the GIL, and the fast one computes no offsets.
        return [each.ids for each in self._fast.encode_batch_fast(texts, add_special_tokens=False)]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return self._vocabulary.offsets(text)

    def decode(self, tokens: list[int]) -> str:
        return str(self._fast.decode(tokens, skip_special_tokens=False))

    def spelling(self, token: int) -> str:
        return self._fast.id_to_token(token) or ""


class PlainSplitter:
    """The tokenizer of a model that generates text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special_ids = tokenizer.special_ids

    def split(self, texts: list[str]) -> list[list[int]]:
        return list(map(self._tokenizer.vocabulary.encode, texts))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return self._tokenizer.vocabulary.offsets(text)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)

    def spelling(self, token: int) -> str:
        return self._tokenizer.spelling(token)


def split_at_spaces(fast: tokenizers.Tokenizer, space_prefix: bool = True) -> None:
    """As transformers sets up XLM-R's tokenizer: runs of spaces, and those at the ends, vanish."""
    scheme = "always" if space_prefix else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    fast.pre_tokenizer = pre_tokenizers.Sequence(steps)
    fast.decoder = decoders.Metaspace(prepend_scheme=scheme)
