"""One sequence's candidate drafts for one step."""

import math
from dataclasses import dataclass, field

from arriero.engine.generation import Generation


@dataclass(slots=True)
class Drafts:
    tokens: list[int] = field(default_factory=list)
    probs: list[float] = field(default_factory=list)
    """For each token, the probability that it and all before it are accepted."""


@dataclass(eq=False, slots=True)
class Proposal:
    sequence: Generation
    ngram: Drafts
    model: Drafts = field(default_factory=Drafts)
    max_rounds: int = 0
    """The most tokens that the draft model may draw for it. A round draws one for each sequence."""
    rate: float = 0.0
    """The acceptance rate of a token that the draft model has yet to draw."""

    @property
    def best(self) -> Drafts:
        return self.ngram if self._prefers_ngram(self.model.probs) else self.model

    @property
    def rounds_left(self) -> int:
        return self.max_rounds - len(self.model.tokens)

    def forecast(self, rounds: int) -> list[float]:
        """What `best.probs` is expected to be after so many more rounds."""
        last = self.model.probs[-1] if self.model.probs else 1.0
        more = range(1, min(rounds, self.rounds_left) + 1)
        probs = self.model.probs + [last * math.pow(self.rate, n) for n in more]
        return self.ngram.probs if self._prefers_ngram(probs) else probs

    def _prefers_ngram(self, probs: list[float]) -> bool:
        return self.ngram.probs[:1] > probs[:1]
