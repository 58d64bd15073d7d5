"""A backend with no model, for tests: its logits are a function of the tokens that a slot holds.

It is as strict as a paged, fixed-shape backend would be, and raises on any breach of the contract.
With a recurrent state it also raises where a real one would give 0, as the engine knows better.
"""

from collections.abc import Callable, Sequence

import numpy as np

from arriero.backends.contract import Capacity, Chunk, ChunkResult, Description
from arriero.backends.sampler import Logits, finish_chunk
from arriero.errors import ModelError
from arriero.model.adapters.adapter import Adapter

Script = Callable[[list[int]], int | Logits]
"""Takes the tokens so far, and returns the next token or all the logits."""


class ContractError(Exception):
    pass


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ContractError(message)


class ScriptedBackend:
    description = Description("scripted", "cpu", "float32")

    def __init__(self, script: Script, vocab_size: int, capacity: Capacity) -> None:
        self.script = script
        self.capacity = capacity
        self.steps: list[list[int]] = []
        """For each step so far, the sizes of its chunks."""
        self._vocab_size = vocab_size
        self._slot_tokens: list[list[int]] = [[] for _ in range(capacity.all_slots)]
        self.adapter_scripts: dict[str, Script] = {}
        """What each adapter says, by its identity. One that is not here is refused."""
        self.adapters: dict[int, Adapter] = {}
        self._used_ids = {0}
        self._slot_adapters = [0] * capacity.all_slots  # What each slot's KV was computed with.
        self._drafts: dict[int, int] = {}  # For each slot of the last step.

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        capacity = self.capacity
        sizes = [len(chunk.tokens) for chunk in chunks]
        _require(bool(sizes) and min(sizes) > 0, "an empty step or chunk")
        _require(len(chunks) <= capacity.slots, "too many sequences in a step")
        _require(sum(sizes) <= capacity.step_tokens, "too many tokens in a step")
        _require(sum(len(c.outputs) for c in chunks) <= capacity.step_outputs, "too many outputs")
        _require(len({chunk.slot for chunk in chunks}) == len(chunks), "a slot appears twice")
        self._drafts = {chunk.slot: len(chunk.drafts) for chunk in chunks}
        _require(not (capacity.recurrent and any(self._drafts.values())), "drafts for a state")
        for chunk in chunks:
            held = self._slot_tokens[chunk.slot]
            _require(held == chunk.history[: chunk.start], "the slot holds other tokens")
            _require(not chunk.adapter or chunk.adapter in self.adapters, "no such adapter")
            same = not held or self._slot_adapters[chunk.slot] == chunk.adapter
            _require(same, "the slot holds another adapter's KV")
            self._slot_adapters[chunk.slot] = chunk.adapter
            held += chunk.tokens
            _require(len(held) <= capacity.sequence_tokens, "a sequence is too long")
        self._require_kv_space()
        self.steps.append(sizes)
        return [self._finish(chunk) for chunk in chunks]

    def _require_kv_space(self) -> None:
        page = self.capacity.page_tokens
        pages = sum(-(-len(held) // page) for held in self._slot_tokens)
        _require(pages * page <= self.capacity.total_tokens, "the KV cache overflowed")

    def _finish(self, chunk: Chunk) -> ChunkResult:
        script = self.script
        if chunk.adapter:
            script = self.adapter_scripts[self.adapters[chunk.adapter].identity]

        def logits_at(position: int) -> Logits:
            output = script(self._slot_tokens[chunk.slot][: position + 1])
            if not isinstance(output, int):
                return output
            logits = np.zeros(self._vocab_size, np.float32)
            logits[output] = 50
            return logits

        return finish_chunk(chunk, logits_at)

    def share(self, source: int, target: int, length: int) -> int:
        _require(not self._slot_tokens[target], "the target of a share is not empty")
        _require(length <= len(self._slot_tokens[source]), "the source of a share is too short")
        if self.capacity.recurrent:
            is_whole = length == len(self._slot_tokens[source])
            _require(is_whole and not length % self.capacity.page_tokens, "a share cuts a state")
        if not self._has_window(source, length):
            return 0
        self._slot_tokens[target] = self._slot_tokens[source][
            : length - length % self.capacity.page_tokens
        ]
        self._slot_adapters[target] = self._slot_adapters[source]
        return len(self._slot_tokens[target])

    def truncate(self, slot: int, length: int) -> int:
        _require(length <= len(self._slot_tokens[slot]), "truncating cannot lengthen a slot")
        cuts = 0 < length < len(self._slot_tokens[slot])
        _require(not (self.capacity.recurrent and cuts), "truncating cuts a state")
        if not self._has_window(slot, length):
            length = 0
        del self._slot_tokens[slot][length:]
        self._drafts.pop(slot, None)
        return length

    def _has_window(self, slot: int, length: int) -> bool:
        """It keeps no more than the contract promises."""
        held, window = len(self._slot_tokens[slot]), self.capacity.window_tokens
        return not window or held <= window or length >= held - self._drafts.get(slot, 0)

    def save(self, slot: int) -> object:
        size = len(self._slot_tokens[slot]) + self.capacity.host_state_tokens
        _require(size <= self.capacity.host_tokens, "too much for host memory")
        return self._slot_adapters[slot], tuple(self._slot_tokens[slot])

    def restore(self, slot: int, saved: object) -> bool:
        _require(not self._slot_tokens[slot], "the target of a restore is not empty")
        assert isinstance(saved, tuple)
        self._slot_adapters[slot], self._slot_tokens[slot] = saved[0], list(saved[1])
        self._require_kv_space()
        return True

    def release(self, slot: int) -> None:
        self._slot_tokens[slot] = []

    def add_adapter(self, adapter_id: int, adapter: Adapter) -> None:
        _require(adapter_id not in self._used_ids, "an adapter's id is reused")
        self._used_ids.add(adapter_id)
        ranks = adapter.rank + sum(other.rank for other in self.adapters.values())
        _require(ranks <= self.capacity.lora_ranks, "the adapters' ranks overflowed")
        if adapter.identity not in self.adapter_scripts:
            raise ModelError("The scripted backend has no script for this adapter; give it one.")
        self.adapters[adapter_id] = adapter

    def remove_adapter(self, adapter_id: int) -> None:
        _require(self.adapters.pop(adapter_id, None) is not None, "no such adapter to remove")

    def close(self) -> None:
        pass
