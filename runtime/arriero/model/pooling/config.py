"""What a pooling model's own files say about its use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

PoolingTask = Literal["embed", "rerank"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Pair = tuple[str | list[int], str]
"""A query, or its tokens from `split`, and a document."""


@dataclass(frozen=True)
class PoolingConfig:
    task: PoolingTask
    modes: tuple[PoolingMode, ...]
    """How the tokens' hidden states become one vector, by sentence-transformers' names. The
    results of several are concatenated."""
    dimensions: int
    """Of the result, after the head. A reranker has 1."""
    normalize: bool = False
    """Whether an embedding is scaled to length 1."""
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled with the text's."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """Texts to put before an input, by name."""
    default_prompt: str | None = None
    """The name of the prompt for a request that names none."""


@dataclass(slots=True)
class Encoding:
    """One input, with its special tokens."""

    tokens: list[int]
    first_segment: int | None = None
    """In a pair, the count of tokens with token type 0. The rest have type 1. None if all are 0."""
    unpooled: int = 0
    """The count of leading tokens, a prompt's, that pooling leaves out."""


class PoolingTokenizer(Protocol):
    """Tokenizes as sentence-transformers does. Safe on any thread, and releases the GIL."""

    @property
    def size(self) -> int: ...

    def encode(
        self,
        inputs: Sequence[str] | Sequence[Pair],
        prompt: str = "",
        truncate_to: int | None = None,
        keep: Literal["start", "end"] = "start",
    ) -> list[Encoding]:
        """`prompt` goes before each text, or before each query that is a text.

        Truncation keeps the special tokens, and shortens the longer side of a pair first.
        """

    def split(self, text: str) -> list[int]:
        """The text's own tokens, with no special ones added."""

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """For each token of `encode([text])`, its span of UTF-8 bytes. (0, 0) if it was added."""

    def decode(self, tokens: list[int]) -> str:
        """The text, with special tokens spelt out."""

    def spelling(self, token: int) -> str:
        """The token as the model's files write it, such as ##ing."""
