"""`make_plan`: from a model's facts, hardware and options to how the model is served.

The operator calls it to choose hardware and size pods, and the runtime calls it to load the model.
"""

import sys
from dataclasses import dataclass, replace

from arriero.errors import Part, Reason, Setting
from arriero.planning import memory
from arriero.planning.backends import BackendSpec, DeviceSupport
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts, Task
from arriero.planning.hardware import Hardware
from arriero.planning.kv_cache import KvCacheSize, least_kv_cache_tokens, size_kv_cache
from arriero.planning.options import AtLeast, PlanOptions
from arriero.planning.pooling import longest_input, size_pooling
from arriero.planning.selection import select
from arriero.planning.slots import LEAST_DEFAULT_SLOTS, SlotMemory, has_small_states
from arriero.planning.steps import kept_tokens, larger_steps
from arriero.planning.tasks import check_task, task_of
from arriero.planning.weight_types import float_bytes, least_weight_bytes, stored_as

# Scoring a prompt takes a row of logits for each token, so it is slow with only one for each slot.
_WANTED_STEP_OUTPUTS = 64


@dataclass(frozen=True)
class Plan:
    backend: BackendSpec
    hardware: Hardware
    options: PlanOptions
    source: ModelFacts
    """The model as its files hold it."""
    served: ModelFacts
    """The model as it runs: its weight type and size, and the longest context on this backend."""
    notes: tuple[str, ...]
    """Why a preferred backend or weight type was skipped on this hardware."""
    devices: int
    """How many the model is split over, on all hosts together."""
    split_problem: str | None
    """Why the backend leaves some of the devices idle, where it would use all for another model."""
    context_tokens: int = 0
    kv_cache_tokens: int = 0
    slots: int = 0
    step_tokens: int = 0
    step_outputs: int = 0
    """Rows of logits in one step: one for each slot, and more if the memory allows."""
    draft: "Plan | None" = None
    """The draft model's plan, from `draft.with_draft`. The memory and disk below include it."""

    @property
    def support(self) -> DeviceSupport:
        return self.backend.devices[self.hardware.kind]

    @property
    def task(self) -> Task:
        return task_of(self.source, self.options)

    @property
    def pools(self) -> bool:
        """Whether it embeds or reranks. It then has no KV cache, and a step holds whole inputs."""
        return self.task != "generate"

    @property
    def lora_ranks(self) -> int:
        """What the ranks of all loaded adapters may sum to. 0 if it serves none."""
        return self.options.max_total_lora_rank + (self.source.lora_rank or 0)

    @property
    def window_cache_tokens(self) -> int:
        """What the layers with a window hold, if that is less than the KV cache. Otherwise 0."""
        tokens = self.slot_memory.window_tokens(self.slots, self.step_tokens)
        return tokens if tokens < self.kv_cache_tokens else 0

    @property
    def spare_slots(self) -> int | None:
        """Slots for cached prefixes, where each takes memory. None leaves it to the backend."""
        if self.served.state_bytes or self.window_cache_tokens:
            return self.slot_memory.spare(self.slots)
        return None

    @property
    def slot_memory(self) -> SlotMemory:
        return SlotMemory(self.backend, self.hardware.kind, self.served, self.options)

    @property
    def compute_type(self) -> str:
        """The float type of activations and of the KV cache, on jax and torch."""
        return memory.compute_type(self.weight_type, self.hardware.kind)

    @property
    def weight_type(self) -> str:
        return self.served.weight_type

    @property
    def converts(self) -> bool:
        """Whether the weights are converted to a GGUF file on disk before they are served."""
        return self.backend.runs_gguf and self.source.format == "safetensors" and not self.pools

    @property
    def needs(self) -> memory.MemoryNeeds:
        """The least memory on each device."""
        if self.pools:
            return self.needs_with(0, self.step_tokens)
        return self.needs_with(self.options.limits.slots)

    @property
    def kv_cache(self) -> KvCacheSize:
        return KvCacheSize(self.context_tokens, self.kv_cache_tokens)

    def needs_with(
        self, step_outputs: int, step_tokens: int | None = None, slots: int | None = None
    ) -> memory.MemoryNeeds:
        kind, options = self.hardware.kind, self.options
        if step_tokens:
            options = replace(options, limits=replace(options.limits, step_tokens=step_tokens))
        needs = self.backend.memory_needs(self.served, kind, self.devices, step_outputs, options)
        if self.pools:  # The step's activations take the place of a KV cache.
            step = needs.per_token * options.limits.step_tokens
            return memory.MemoryNeeds(needs.weights, needs.overhead + step, per_token=0)
        slots = slots or options.limits.slots
        needs = self.slot_memory.for_slots(needs, slots, options.limits.step_tokens)
        needs = replace(needs, overhead=needs.overhead + self.lora_bytes())
        if not self.draft:
            return needs
        # The draft's KV cache has a fixed size, so it is overhead to this plan.
        weights = self.draft.needs.weights
        overhead = needs.overhead + self.draft.total_bytes() - weights
        return replace(needs, weights=needs.weights + weights, overhead=overhead)

    def lora_bytes(self) -> int:
        """The memory for adapters on each device, which is part of the overhead."""
        stored = "F16" if self.backend.runs_gguf else self.weight_type
        width = float_bytes(memory.compute_type(stored, self.hardware.kind))
        return memory.lora_bytes(self.source, self.lora_ranks, width)

    @property
    def fitted_needs(self) -> memory.MemoryNeeds:
        """With the step and the slots that `fit` chose."""
        return self.needs_with(self.step_outputs, self.step_tokens, self.slots)

    def total_bytes(self) -> int:
        """The memory on each device, with the sizes that `fit` chose."""
        return self.fitted_needs.total(self.kv_cache_tokens)

    def host_bytes(self) -> int:
        """The host memory that goes with the accelerators of one host."""
        staged = self.needs.weights * self.backend.loads_on_host
        return memory.host_bytes(self.source, self.hardware.kind, self.hardware.devices) + staged

    def conversion_bytes(self) -> int:
        own = memory.conversion_bytes(self.source) * self.converts
        if not self.draft:
            return own
        # The draft model is loaded first.
        loaded = self.draft.total_bytes() * (self.converts and self.hardware.kind == "cpu")
        return max(own + loaded, self.draft.conversion_bytes())

    def disk_bytes(self, downloads: bool, downloads_draft: bool = True) -> int:
        own = memory.disk_bytes(self.source, self.served if self.converts else None, downloads)
        return own + (self.draft.disk_bytes(downloads_draft) if self.draft else 0)

    def with_least_weights(self) -> "Plan":
        """With a lower bound for a conversion's size, to refuse only what cannot fit."""
        plan = replace(self, draft=self.draft and self.draft.with_least_weights())
        if not self.converts:
            return plan
        least = least_weight_bytes(self.source, self.weight_type)
        return replace(plan, served=replace(self.served, weight_bytes=least))

    def fit(self, memory_bytes: int | None, kv_bytes_per_token: int | None = None) -> "Plan":
        """This plan, sized for the memory that each device was measured to have.

        `kv_bytes_per_token` replaces the estimate, where a loaded model knows better.
        """
        return self.fits(memory_bytes, kv_bytes_per_token)[0]

    def fits(self, memory_bytes: int | None, kv_bytes_per_token: int | None = None) -> list["Plan"]:
        """What `fit` returns, then the same with each smaller step, down to the default one."""
        if self.pools:
            return [self._fit_pooling(memory_bytes)]
        least = self._fit_least(memory_bytes, kv_bytes_per_token)
        if memory_bytes is None:
            return [least]
        plans, kept = [], kept_tokens(least.kv_cache, self.options)
        for step in larger_steps(self.support.larger_steps, self.options.limits, memory_bytes):
            for slots in self.slot_memory.choices(step.slots, least.slots):
                outputs = max(slots, least.step_outputs)
                larger = replace(least, slots=slots, step_tokens=step.tokens, step_outputs=outputs)
                needs = larger.fitted_needs.measured(kv_bytes_per_token)
                if (fitting := needs.tokens_within(memory_bytes)) >= kept:
                    tokens = min(fitting, larger.useful_kv_cache_tokens)
                    plans.append(replace(larger, kv_cache_tokens=tokens))
                    break
        return [*plans, least]

    @property
    def useful_kv_cache_tokens(self) -> int:
        """A full context in every slot."""
        return self.slots * memory.whole_granules(self.context_tokens)

    def _fit_pooling(self, memory_bytes: int | None) -> "Plan":
        size = size_pooling(
            lambda step: self.needs_with(0, step),
            self.served.context_length,
            self.options.limits,
            self.support.pooling_step_tokens,
            memory_bytes,
        )
        return replace(
            self,
            hardware=replace(self.hardware, memory_bytes=memory_bytes),
            context_tokens=size.context_tokens,
            slots=size.inputs,
            step_tokens=size.step_tokens,
        )

    def _fit_least(self, memory_bytes: int | None, kv_bytes_per_token: int | None) -> "Plan":
        limits, model_context = self.options.limits, self.served.context_length
        available = sys.maxsize if memory_bytes is None else memory_bytes
        least_tokens = least_kv_cache_tokens(limits, model_context)
        wanted = min(_WANTED_STEP_OUTPUTS, limits.step_tokens)
        sizes = (
            (slots, outputs)
            for slots in self.slot_memory.choices(limits.slots, LEAST_DEFAULT_SLOTS)
            for outputs in range(max(slots, wanted), slots - 1, -1)
        )
        for slots, outputs in sizes:
            needs = self.needs_with(outputs, slots=slots).measured(kv_bytes_per_token)
            if needs.tokens_within(available) >= least_tokens:
                break
        size = size_kv_cache(needs, available, model_context, limits, self.support.fills_memory)
        return replace(
            self,
            hardware=replace(self.hardware, memory_bytes=memory_bytes),
            context_tokens=size.context_tokens,
            kv_cache_tokens=size.kv_cache_tokens,
            slots=int(slots),
            step_tokens=int(limits.step_tokens),
            step_outputs=int(outputs),
        )


