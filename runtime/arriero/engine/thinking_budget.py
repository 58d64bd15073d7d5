"""Ends a model's thoughts once they have used their tokens, so that it goes on to answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from arriero.model.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    opening: str
    """What an output that thinks starts with. Empty if the prompt has opened the thoughts."""
    closing: str


class ThoughtCloser:
    """It goes by the output alone, so a resumed request is closed at the same token."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self.budget = budget
        self.done = False
        """Whether the output has been seen to be past its thoughts, or to have none."""
        self._tokenizer = tokenizer

    def next_token(self, output: list[int]) -> int | None:
        """The token that must follow an output which has reached the budget, if there is one."""
        opening, closing = self.budget.opening, self.budget.closing
        text = self._tokenizer.decode(output).lstrip()
        if closing in text or not opening.startswith(text[: len(opening)]):
            self.done = True
        if self.done or len(text) < len(opening):
            return None
        return _next_of(self._tokenizer.vocabulary.encode(closing), output)


def _next_of(tokens: Sequence[int], output: list[int]) -> int:
    """The first of `tokens` that the output does not end with yet."""
    begun = (n for n in range(len(tokens) - 1, 0, -1) if output[-n:] == tokens[:n])
    return tokens[next(begun, 0)]
