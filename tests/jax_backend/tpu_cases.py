"""Llama 3.1's true sizes on TPUs, placed by the operator and planned by the runtime.

test_tpu_lowering.py lowers these steps, and test_tpu_compiler.py compiles the same ones.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from arriero.model.architectures.llama_config import parse_config
from arriero.model.architectures.rope import RopeOverride
from arriero.planning.hardware import USABLE_DEVICE_SHARE
from tests.operator.world import World, request_of
from tests.support.llamas import LLAMA31_8B, LLAMA31_70B, LLAMA31_405B, facts_of
from tests.support.nodes import tpu, tpu_slice


@dataclass(frozen=True)
class Case:
    config: dict
    generation: str
    chips: int
    weight_type: str = "BF16"
    lora_ranks: int = 0

    @property
    def topology(self):
        return {8: "2x4", 16: "4x4", 32: "4x8"}.get(self.chips, "2x2")

    @property
    def _model(self):
        return {"source": "hf://a/b", "quantization": self.weight_type}

    @cached_property
    def placement(self):
        if self.chips > 8:
            nodes = tpu_slice(self.generation, self.topology, "slice")
        else:
            nodes = [tpu(self.generation, self.chips)]
        return World(*nodes).place(facts=facts_of(self.config), model=self._model).placement

    @cached_property
    def plan(self):
        """The operator's plan, sized for each chip's memory as the runtime sizes it."""
        pool = self.placement.pool
        plan = request_of(facts=facts_of(self.config), model=self._model).plan(pool)
        plan = replace(plan, options=replace(plan.options, max_total_lora_rank=self.lora_ranks))
        return plan.fit(int(pool.device_memory_bytes * USABLE_DEVICE_SHARE))

    @property
    def facts(self):
        return self.plan.served

    @property
    def needs(self):
        return self.plan.needs_with(self.plan.step_outputs, self.plan.step_tokens)

    def spec(self, mesh):
        from arriero.backends.jax import loader

        config = parse_config(self.config, RopeOverride())
        return loader.make_spec(config, self.plan, mesh, loader.TUNING["tpu"])


CASES = {
    "8B on v5e-4": Case(LLAMA31_8B, "v5e", 4),
    "8B on v6e-1": Case(LLAMA31_8B, "v6e", 1),
    "70B on v6e-8": Case(LLAMA31_70B, "v6e", 8),
    "8B in int8 on v5e-1": Case(LLAMA31_8B, "v5e", 1, "INT8"),
    "70B on v5e-16": Case(LLAMA31_70B, "v5e", 16),
    "405B in int8 on v6e-32": Case(LLAMA31_405B, "v6e", 32, "INT8"),
}
WITH_ADAPTERS = Case(LLAMA31_8B, "v5e", 4, lora_ranks=256)
# Heads of size 64, and three KV heads: the kernel can take neither as they are.
ODD_HEADS = Case(
    LLAMA31_8B | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}, "v5e", 1
)
