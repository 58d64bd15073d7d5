"""Slots that take memory whether or not they are used: for a recurrent state, or for a window."""

from dataclasses import dataclass, replace

from arriero.planning import kv_layout
from arriero.planning.backends import BackendSpec
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import DeviceKind
from arriero.planning.memory import MemoryNeeds, whole_granules
from arriero.planning.options import AtLeast, PlanOptions
from arriero.units import MIB

LEAST_DEFAULT_SLOTS = 4

_SMALL_STATE_BYTES = 512 * MIB
_STATE_SHARE_OF_WEIGHTS = 0.25


@dataclass(frozen=True)
class SlotMemory:
    backend: BackendSpec
    kind: DeviceKind
    facts: ModelFacts
    options: PlanOptions

    def spare(self, slots: int) -> int:
        """The further slots for cached prefixes."""
        spare = kv_layout.spare_slots(slots)
        if self.backend.bounds_spare_slots:
            return min(spare, self.backend.devices[self.kind].max_slots - slots)
        return spare

    def window_tokens(self, slots: int, step_tokens: int) -> int:
        """The most that the layers with a window hold, or 0 if they keep every token."""
        if not (self.backend.pools_windows and (window := self.facts.longest_window)):
            return 0
        all_slots = slots + self.spare(slots)
        if self.backend.runs_gguf:  # llama.cpp has no pages, and sizes the pool itself.
            step_tokens = min(step_tokens, self.options.max_physical_batch_total_tokens)
            return whole_granules(window * all_slots + step_tokens)
        context = self.options.limits.context_tokens or self.facts.context_length
        return whole_granules(
            kv_layout.window_cache_tokens(window, context, all_slots, step_tokens)
        )

    def for_slots(self, one_slot: MemoryNeeds, slots: int, step_tokens: int) -> MemoryNeeds:
        states = slots + self.spare(slots) + self.backend.scratch_slots
        needs = replace(one_slot, state=states * one_slot.state)
        if self.backend.runs_gguf and self.facts.state_bytes:
            # llama.cpp's graph holds two more copies of one layer's states.
            attending = sum(group.layers for group in self.facts.kv_layout)
            recurrent = max(0, self.facts.layers - attending) or self.facts.layers
            copies = 2 * states * self.facts.state_bytes // recurrent
            needs = replace(needs, overhead=needs.overhead + copies)
        if window_tokens := self.window_tokens(slots, step_tokens):
            needs = replace(needs, window_tokens=window_tokens)
        return needs

    def choices(self, most: int, least: int) -> list[int]:
        """Largest first. A default number of slots may be halved to make room."""
        takes_memory = self.facts.state_bytes or self.window_tokens(most, 0)
        choices = [most]
        while takes_memory and isinstance(self.options.limits.slots, AtLeast) and most > least:
            choices.append(most := max(least, most // 2))
        return choices


def has_small_states(needs: MemoryNeeds) -> bool:
    return needs.state <= max(_SMALL_STATE_BYTES, needs.weights * _STATE_SHARE_OF_WEIGHTS)
