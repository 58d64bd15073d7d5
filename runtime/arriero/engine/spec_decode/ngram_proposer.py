"""Proposes draft tokens by n-gram lookup in a sequence's own text, and tracks their acceptance.

A proposal is compared with the sampled token even if it was not sent as a draft, so measuring the
acceptance rate costs the model nothing.
"""

import bisect
import sys
from collections.abc import Sequence

_NGRAM_SIZES = (2, 3, 5, 8, 16)  # Lengths of suffix to look for earlier in the text.
_INITIAL_RATES = (0.25, 0.4, 0.6, 0.75, 0.9)  # Assumed acceptance rate for each size.
_PRIOR_TRIALS = 4  # The weight of the rate over all requests, in trials.
_DECAY = 0.98  # Old trials count for less, as a text may stop repeating itself.


class AcceptanceStats:
    """The acceptance rate of proposed tokens, by the size of the n-gram that matched."""

    def __init__(self, prior: "AcceptanceStats | None" = None) -> None:
        self._prior = prior
        self._accepted = [0.0] * len(_NGRAM_SIZES)
        self._trials = [0.0] * len(_NGRAM_SIZES)

    def rate(self, ngram_size: int) -> float:
        bucket = bisect.bisect(_NGRAM_SIZES, ngram_size) - 1
        prior = self._prior.rate(ngram_size) if self._prior else _INITIAL_RATES[bucket]
        accepted, trials = self._accepted[bucket], self._trials[bucket]
        return (accepted + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)

    def record(self, ngram_size: int, accepted: bool) -> None:
        bucket = bisect.bisect(_NGRAM_SIZES, ngram_size) - 1
        self._accepted[bucket] = self._accepted[bucket] * _DECAY + accepted
        self._trials[bucket] = self._trials[bucket] * _DECAY + 1
        if self._prior:
            self._prior.record(ngram_size, accepted)


class NgramProposer:
    def __init__(self, prior: AcceptanceStats | None = None) -> None:
        self.proposal: list[int] = []
        self._stats = AcceptanceStats(prior)
        self._ngram_size = 0
        self._text = ""  # One character for each token, so that str.rfind can search with no index.

    def propose(self, tokens: Sequence[int], max_drafts: int) -> None:
        """Sets `proposal` to what followed the longest matching suffix, at its latest match."""
        self._text += "".join([chr(t % sys.maxunicode) for t in tokens[len(self._text) :]])
        text, self._ngram_size, end = self._text, 0, len(tokens) - 1
        for size in _NGRAM_SIZES:
            # A longer match contains the shorter one, so it cannot end later in the text.
            start = text.rfind(text[-size:], 0, end) if size < len(text) else -1
            if start < 0:
                break
            self._ngram_size, end = size, start + size
        self.proposal = list(tokens[end : end + max_drafts]) if self._ngram_size else []

    def release_text(self) -> None:
        self._text = ""

    def acceptance_probs(self) -> list[float]:
        """For each proposed token, the probability that it and all before it are accepted."""
        probs, prob = [], 1.0
        for offset in range(len(self.proposal)):
            prob *= self._stats.rate(self._ngram_size + offset)
            probs.append(prob)
        return probs

    def record_outcome(self, drawn: list[int]) -> None:
        for offset, (proposed, token) in enumerate(zip(self.proposal, drawn, strict=False)):
            self._stats.record(self._ngram_size + offset, proposed == token)
            if proposed != token:  # The step may have gone on with a draft model's tokens.
                break
        self.proposal = []
