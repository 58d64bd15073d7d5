"""The recurrent operations in plain torch: all decodes at once, and prefills in matrix form."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.layers.recurrent.interface import NORM_EPS, Recurrence

_BLOCK_TOKENS = 64
_LEAST_LOG_DECAY = -60.0  # Below this a decay is 0. Denormal numbers would slow a CPU's products.


class CpuRecurrentOps:
    def __init__(self, step: Step) -> None:
        count = int(step["sequence_count"])
        starts = step["starts"][: count + 1].long()
        self._firsts, self._counts, self._tokens = starts[:-1], starts.diff(), int(starts[-1])
        self._sources = step["state_sources"][:count].long()
        self._targets = step["state_targets"][:count].long()
        self._is_new = step["lengths"][:count] == self._counts
        self._sequences = step["sequences"][: self._tokens].long()
        is_single = self._counts.numpy() == 1
        self._singles = torch.from_numpy(np.flatnonzero(is_single))
        self._prefills = [torch.tensor([row]) for row in np.flatnonzero(~is_single)]

    def _states(self, pool: Tensor, rows: Tensor | slice) -> Tensor:
        """A copy of these sequences' states."""
        states = pool.index_select(0, self._sources[rows])
        return states.index_fill_(0, self._is_new[rows].nonzero()[:, 0], 0.0)

    def convolve(
        self, pool: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
    ) -> Tensor:
        kept, count = pool.shape[1], len(self._firsts)
        # One line of each sequence's kept inputs and then its new ones.
        line = pool.new_empty(self._tokens + count * kept, pool.shape[2])
        state_places = (self._firsts + kept * torch.arange(count))[:, None] + torch.arange(kept)
        windows = torch.arange(self._tokens) + kept * self._sequences
        line[state_places] = self._states(pool, slice(None))
        line[windows + kept] = inputs[: self._tokens].float()
        pool[self._targets] = line[state_places + self._counts[:, None]]

        output = pool.new_zeros(inputs.shape)
        real = output[: self._tokens]
        for shift, taps in enumerate(weight.T.contiguous()):
            real.addcmul_(line.index_select(0, windows + shift), taps)
        if bias is not None:
            real += bias
        return (functional.silu(output, inplace=True) if silu else output).to(inputs.dtype)

    def scan(self, pool: Tensor, recurrence: Recurrence) -> Tensor:
        queries, keys, values, log_decays, rates, delta_rule = recurrence
        queries, keys, values = queries.float(), keys.float(), values.float()
        if delta_rule:
            queries, keys = _unit(queries) * keys.shape[-1] ** -0.5, _unit(keys)
        # All become [tokens, key heads, heads of each, size], and broadcast along the last two.
        key_heads, output = keys.shape[1], pool.new_zeros(values.shape)
        parts = [queries, keys, values, log_decays[..., None], rates[..., None]]
        parts = [part.unflatten(1, (key_heads, -1)) for part in parts]

        if len(rows := self._singles):
            states, tokens = self._states(pool, rows), self._firsts[rows]
            own = [part[tokens].unsqueeze(-2) for part in parts]
            each = _one_token(states.unflatten(1, (key_heads, -1)), delta_rule, *own)
            output[tokens] = each.view(len(rows), *output.shape[1:])
            pool.index_copy_(0, self._targets[rows], states)
        for row in self._prefills:
            states, first = self._states(pool, row), int(self._firsts[row])
            end = first + int(self._counts[row])
            for start in range(first, end, _BLOCK_TOKENS):
                block = slice(start, min(start + _BLOCK_TOKENS, end))
                own = [part[block].movedim(0, -2) for part in parts]
                each = _block(states[0].unflatten(0, (key_heads, -1)), delta_rule, *own)
                output[block] = each.flatten(0, 1).transpose(0, 1)
            pool.index_copy_(0, self._targets[row], states)
        return output


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def _decay(logs: Tensor) -> Tensor:
    return torch.threshold(logs, _LEAST_LOG_DECAY, -math.inf).exp_()


# These two update `state`, which is [..., key size, value size]. The parts are [..., tokens, size].


def _one_token(state: Tensor, delta_rule: bool, *parts: Tensor) -> Tensor:
    query, key, value, log_decay, rate = parts
    state *= _decay(log_decay)
    state.addcmul_(key.mT, rate * (value - key @ state if delta_rule else value))
    return query @ state


def _block(state: Tensor, delta_rule: bool, *parts: Tensor) -> Tensor:
    queries, keys, values, log_decays, rates = parts
    logs = log_decays.cumsum(-2)
    # What is left at each token of the first state, and of what each earlier token wrote.
    since_start, between = _decay(logs), _decay(logs - logs.mT).tril_()
    if delta_rule:  # Each token's write depends on the earlier ones: a triangular system.
        system = rates * between * (keys @ keys.mT)
        wanted = rates * (values - since_start * (keys @ state))
        written = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    else:
        written = rates * values
    output: Tensor = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ written
    state *= since_start[..., -1:, :]
    state += keys.mT @ (between[..., -1:, :].mT * written)
    return output
