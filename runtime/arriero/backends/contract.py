"""What the engine asks of a backend. tests/backends/test_conformance.py holds backends to it.

Only plain numbers cross this boundary. Logits never do, so a backend may sample on its device, and
every size has a bound in `Capacity`, so it may compile a few fixed shapes ahead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 256
MIN_TEMPERATURE = 1e-5  # Any lower is greedy in all but name, and overflows float32.
NO_TOKEN = "The model gave no token a finite score; try other weights or KV types."


@dataclass(frozen=True)
class Capacity:
    slots: int
    """Sequences that can run at once."""
    sequence_tokens: int
    total_tokens: int
    """Over all slots, each rounded up to whole pages."""
    step_tokens: int
    step_outputs: int
    """Positions in one step at which a token is drawn or scored."""
    page_tokens: int = 1
    host_tokens: int = 0
    """That `save` may hold in host memory at once. With 0, it and `restore` are never called."""
    spare_slots: int = 0
    """More slots, so that finished sequences can keep their KV. Any slot may be in a step."""
    shares_pages: bool = False
    """What `share` gives counts once in `total_tokens`. Otherwise it counts for each holder."""

    @property
    def all_slots(self) -> int:
        """Slots are numbered from 0."""
        return self.slots + self.spare_slots


@dataclass(frozen=True)
class Description:
    backend: str
    device: Literal["cpu", "gpu", "tpu"]
    dtype: str


@dataclass(frozen=True)
class Watermark:
    gamma: float = 0.5
    """The share of the vocabulary that is favoured."""
    delta: float = 2.0
    """What is added to those logits."""


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of the fields. backends/sampler.py is the reference."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    watermark: Watermark | None = None
    repetition_penalty: float = 1.0
    """Over the prompt and the output."""
    relative_frequency_penalty: float = 0.0
    """TGI's: times a token's share of the prompt and the output."""
    frequency_penalty: float = 0.0
    """OpenAI's: times a token's count in the output."""
    presence_penalty: float = 0.0
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    """A draw depends on this, the position and the logits, and on nothing else."""
    logprobs: Literal["none", "raw", "processed"] = "none"
    """Whether they are taken before all of the above, or after."""
    top_logprobs: int = 0


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step: `history[start:end]`, then `drafts`."""

    slot: int
    history: Sequence[int]
    """The prompt and the output so far. Borrowed for the step; not to be changed.

    It is a list, except that with `Capacity.shares_pages` only its slices are sure to be.
    """
    start: int
    """The slot holds exactly `history[:start]`."""
    end: int
    prompt_length: int
    sampling: Sampling
    draw: bool = False
    """Draw the token after `history`, and one more after each draft that the draws confirm."""
    drafts: Sequence[int] = ()
    allowed: bytes | None = None
    """A grammar's mask for the draw: bit i % 8 of byte i // 8 allows token i. Never with drafts."""
    scored: range = range(0)
    """Positions in this chunk at which to score the history's next token, by raw logprob."""

    @property
    def tokens(self) -> list[int]:
        return [*self.history[self.start : self.end], *self.drafts]

    @property
    def outputs(self) -> list[int]:
        """The positions whose logits are needed, in order."""
        drawn = range(self.end - 1, self.end + len(self.drafts)) if self.draw else ()
        return [*self.scored, *drawn]


@dataclass(slots=True)
class Choice:
    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens and their logprobs, best first."""


@dataclass(slots=True)
class ChunkResult:
    drawn: list[Choice] = field(default_factory=list)
    scored: list[Choice] = field(default_factory=list)
    error: str | None = None
    """Why this sequence cannot go on. The others in the step are not affected."""


class Backend(Protocol):
    """Called from one thread. An exception means that the backend can no longer be used."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def description(self) -> Description: ...

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """Appends each chunk, with all its drafts, to its slot. A slot appears at most once."""

    def share(self, source: int, target: int, length: int) -> int:
        """Gives the empty `target` the first `length` tokens of `source`, without needing room.

        Returns how many it got, which may be rounded down to whole pages.
        """

    def truncate(self, slot: int, length: int) -> int:
        """Cuts a slot back. Returns the new length, rounded down if it falls in a shared page."""

    def save(self, slot: int) -> object:
        """A copy of the slot's KV in host memory."""

    def restore(self, slot: int, saved: object) -> bool:
        """Fills an empty slot, for which there is room. It stays empty if this fails."""

    def release(self, slot: int) -> None: ...

    def close(self) -> None: ...
