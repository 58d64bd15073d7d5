"""What the loaders of all backends take and do alike."""

import logging
from dataclasses import dataclass

from arriero.backends.contract import Backend, Capacity, Chunk, Sampling
from arriero.errors import ModelError
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate
from arriero.planning import memory
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_MIN_STEP_OUTPUTS = 64  # Scoring a prompt takes one for each token, however few slots there are.


@dataclass(frozen=True)
class RequestedLimits:
    """What was asked for. None leaves the choice to the memory that there is."""

    context_tokens: int | None = None
    min_context_tokens: int = 0
    pool_tokens: int | None = None
    slots: int = memory.DEFAULT_SLOTS
    step_tokens: int = memory.DEFAULT_STEP_TOKENS

    @property
    def outputs(self) -> int:
        return max(self.slots, min(_MIN_STEP_OUTPUTS, self.step_tokens))


@dataclass(frozen=True)
class Loaded:
    backend: Backend
    tokenizer: Tokenizer
    chat_template: ChatTemplate


def warm_up(backend: Backend, token: int = 0) -> None:
    """Touches every weight, so that the first request is not the one to find a fault or wait."""
    [result] = backend.step([Chunk(0, [token], 0, 1, 1, Sampling(), draw=True)])
    backend.release(0)
    if result.error:
        raise ModelError(result.error)


def log_share(held: int, whole: int) -> None:
    """In bytes, as counted in the arrays that were loaded."""
    log.info(
        "This host holds %s of the layers' weights (%.0f%%)", format_bytes(held), 100 * held / whole
    )


def log_capacity(capacity: Capacity, model_context: int) -> None:
    log.info(
        "The context is %d tokens (the model's is %d), and the KV cache holds %d for %d sequences",
        capacity.sequence_tokens,
        model_context,
        capacity.total_tokens,
        capacity.slots,
    )
