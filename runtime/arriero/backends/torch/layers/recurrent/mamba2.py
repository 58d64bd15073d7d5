"""Mamba-2, as in Nemotron-H, Granite 4, Bamba and Falcon-H1."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from arriero.backends.torch.layers.recurrent.interface import Recurrence, RecurrentOps
from arriero.backends.torch.layers.recurrent.layer import RecurrentLayer


class Mamba2(RecurrentLayer):
    def __init__(self, module: Any) -> None:
        sizes = module.num_heads, module.ssm_state_size, module.head_dim
        super().__init__(module, module.conv1d, *sizes)
        # JSON has no infinity, so Nemotron 3 Ultra says 1e308. torch refuses to clamp at a number
        # that overflows the type, also in the module's own code, which the probe runs.
        low, high = module.time_step_limit or (0.0, math.inf)
        module.time_step_limit = low, math.inf if high > torch.finfo(torch.float16).max else high

    def _project(self, hidden: Tensor) -> Any:
        return self.module.in_proj(hidden)

    def _gate(self, read: Tensor, gates: Tensor) -> Any:
        return self.module.norm(read, gates)

    def mix(self, ops: RecurrentOps, pools: tuple[Tensor, ...], hidden: Tensor) -> Tensor:
        own = self.module
        width, key_width = own.intermediate_size, own.n_groups * own.ssm_state_size
        projected = self._project(hidden)[0]
        gates, inputs, time_steps = projected.split([width, own.conv_dim, own.num_heads], dim=-1)
        inputs = self._convolve(ops, pools[0], inputs, own.activation)
        values, keys, queries = inputs.split([width, key_width, key_width], dim=-1)
        values = values.unflatten(1, (own.num_heads, -1))
        time_steps = self._time_steps(time_steps).clamp_(*own.time_step_limit)
        recurrence = Recurrence(
            queries.unflatten(1, (own.n_groups, -1)),
            keys.unflatten(1, (own.n_groups, -1)),
            values,
            self._log_decay_per_step * time_steps,
            time_steps,
            delta_rule=False,
        )
        read = ops.scan(pools[1], recurrence).addcmul_(values, own.D[:, None])
        gated = self._gate(read.flatten(1)[None], gates[None])
        output: Tensor = own.out_proj(gated.to(hidden.dtype))
        return output


class FalconMamba2(Mamba2):
    def _project(self, hidden: Tensor) -> Any:
        own = self.module
        return own.in_proj(hidden * own.ssm_in_multiplier) * own.mup_vector

    def _gate(self, read: Tensor, gates: Tensor) -> Any:
        return super()._gate(read, gates) if self.module.mamba_rms_norm else read * silu(gates)