def make_plan(facts: ModelFacts, hardware: Hardware, options: PlanOptions) -> Plan:
    """Pure. Raises `PlanError` if the model cannot be served that way on that hardware."""
    check_task(facts, options)
    selection = select(facts, hardware, options)
    backend = selection.backend
    context = facts.context_length if backend.sliding_window else facts.windowed_context_length
    served = replace(stored_as(facts, selection.weight_type), context_length=context)
    devices, problem = _split(backend, facts, hardware, options)
    plan = Plan(backend, hardware, options, facts, served, selection.notes, devices, problem)
    _check_limits(plan)
    return _with_affordable_slots(plan).fit(hardware.memory_bytes)


def _with_affordable_slots(plan: Plan) -> Plan:
    """Halves the default slots until their states are small beside the weights."""
    while isinstance(slots := plan.options.limits.slots, AtLeast) and slots > LEAST_DEFAULT_SLOTS:
        if has_small_states(plan.needs):
            break
        limits = replace(plan.options.limits, slots=AtLeast(slots // 2))
        plan = replace(plan, options=replace(plan.options, limits=limits))
    return plan


def _split(
    backend: BackendSpec, facts: ModelFacts, hardware: Hardware, options: PlanOptions
) -> tuple[int, str | None]:
    """The most devices that the model divides over, and why that is not all of them."""
    asked, there = options.num_shard, hardware.devices
    if not backend.multi_device:
        return hardware.hosts, None
    if asked and asked > there and hardware.kind != "cpu":
        cause: list[Part] = [Setting("num_shard"), f" is {asked}, but there are {there} "]
        raise PlanError(Reason.CANNOT_SPLIT, [*cause, f"{hardware.kind.upper()}s"], ["lower it"])
    counts = [hardware.hosts * n for n in ([asked] if asked else range(there, 0, -1))]
    problem = backend.split_problem(facts, counts[0])
    for count in counts:
        if not backend.split_problem(facts, count):
            return count, problem
    remedy: list[Part] = ["lower ", Setting("num_shard")]
    if hardware.hosts > 1:
        remedy = ["change ", Setting("hosts"), " or ", Setting("num_shard")]
    raise PlanError(Reason.CANNOT_SPLIT, [problem or ""], remedy)


def _check_limits(plan: Plan) -> None:
    limits, name = plan.options.limits, plan.backend.name
    if limits.slots > (most := plan.support.max_slots):
        where = (
            f"the {name} backend runs at most {most} sequences on a {plan.hardware.kind.upper()}"
        )
        cause: list[Part] = [Setting("max_batch_size"), f" is {limits.slots}, and {where}"]
        raise PlanError(Reason.LIMIT_EXCEEDED, cause, ["lower it"])

    asked, longest = limits.least_context_tokens, plan.served.context_length
    if plan.pools:
        asked = longest_input(limits)
    if max(asked, 0 if plan.pools else limits.min_context_tokens) <= longest:
        return
    setting = Setting("max_total_tokens" if limits.context_tokens else "max_input_tokens")
    cause = [setting, f" needs a context of {asked} tokens, and the model's is {longest}"]
    remedy: list[Part] = ["lower it, or extend the model with ", Setting("rope_scaling")]
    if plan.pools:
        remedy = ["lower it"]
    elif longest < plan.source.context_length:
        cause.append(f" on {name}, which lacks its sliding window")
        remedy = ["lower it, or set ", Setting("backend", "torch")]
    raise PlanError(Reason.LIMIT_EXCEEDED, cause, remedy)
