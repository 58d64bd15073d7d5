"""The tokenizer interface that all file formats and libraries share."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

# Some models flag these as special. They are part of the answer, so they must stay in its text.
_VISIBLE_MARKERS = (b"<tool_call>", b"</tool_call>", b"<think>", b"</think>")


class Vocabulary(Protocol):
    @property
    def special_ids(self) -> Iterable[int]: ...

    def encode(self, text: str) -> list[int]:
        """Token ids, with no BOS added. Special tokens written in the text are recognised."""

    def piece(self, token: int) -> bytes:
        """The token's bytes, which may be part of a character. Empty for an unused id."""

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """For each token of `encode(text)`, the span of UTF-8 bytes that it stands for."""


def offsets_of_pieces(text: str, pieces: Iterable[bytes]) -> list[tuple[int, int]]:
    """`Vocabulary.offsets`, for a vocabulary whose pieces spell the text."""
    data, ends = text.encode(), [0]
    for piece in pieces:
        if not data.startswith(piece, ends[-1]):
            piece = piece.removeprefix(b" ")  # SentencePiece puts a space before a text.
        ends.append(min(len(data), ends[-1] + len(piece)))
    return list(itertools.pairwise(ends))


class Tokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        size: int,
        bos_id: int | None,
        adds_bos: bool,
        eos_id: int | None,
        end_ids: Iterable[int],
        named_tokens: Mapping[str, str] | None = None,
        spelling: Callable[[int], str] | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.piece = vocabulary.piece
        self.size = size
        """The width of the model's logits, which may exceed the tokens that are defined."""
        # An id outside the vocabulary counts as unset, as it does in llama.cpp.
        self.bos_id = bos_id if bos_id is not None and 0 <= bos_id < size else None
        self.eos_id = eos_id if eos_id is not None and 0 <= eos_id < size else None
        self.adds_bos = adds_bos and self.bos_id is not None
        self.end_ids = frozenset(t for t in (*end_ids, eos_id) if t is not None and 0 <= t < size)
        """Every token that ends a reply."""
        self.special_ids = self.end_ids | {
            token for token in vocabulary.special_ids if self.piece(token) not in _VISIBLE_MARKERS
        }
        self.named_tokens = dict(named_tokens or {})
        """What chat templates know by name beside the BOS and EOS, such as `pad_token`."""
        self.spelling = spelling or (lambda token: self.decode([token]))
        """A token as the model's files write it, such as `Ġthe`."""

    def encode(self, text: str, *, add_bos: bool = True, keep_last: int | None = None) -> list[int]:
        """Token ids, with one BOS if the model wants it, whether or not the text spells it out."""
        return self.as_prompt(self.vocabulary.encode(text), add_bos=add_bos, keep_last=keep_last)

    def as_prompt(self, tokens: list[int], *, add_bos: bool, keep_last: int | None) -> list[int]:
        """Adds the BOS, and truncates from the left to `keep_last` tokens while keeping it."""
        if add_bos and self.adds_bos and self.bos_id is not None and tokens[:1] != [self.bos_id]:
            tokens = [self.bos_id, *tokens]
        if keep_last and len(tokens) > keep_last:
            head = tokens[:1] if self.adds_bos and tokens[0] == self.bos_id else []
            tokens = head + tokens[len(tokens) - keep_last + len(head) :]
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, with special tokens spelt out."""
        return b"".join(map(self.piece, tokens)).decode(errors="replace")
