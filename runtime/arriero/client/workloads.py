"""What `arriero bench` sends. A seed fixes the text, and two seeds share no prefix."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_WORDS = (  # Each is one token in common vocabularies.
    "river mountain wool market road salt village winter bridge stone copper harvest valley "
    "storm bread rope horse cloud garden letter field island candle forest"
)
TEXTS = (
    "The caravan left the coast before dawn with forty mules and a load of salt. By noon the road "
    "had narrowed to a ledge, and the drivers walked on the outer side to keep the animals calm. "
    "They rested at a stone shelter where an old woman sold them cheese and warned them about the "
    "snow. The pass was open, she said, but it would not stay open for more than two days.",
    "Our office will be closed on Monday while the heating system is replaced. Staff who need "
    "their computers should take them home on Friday evening. Deliveries will be held at the "
    "front desk of the building next door, and telephone calls will be forwarded to the support "
    "team. If the work takes longer than planned, we will tell everyone by six in the morning.",
    "To make the soup, cut two onions and three carrots into small pieces and cook them slowly in "
    "butter until they are soft. Add the beans, cover them with water, and let the pot simmer for "
    "an hour. Stir in the tomatoes only near the end, because they keep the beans from softening. "
    "Serve it hot with bread, and save whatever is left, since it tastes better the next day.",
)
_SAMPLED = {"temperature": 0.8, "top_p": 0.95}


@dataclass(frozen=True)
class Workload:
    clients: int
    max_tokens: int
    user_message: Callable[[random.Random], str]
    turns: int = 1
    system_words: int = 0
    """The length of a system prompt that all clients share."""
    sampled: bool = True
    """A sampled answer runs to `max_tokens`. A greedy one stops at the end token."""

    def system_messages(self, seed: str) -> list[dict[str, str]]:
        if not self.system_words:
            return []
        return [{"role": "system", "content": words(random.Random(seed), self.system_words)}]

    def options(self, rng: random.Random, ignore_eos: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": 0}
        if self.sampled:
            options |= _SAMPLED | {"seed": rng.getrandbits(31)}
            options |= {"ignore_eos": True} if ignore_eos else {}
        return options


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=count))


def story(rng: random.Random, count: int = 32) -> str:
    return f"{words(rng, count)}. Write a story with these words."


def _question(rng: random.Random) -> str:
    return f"{words(rng, 4)}: what do these have in common?"


def _rewrite(rng: random.Random) -> str:
    task = "Rewrite this text with any spelling mistakes corrected, and change nothing else."
    return f"Note {rng.randrange(10**6)}. {task}\n\n{rng.choice(TEXTS)}"


WORKLOADS = {
    "single": Workload(1, 64, story),
    "distinct": Workload(8, 64, story),
    "shared-prefix": Workload(8, 32, _question, system_words=512),
    "conversations": Workload(16, 16, _question, turns=4),
    "rewrite": Workload(1, 96, _rewrite, sampled=False),
    "long-prompt": Workload(1, 64, lambda rng: story(rng, 4096)),
}
