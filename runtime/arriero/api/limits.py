"""The limits on a request's size, which all protocols share."""

from dataclasses import dataclass

from arriero.errors import PromptTooLongError, RequestError

DEFAULT_CONCURRENT_REQUESTS = 128  # Or one for each slot, if that is more.
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # Characters.
MAX_TOP_TOKENS = 20
MAX_COUNTED_TOKENS = 1 << 18  # Or the longest prompt that is served, if that is more.
MAX_SEQUENCES = 256  # In one HTTP request: prompts times choices.
MAX_POOLED_INPUTS = 2048  # In one request to an embedder or a reranker, as at OpenAI.


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_new_tokens: int | None = None
    """The server-wide cap on a sequence's output."""
    max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS

    @property
    def max_concurrent_sequences(self) -> int:
        """The limit for all HTTP requests together. Several of the largest always fit."""
        return max(4 * MAX_SEQUENCES, 16 * self.max_concurrent_requests)

    def output_limit(self, prompt: list[int], requested: int | None) -> int:
        """Checks the prompt's length, and clamps `requested` to the cap and the context."""
        if not prompt:
            raise RequestError("The prompt is empty; give at least one token.", "prompt")
        if len(prompt) > self.max_input_tokens:
            raise PromptTooLongError(len(prompt), self.max_input_tokens)
        bounds = (requested, self.max_new_tokens, self.max_total_tokens - len(prompt))
        return min(bound for bound in bounds if bound is not None)
