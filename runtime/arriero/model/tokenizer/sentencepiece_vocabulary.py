"""A GGUF file's SentencePiece vocabulary, which splits text exactly as llama.cpp does.

The tokenizers library ranks pairs, where SentencePiece scores what they join into and takes the
leftmost of equals. The two disagree on runs such as indentation.
"""

import functools
import heapq
import re
from collections.abc import Iterator

from gguf.constants import TokenType

from arriero.model.tokenizer.base import offsets_of_pieces
from arriero.model.tokenizer.fast_vocabulary import BYTE_TOKEN

SPECIAL_KINDS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
"""Tokens that are found in the text as they are spelt, before it is split."""
BYTE_TEXTS = [f"<0x{byte:02X}>" for byte in range(256)]

_SPACE = "▁"
_CACHED_WORDS, _CACHED_WORD_LENGTH = 8192, 24


class SentencePieceVocabulary:
    def __init__(
        self, tokens: list[str], scores: list[float], kinds: list[int], space_prefix: bool
    ) -> None:
        self._ids = {text: token for token, text in enumerate(tokens)}
        self._scores = dict(zip(tokens, scores, strict=True))
        self._pieces = [_piece(text, kind) for text, kind in zip(tokens, kinds, strict=True)]
        self._byte_ids = [self._ids[text] for text in BYTE_TEXTS]
        self._prefix = _SPACE * space_prefix
        self.special_ids = [token for token, kind in enumerate(kinds) if kind == TokenType.CONTROL]

        self._specials = {
            text for text, kind in zip(tokens, kinds, strict=True) if text and kind in SPECIAL_KINDS
        }
        self._special_lengths = sorted({len(text) for text in self._specials}, reverse=True)
        self._special_start = re.compile(_any_of({text[0] for text in self._specials}))
        # A word ends before a space, unless some token has that character before a space.
        joined = {text[at - 1] for text in tokens for at in _inner_spaces(text)}
        self._word_end = re.compile(f"(?={_SPACE})(?<!{_any_of(joined)})")
        self._encode_short_word = functools.lru_cache(_CACHED_WORDS)(self._encode_word)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for plain, special in self._split_at_specials(text):
            if plain:
                for word in self._word_end.split(self._prefix + plain.replace(" ", _SPACE)):
                    short = len(word) <= _CACHED_WORD_LENGTH
                    tokens += self._encode_short_word(word) if short else self._encode_word(word)
            if special:
                tokens.append(self._ids[special])
        return tokens

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if 0 <= token < len(self._pieces) else b""

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return offsets_of_pieces(text, map(self.piece, self.encode(text)))

    def _split_at_specials(self, text: str) -> Iterator[tuple[str, str]]:
        """Each stretch of plain text, with the special token after it. Either may be empty."""
        done = 0
        for candidate in self._special_start.finditer(text):
            if (at := candidate.start()) >= done:
                for length in self._special_lengths:
                    if (special := text[at : at + length]) in self._specials:
                        yield text[done:at], special
                        done = at + length
                        break
        yield text[done:], ""

    def _encode_word(self, word: str) -> tuple[int, ...]:
        tokens: list[int] = []
        for part in self._merge(word):
            if part in self._ids:
                tokens.append(self._ids[part])
            else:
                tokens += (self._byte_ids[byte] for byte in part.encode())
        return tuple(tokens)

    def _merge(self, word: str) -> Iterator[str]:
        """Starts from characters, and joins the neighbours that make the best token, until none."""
        size = len(word)
        # The part that starts at `i` ends at `ends[i]`, or is gone if that is 0.
        # The part that ends at `i` starts at `starts[i]`.
        ends, starts = list(range(1, size + 1)), list(range(-1, size))
        offers: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if 0 < middle < size:
                start, end = starts[middle], ends[middle]
                if (score := self._scores.get(word[start:end])) is not None:
                    heapq.heappush(offers, (-score, start, middle, end))

        for middle in range(1, size):
            offer(middle)
        while offers:
            _, start, middle, end = heapq.heappop(offers)
            if ends[start] == middle and ends[middle] == end:
                ends[start], ends[middle], starts[end] = end, 0, start
                offer(start)
                offer(end)
        return (word[start:end] for start, end in enumerate(ends) if end)


def _piece(text: str, kind: int) -> bytes:
    if kind == TokenType.NORMAL:
        return text.replace(_SPACE, " ").encode()
    if kind == TokenType.BYTE and (byte := BYTE_TOKEN.fullmatch(text)):
        return bytes.fromhex(byte[1])
    return text.encode() if kind in SPECIAL_KINDS else b""


def _inner_spaces(text: str) -> Iterator[int]:
    at = 0
    while (at := text.find(_SPACE, at + 1)) > 0:
        yield at


def _any_of(characters: set[str]) -> str:
    """A pattern for one of them. With none, it never matches."""
    return f"[{re.escape(''.join(characters))}]" if characters else r"[^\s\S]"
