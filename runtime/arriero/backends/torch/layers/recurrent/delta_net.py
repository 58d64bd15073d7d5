"""Gated DeltaNet, the linear attention of Qwen3.5, Qwen3-Next and OLMo Hybrid."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from arriero.backends.torch.layers.recurrent.interface import Recurrence, RecurrentOps
from arriero.backends.torch.layers.recurrent.layer import RecurrentLayer


class _Projected(NamedTuple):
    """Each is [1, tokens, ...]."""

    qkv: Tensor
    gates: Tensor
    rates: Tensor
    time_steps: Tensor


class DeltaNet(RecurrentLayer):
    """Qwen3.5's. The others differ in their projections."""

    _norm_name, _output_name = "norm", "out_proj"

    def __init__(self, module: Any) -> None:
        sizes = module.num_v_heads, module.head_k_dim, module.head_v_dim
        super().__init__(module, module.conv1d, *sizes)

    def _project(self, hidden: Tensor) -> _Projected:
        own = self.module
        qkv, gates = own.in_proj_qkv(hidden), own.in_proj_z(hidden)
        rates = own.in_proj_b(hidden).float().sigmoid()
        return _Projected(qkv, gates, rates, own.in_proj_a(hidden))

    def mix(self, ops: RecurrentOps, pools: tuple[Tensor, ...], hidden: Tensor) -> Tensor:
        own = self.module
        qkv, gates, rates, time_steps = (part[0] for part in self._project(hidden))
        qkv = self._convolve(ops, pools[0], qkv, own.activation)
        queries, keys, values = qkv.split([own.key_dim, own.key_dim, own.value_dim], dim=-1)
        recurrence = Recurrence(
            queries.unflatten(1, (own.num_k_heads, -1)),
            keys.unflatten(1, (own.num_k_heads, -1)),
            values.unflatten(1, (own.num_v_heads, -1)),
            self._log_decay_per_step * self._time_steps(time_steps),
            rates,
            delta_rule=True,
        )
        read = ops.scan(pools[1], recurrence)
        gated = getattr(own, self._norm_name)(read, gates.reshape(read.shape)).to(hidden.dtype)
        output: Tensor = getattr(own, self._output_name)(gated.flatten(1)[None])
        return output


class Qwen3NextDeltaNet(DeltaNet):
    def _project(self, hidden: Tensor) -> _Projected:
        own = self.module
        *qkv, gates, rates, time_steps = own.fix_query_key_value_ordering(
            own.in_proj_qkvz(hidden), own.in_proj_ba(hidden)
        )
        joined = torch.cat([part.flatten(2) for part in qkv], dim=-1)
        return _Projected(joined, gates, rates.float().sigmoid(), time_steps)


class OlmoDeltaNet(DeltaNet):
    _norm_name, _output_name = "o_norm", "o_proj"

    def _project(self, hidden: Tensor) -> _Projected:
        own = self.module
        qkv = torch.cat([own.q_proj(hidden), own.k_proj(hidden), own.v_proj(hidden)], dim=-1)
        rates = own.b_proj(hidden).float().sigmoid() * (2.0 if own.allow_neg_eigval else 1.0)
        return _Projected(qkv, own.g_proj(hidden), rates, own.a_proj(hidden))
