"""The scheduler's state for a request, and for each of its sequences."""

import itertools
from collections import deque
from typing import Generic, Self, TypeVar

from arriero.engine.prefix_index import PrefixKey
from arriero.engine.prompt import Prompt

event_counter = itertools.count()
"""A logical clock for arrival and queue order. Safe on any thread."""

S = TypeVar("S", bound="SequenceState")


class SequenceGroup(Generic[S]):
    """The sequences of one request. Slots, KV and prefill are divided fairly between groups."""

    def __init__(self, priority: int = 0, lockstep: bool = False) -> None:
        self.priority = priority
        """A lower value goes first."""
        self.lockstep = lockstep
        """Whether it advances only when its client calls (the shard API). It may preempt others."""
        self.arrival = self.queued = next(event_counter)
        self.running: list[S] = []
        self.waiting: deque[S] = deque()
        self.overtaken_tokens = 0
        """KV tokens of the requests that were admitted ahead of it since its last admission."""
        self.skipped_steps = 0
        """Consecutive steps that prefilled other requests and not this one."""

    def queue_order(self) -> tuple[bool, int, int, int]:
        """The sort key of the waiting queue."""
        return not self.lockstep, self.priority, len(self.running), self.queued


class SequenceState:
    def __init__(
        self, prompt: Prompt, max_length: int, group: SequenceGroup[Self] | None = None
    ) -> None:
        self._prompt_key = prompt.key
        self.tokens = prompt.new_token_list()
        """The prompt and the output so far."""
        self.prompt_length = len(self.tokens)
        self.mid_turn = False
        """See `Request.mid_turn`."""
        self.max_length = max_length
        self.group: SequenceGroup[Self] = group or SequenceGroup()
        self.lockstep = self.group.lockstep
        self.arrival = next(event_counter)
        self.paused = False
        self.credits = 1
        """The updates that a lock-step sequence may still make before it pauses."""
        self.was_resumed = False
        self.pending_prompt_logprobs = range(0)
        """Prompt positions whose logits are still needed, for the next token's logprob."""
        self.slot: int | None = None
        self.num_cached_tokens: int | None = None
        """Tokens that came from the prefix cache at its first admission."""
        self.deferred = False
        """Whether it is waiting for another sequence to compute their common prefix."""

    def key(self) -> PrefixKey:
        return self._prompt_key.plus(self.tokens[self._prompt_key.length :])

    def running_order(self) -> tuple[bool, int, int, int]:
        return not self.lockstep, self.group.priority, self.group.arrival, self.arrival
