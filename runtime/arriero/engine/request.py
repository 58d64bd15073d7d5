"""The engine's input and output types."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, Protocol

from arriero.backends.contract import Choice, Sampling
from arriero.engine.thinking_budget import ThinkingBudget
from arriero.errors import ArrieroError

MAX_CACHE_SALT = 1024  # Characters.


class Constraint(Protocol):
    """One request's progress through a grammar. Both methods may raise GenerationError."""

    def allowed(self) -> bytes:
        """The bitmask of the tokens that may come next, in the format of `Chunk.allowed`."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    constraint: Constraint | None = None
    prompt_logprobs: bool = False
    output_kind: Literal["stream", "final_only", "lockstep"] = "stream"
    """When updates are sent: after each step, only at the end, or in lock-step with the client.

    A lock-step request pauses after each update, until `Engine.resume`.
    """
    resumed_tokens: Sequence[int] | None = None
    """Output tokens that the client already got from another server. Generation continues them."""
    priority: int = 0
    """A lower value goes first."""
    cache_salt: str = field(default="", repr=False)
    """Prefixes are shared only between requests with the same salt."""
    min_tokens: int = 0
    """Until the output is this long, no end token is drawn and no stop string counts."""
    stop_token_ids: frozenset[int] = frozenset()
    visible_tokens: Set[int] = frozenset()
    """Special tokens that stay in the text."""
    thinking_budget: ThinkingBudget | None = None
    adapter: int = 0
    """An id from `Engine.add_adapter`, or 0 for the base model."""
    mid_turn: bool = False
    """Whether the prompt ends with a tool's result.

    Once the user speaks again, a template may drop all the thoughts since the user's last message.
    """

    @property
    def namespace(self) -> str:
        """Of its prefixes. The id comes first and has no colon, so no salt can imitate it."""
        return f"{self.adapter}:{self.cache_salt}"


@dataclass(slots=True)
class Token:
    id: int
    text: str
    """The token's text, even for a special token. Empty while a UTF-8 character is incomplete."""
    special: bool
    logprob: float | None
    top: Sequence[tuple[int, float]]
    released: str = ""
    """What this token added to `Update.text`. A stop string's start is held back until later."""


@dataclass(frozen=True)
class Finish:
    reason: Literal["length", "eos", "stop"]
    generated_tokens: int
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    queue_seconds: float
    inference_seconds: float
    first_token_seconds: float
    """Time to first token, including the time in the queue."""
    stop_string: str | None = None


@dataclass(slots=True)
class Update:
    index: int
    """The request's position in the list that was submitted."""
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    """New text for the client, without special tokens or any part of a stop string."""
    prompt_logprobs: list[Choice] | None = None
    """One for each prompt token but the first. Set only in the first update, and on request."""
    finish: Finish | None = None
    error: ArrieroError | None = None
    replayed: bool = False
    """Whether this update only repeats `Request.resumed_tokens`, which the client has seen."""
