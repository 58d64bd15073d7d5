"""What goes into the engine, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from arriero.backends.contract import Choice, Sampling
from arriero.errors import ArrieroError

MAX_CACHE_SALT = 1024  # Characters.


class Constraint(Protocol):
    """One request's progress through a grammar. Both methods may raise GenerationError."""

    def allowed(self) -> bytes:
        """The next tokens, as `Chunk.allowed` takes them."""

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
    """An update for each step; one at the end; or one for each `Engine.resume`, after the first."""
    resumed_tokens: Sequence[int] | None = None
    """The output that another server has already delivered, if it began the answer."""
    priority: int = 0
    """The lower goes first."""
    cache_salt: str = field(default="", repr=False)
    """Prefixes are shared only between requests with the same."""


@dataclass(slots=True)
class Token:
    id: int
    text: str
    """What it adds, with a special token spelt out. Empty while a character is incomplete."""
    special: bool
    logprob: float | None
    top: Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Finish:
    reason: Literal["length", "eos", "stop"]
    generated_tokens: int
    cached_tokens: int
    """Prompt tokens that were not computed for this request."""
    queue_seconds: float
    inference_seconds: float
    first_token_seconds: float
    """From arrival."""


@dataclass(slots=True)
class Update:
    index: int
    """Which of the requests that were submitted together."""
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    """Safe to show: it has no special token, and no part of a stop string."""
    prompt_logprobs: list[Choice] | None = None
    """In the first update, if asked for: one for each prompt token but the first."""
    finish: Finish | None = None
    error: ArrieroError | None = None
    replayed: bool = False
    """This is all of `Request.resumed_tokens`, which the client has seen."""
