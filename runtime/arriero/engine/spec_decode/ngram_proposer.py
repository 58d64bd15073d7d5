"""Guesses a request's next tokens from its own text, and learns how often that is right.

A guess is scored against the token that was drawn whether or not it was sent as a draft, so the
odds are known at no cost to the model.
"""

import bisect
import sys
from collections.abc import Sequence

_MATCHES = (2, 3, 5, 8, 16)  # Tokens that the text's end shares with an earlier place.
_FIRST_ODDS = (0.25, 0.4, 0.6, 0.75, 0.9)
_PRIOR_TRIALS = 4  # What the odds of other requests count for.
_MEMORY = 0.98  # A text may stop copying, so old trials fade.


class AcceptanceStats:
    """That a guess is right, by the length of the match that it rests on."""

    def __init__(self, prior: "AcceptanceStats | None" = None) -> None:
        self._prior = prior
        self._hits = [0.0] * len(_MATCHES)
        self._trials = [0.0] * len(_MATCHES)

    def of(self, match: int) -> float:
        kind = bisect.bisect(_MATCHES, match) - 1
        prior = self._prior.of(match) if self._prior else _FIRST_ODDS[kind]
        return (self._hits[kind] + _PRIOR_TRIALS * prior) / (self._trials[kind] + _PRIOR_TRIALS)

    def record(self, match: int, hit: bool) -> None:
        kind = bisect.bisect(_MATCHES, match) - 1
        self._hits[kind] = self._hits[kind] * _MEMORY + hit
        self._trials[kind] = self._trials[kind] * _MEMORY + 1
        if self._prior:
            self._prior.record(match, hit)


class NgramProposer:
    def __init__(self, prior: AcceptanceStats | None = None) -> None:
        self.guess: list[int] = []
        self._odds = AcceptanceStats(prior)
        self._match = 0
        self._text = ""  # A character for each token: it is searched at C speed, with no index.

    def look(self, tokens: Sequence[int], most: int) -> None:
        """Guesses what followed the longest earlier match of the text's end, or the last such."""
        self._text += "".join([chr(t % sys.maxunicode) for t in tokens[len(self._text) :]])
        text, self._match, end = self._text, 0, len(tokens) - 1
        for size in _MATCHES:
            # A longer match holds the shorter one, so it ends no later.
            start = text.rfind(text[-size:], 0, end) if size < len(text) else -1
            if start < 0:
                break
            self._match, end = size, start + size
        self.guess = list(tokens[end : end + most]) if self._match else []

    def forget(self) -> None:
        self._text = ""

    def chances(self) -> list[float]:
        """That each token of the guess is right, with all before it."""
        chances, chance = [], 1.0
        for offset in range(len(self.guess)):
            chance *= self._odds.of(self._match + offset)
            chances.append(chance)
        return chances

    def learn(self, drawn: list[int]) -> None:
        for offset, (guessed, token) in enumerate(zip(self.guess, drawn, strict=False)):
            self._odds.record(self._match + offset, guessed == token)
        self.guess = []
