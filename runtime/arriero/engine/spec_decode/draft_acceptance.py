"""The measured acceptance rate of a draft model's tokens."""

import bisect

_BOUNDS = (0.2, 0.4, 0.6, 0.8, 0.95)  # Of the probability that the draft model gave its token.
_INITIAL_RATES = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95, 0.7)  # For each range, and then for any token.
_ANY = len(_BOUNDS) + 1
_PRIOR_TRIALS = 8  # The weight of the rate over all requests, in trials.
_DECAY = 0.98


class DraftAcceptance:
    """For one sequence if it has a `prior`, which is that of all requests."""

    def __init__(self, prior: "DraftAcceptance | None" = None) -> None:
        self._prior = prior
        self._accepted = [0.0] * len(_INITIAL_RATES)
        self._trials = [0.0] * len(_INITIAL_RATES)

    def rate(self, confidence: float | None = None) -> float:
        """For a token that was drawn with that probability, or for one that is yet to be drawn."""
        bucket = _ANY if confidence is None else bisect.bisect(_BOUNDS, confidence)
        prior = self._prior.rate(confidence) if self._prior else _INITIAL_RATES[bucket]
        accepted, trials = self._accepted[bucket], self._trials[bucket]
        return (accepted + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)

    def record(self, confidence: float, accepted: bool) -> None:
        for bucket in (bisect.bisect(_BOUNDS, confidence), _ANY):
            self._accepted[bucket] = self._accepted[bucket] * _DECAY + accepted
            self._trials[bucket] = self._trials[bucket] * _DECAY + 1
        if self._prior:
            self._prior.record(confidence, accepted)
