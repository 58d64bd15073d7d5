"""The interface between the engine and a backend, checked by tests/backends/test_conformance.py.

Only plain numbers cross this boundary. Logits never do, so a backend may sample on its device, and
every size has a bound in `Capacity`, so it may compile a few fixed shapes ahead of time.

A slot is the backend's storage for one sequence's KV. To draw a token is to sample it. To score a
token is to compute the logprob of one that is already known, as for prompt logprobs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeGuard

from arriero.model.adapters.adapter import Adapter

MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 256
MIN_TEMPERATURE = 1e-5  # A lower temperature is effectively greedy, and overflows float32.
NO_TOKEN = "The model gave no token a finite score; try other weights or KV types."


@dataclass(frozen=True)
class Capacity:
    slots: int
    """Sequences that can run at once."""
    sequence_tokens: int
    """The longest sequence, prompt and output together."""
    total_tokens: int
    """The size of the KV cache. Each slot's tokens count as rounded up to whole pages."""
    step_tokens: int
    """Tokens in one step, drafts included. This may be fewer than `slots`."""
    step_outputs: int
    """Positions in one step at which a token is drawn or scored."""
    page_tokens: int = 1
    host_tokens: int = 0
    """Tokens of KV that may be saved to host memory. Above 0, `SupportsHostCache` is required."""
    spare_slots: int = 0
    """Extra slots, so that finished sequences can keep their KV. Any slot may be in a step."""
    shares_pages: bool = False
    """Whether a prefix from `share` counts once in `total_tokens`, or once for each slot."""
    runs_ahead: bool = False
    """Whether the backend launches the next decode step before it returns from this one.

    Beside decodes, the engine then leaves a prompt's last token for the next step. The rest needs
    no result, so the backend can add the whole prompt to the step that it launches early.
    """
    lora_ranks: int = 0
    """The ranks of all loaded adapters may sum to this. Above 0, `SupportsAdapters` is required."""
    recurrent: bool = False
    """Whether a slot has a state that sums up all its tokens, and so cannot be cut back.

    `share` then gives all of the source, if `length` is all of it and is whole pages, and otherwise
    nothing. `truncate` to fewer tokens empties the slot. The engine sends no drafts, and keeps
    checkpoints by sharing a slot into a spare one.
    """
    window_tokens: int = 0
    """Above 0, the layers with a window may drop the KV that is over this far from a slot's end.

    `share` and `truncate` give 0 if the window before their `length` is gone. It is always there
    for the whole slot. Until the next step it is also there for a slot without its drafts.
    """
    window_cache_tokens: int = 0
    """What those layers hold, if they have a smaller cache. A backend never lets it run out."""
    host_state_tokens: int = 0
    """What a saved slot counts for in `host_tokens` beside its length, such as for its state."""

    @property
    def all_slots(self) -> int:
        """Slot numbers run from 0 to `all_slots - 1`."""
        return self.slots + self.spare_slots


@dataclass(frozen=True)
class Description:
    backend: str
    device: Literal["cpu", "gpu", "tpu"]
    dtype: str


@dataclass(frozen=True)
class Watermark:
    gamma: float = 0.5
    """The fraction of the vocabulary that is on the green list."""
    delta: float = 2.0
    """The bias that is added to the green list's logits."""


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters, applied in field order. backends/sampler.py is the reference."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    watermark: Watermark | None = None
    repetition_penalty: float = 1.0
    """Applies to tokens in the prompt or the output."""
    relative_frequency_penalty: float = 0.0
    """TGI's frequency penalty: multiplied by a token's share of the prompt and the output."""
    frequency_penalty: float = 0.0
    """OpenAI's frequency penalty: multiplied by a token's count in the output."""
    presence_penalty: float = 0.0
    temperature: float = 0.0
    """0 means greedy decoding."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    """A sampled token depends only on the seed, the position and the logits."""
    logprobs: Literal["none", "raw", "processed"] = "none"
    """Raw logprobs come from the model's logits, processed ones from after the fields above."""
    top_logprobs: int = 0


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step: `history[start:end]`, then `drafts`."""

    slot: int
    history: Sequence[int]
    """The prompt and the output so far. Borrowed for the step; not to be changed.

    It is a list. With `Capacity.shares_pages` it may be another sequence, whose slices are lists.
    """
    start: int
    """The slot holds exactly `history[:start]`."""
    end: int
    prompt_length: int
    sampling: Sampling
    draw: bool = False
    """Whether to sample the token after `history`, and one more after each accepted draft."""
    drafts: Sequence[int] = ()
    allowed: bytes | None = None
    """A grammar's mask for the draw: bit i % 8 of byte i // 8 allows token i. Never with drafts."""
    scored: range = range(0)
    """Positions in this chunk at which to report the raw logprob of the history's next token."""
    adapter: int = 0
    """The id of a LoRA adapter, or 0 for the base model. The slot's KV was made with the same."""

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
    """One drawn or scored token."""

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
        """Gives the empty `target` the first `length` tokens of `source`, using no new KV space.

        Returns how many it got, which may be rounded down to whole pages.
        """

    def truncate(self, slot: int, length: int) -> int:
        """Shortens a slot. Returns the new length, rounded down if it falls in a shared page."""

    def release(self, slot: int) -> None:
        """Empties a slot."""

    def close(self) -> None: ...


class SupportsHostCache(Protocol):
    """Optional methods of a backend, for swapping KV to host memory and back.

    They are called only if `Capacity.host_tokens` is above 0.
    """

    def save(self, slot: int) -> object:
        """Returns a copy of the slot's KV in host memory."""

    def restore(self, slot: int, saved: object) -> bool:
        """Fills an empty slot. The KV cache has space. On False, the slot must stay empty."""


class SupportsAdapters(Protocol):
    """Optional methods of a backend, for LoRA. Called only if `Capacity.lora_ranks` is above 0."""

    def add_adapter(self, adapter_id: int, adapter: Adapter) -> None:
        """Loads an adapter between steps. An id is above 0 and never reused. The ranks have room.

        On `ArrieroError` nothing has been loaded, and the backend can still be used.
        """

    def remove_adapter(self, adapter_id: int) -> None:
        """Frees its ranks. No later chunk names it, though slots may still hold its KV."""


def supports_host_cache(backend: Backend) -> TypeGuard[SupportsHostCache]:
    # Not isinstance: from Python 3.12 it misses methods that a wrapper forwards with __getattr__.
    return all(callable(getattr(backend, name, None)) for name in ("save", "restore"))
