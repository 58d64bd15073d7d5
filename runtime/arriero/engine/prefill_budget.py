"""Keeps a step short while answers are running, so that a long prompt does not freeze them."""

_STEP_SECONDS = 0.25
_LEAST_TOKENS = 64  # With fewer, ggml leaves its tiled attention and the prompt slows by a third.
_MEMORY = 0.7


class PrefillBudget:
    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def record(self, tokens: int, seconds: float) -> None:
        """Of a step that computed some prompt."""
        self._tokens = self._tokens * _MEMORY + tokens
        self._seconds = self._seconds * _MEMORY + seconds

    def step_tokens(self, answers: int) -> int:
        """A power of two, which no bucket pads. Prompts get at least half of it."""
        affordable = _STEP_SECONDS * self._tokens / max(self._seconds, 1e-9)
        tokens = _LEAST_TOKENS
        while 2 * tokens <= affordable or tokens < 2 * answers:
            tokens *= 2
        return tokens
