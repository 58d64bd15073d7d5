"""Weighs the tokens that drafts are expected to add against the time that they take.

The unit of time is the target's step without drafts, so a speedup of 1 is no gain.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import accumulate, chain

from arriero.engine.spec_decode.draft_budget import divide_drafts
from arriero.engine.spec_decode.proposal import Proposal


@dataclass
class DraftGain:
    proposals: list[Proposal]
    """One for each sequence in the step."""
    step_costs: list[float]
    """The time of the target's step, by the number of drafts in it."""
    round_cost: Callable[[int], float]
    """The time of the draft model's step, by the number of sequences in it."""

    def speedup(self, drafting: Collection[Proposal] = ()) -> float:
        """The best that a step is expected to reach, if the draft model runs for `drafting`."""
        best, round_cost = 1.0, self.round_cost(len(drafting))
        for rounds in range(_most_rounds(drafting) + 1):
            steps = zip(self._tokens(drafting, rounds), self.step_costs, strict=False)
            best = max(best, *(tokens / (cost + rounds * round_cost) for tokens, cost in steps))
        return best

    def worth_a_round(self, drafting: list[Proposal], speedup: float) -> list[Proposal]:
        """Those for which one more round gives more than its time would in later steps."""
        present, round_cost = max(self._surplus((), 0, speedup)), self.round_cost(len(drafting))
        # One draft more may cost as much as several, where they fill a kernel's tile.
        for rounds in range(1, _most_rounds(drafting) + 1):
            if (
                max(self._surplus(drafting, rounds, speedup)) - speedup * rounds * round_cost
                > present
            ):
                counts = dict(
                    zip(self.proposals, self.counts(speedup, drafting, rounds), strict=True)
                )
                return [p for p in drafting if p.rounds_left and counts[p] > len(p.model.tokens)]
        return []

    def counts(
        self, speedup: float, drafting: Collection[Proposal] = (), rounds: int = 0
    ) -> list[int]:
        """How many drafts to verify for each sequence, now or after so many more rounds."""
        surplus = self._surplus(drafting, rounds, speedup)
        return divide_drafts(self._probs(drafting, rounds), surplus.index(max(surplus)))

    def _surplus(self, drafting: Collection[Proposal], rounds: int, speedup: float) -> list[float]:
        """By the number of drafts: the step's tokens, less what its time gives at `speedup`."""
        steps = zip(self._tokens(drafting, rounds), self.step_costs, strict=False)
        return [tokens - speedup * cost for tokens, cost in steps]

    def _tokens(self, drafting: Collection[Proposal], rounds: int) -> list[float]:
        """By the number of drafts: the tokens that the step is expected to give each sequence."""
        ranked = sorted(chain.from_iterable(self._probs(drafting, rounds)), reverse=True)
        return [1 + total / len(self.proposals) for total in accumulate(ranked, initial=0.0)]

    def _probs(self, drafting: Collection[Proposal], rounds: int) -> list[list[float]]:
        return [p.forecast(rounds) if p in drafting else p.best.probs for p in self.proposals]


def _most_rounds(drafting: Collection[Proposal]) -> int:
    return max((proposal.rounds_left for proposal in drafting), default=0)
