"""The two operations that all recurrent layers are made of, for one flat step.

Each reads a sequence's state from its source row of a pool, and writes it to its target row. A
sequence at position 0 starts from zeros. Padding gets zeros, and touches no row.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

NORM_EPS = 1e-6


class Recurrence(NamedTuple):
    """For each head and token: `S = exp(log_decay) S + rate key valueᵀ`, and out is `Sᵀ query`.

    That is Mamba-2, which calls the query C, the key B, the value x and the rate Δ.
    """

    queries: Tensor
    """[tokens, key heads, key size]. A key head serves consecutive heads."""
    keys: Tensor
    values: Tensor
    """[tokens, heads, value size]. These three are columns of one matrix."""
    log_decays: Tensor
    """[tokens, heads], float32, at most 0."""
    rates: Tensor
    """[tokens, heads], float32."""
    delta_rule: bool
    """Whether a value first loses what the decayed `S` already gives for its key.

    Keys are then scaled to length 1, and queries to `key size ** -0.5`.
    """


class RecurrentOps(Protocol):
    def convolve(
        self, pool: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
    ) -> Tensor:
        """A causal convolution of each channel of `inputs`, which are [tokens, channels].

        `weight` is [channels, width], and `pool` has the last inputs: [rows, width - 1, channels].
        """

    def scan(self, pool: Tensor, recurrence: Recurrence) -> Tensor:
        """Returns float32 [tokens, heads, value size]. `pool` is [rows, heads, key, value size]."""
