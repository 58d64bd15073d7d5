"""Limits a step's tokens while sequences are decoding, so that a long prefill cannot stall them."""

_STEP_SECONDS = 0.25
_MIN_TOKENS = 64  # With fewer, ggml leaves its tiled attention and prefill slows by a third.
_DECAY = 0.7


class PrefillBudget:
    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def record(self, tokens: int, seconds: float) -> None:
        """Records the size and duration of a step that included prefill."""
        self._tokens = self._tokens * _DECAY + tokens
        self._seconds = self._seconds * _DECAY + seconds

    @property
    def seconds_per_token(self) -> float:
        """0 until it has been measured."""
        return self._seconds / self._tokens if self._tokens else 0.0

    def step_tokens(self, decodes: int) -> int:
        """The token budget: a power of two, to avoid padding, with at least half for prefill."""
        affordable = _STEP_SECONDS * self._tokens / max(self._seconds, 1e-9)
        tokens = _MIN_TOKENS
        while 2 * tokens <= affordable or tokens < 2 * decodes:
            tokens *= 2
        return tokens
