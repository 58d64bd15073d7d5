"""The pools that hold LoRA adapters on the devices. paged/adapters.py explains their rows."""

from functools import cache, partial

import jax
import numpy as np

from arriero.backends.jax import programs
from arriero.backends.jax.model_spec import ModelSpec, Tree
from arriero.backends.jax.parameters import arrange_heads, put
from arriero.backends.jax.runner import zeros
from arriero.backends.paged.adapters import BLOCK_RANKS, LoraBlock


class JaxPools:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._blocks = spec.lora(BLOCK_RANKS)
        self.arrays: Tree = zeros(spec.weights()["lora"])
        """The weights' entry "lora". A write replaces the arrays inside it."""
        self.targets = {
            name.removesuffix(".weight"): (shape[1], shape[0])
            for name, shape in spec.config.tensor_shapes().items()
            if name.endswith("_proj.weight")
        }
        compiled = cache(lambda block: programs.lower_lora_write(spec, block).compile())
        self._programs = jax.tree.map(compiled, self._blocks)

    def write(self, block: LoraBlock) -> None:
        _, _, layer, _, name = block.name.split(".")  # As in model.layers.0.mlp.up_proj.
        number, pools = int(layer), self.arrays[name]
        arrange = partial(arrange_heads, self._spec, f"{block.name}.weight")
        a, b = (arrange(block.a), block.b) if name == "o_proj" else (block.a, arrange(block.b.T).T)
        for part, values in (("a", a), ("b", b)):
            wanted, write = self._blocks[name][part], self._programs[name][part]
            update = put(values.astype(wanted.dtype), wanted), block.rows, np.int32(number)
            if self._spec.stacked:
                pools[part] = write(pools[part], *update)
            else:
                each = list(pools[part])
                each[number] = write(each[number], *update)
                pools[part] = tuple(each)
