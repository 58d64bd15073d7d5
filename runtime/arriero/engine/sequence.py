"""What the scheduler knows of a request, and of each of its sequences."""

import itertools
from collections import deque
from typing import Generic, Self, TypeVar

from arriero.engine.prefix_index import PrefixKey
from arriero.engine.prompt import Prompt

ticks = itertools.count()
"""Orders events, from any thread."""

S = TypeVar("S", bound="SequenceState")


class SequenceGroup(Generic[S]):
    """The sequences of one request. Slots, KV room and prefill are shared between groups."""

    def __init__(self, priority: int = 0, lockstep: bool = False) -> None:
        self.priority = priority
        """The lower goes first."""
        self.lockstep = lockstep
        """Advances only when its client says, and takes room from other sequences when it must."""
        self.arrival = self.queued = next(ticks)
        self.running: list[S] = []
        self.waiting: deque[S] = deque()
        self.passed_tokens = 0
        """The room of the requests that have overtaken it since it last had a turn."""
        self.skipped_steps = 0
        """In a row, that computed others' prompts and none of its own."""

    def turn(self) -> tuple[bool, int, int, int]:
        """Its place in the queue."""
        return not self.lockstep, self.priority, len(self.running), self.queued


class SequenceState:
    def __init__(
        self, prompt: Prompt, max_length: int, group: SequenceGroup[Self] | None = None
    ) -> None:
        self._prompt_key = prompt.key
        self.tokens = prompt.history()
        """The prompt and the output so far."""
        self.max_length = max_length
        self.group: SequenceGroup[Self] = group or SequenceGroup()
        self.lockstep = self.group.lockstep
        self.arrival = next(ticks)
        self.paused = False
        self.pending_prompt_logprobs = range(0)
        """Positions whose logits are wanted though the next token is known."""
        self.slot: int | None = None
        self.num_cached_tokens: int | None = None
        """Tokens that came from the prefix cache when it first started."""
        self.deferred = False
        """Waits for another sequence to finish computing their common prefix."""

    def key(self) -> PrefixKey:
        return self._prompt_key.plus(self.tokens[self._prompt_key.length :])

    def rank(self) -> tuple[bool, int, int, int]:
        return not self.lockstep, self.group.priority, self.group.arrival, self.arrival
