"""Applies `kv_b_proj` to queries and outputs, and not to each cached latent.

It makes a head's key `K @ latent` and its value `V @ latent`. So a score is `(query @ K) @ latent`,
and an output is `V @` the weighted sum of latents.
"""

from typing import Any

from torch import Tensor

from arriero.backends.torch.model.fusion import local


class Absorption:
    """For one step and this rank's heads. Arguments and results are [tokens, heads, size]."""

    def __init__(self, projection: Any, key_size: int, value_size: int) -> None:
        sizes = [key_size, value_size]
        by_head = local(projection.weight).unflatten(0, (-1, sum(sizes)))
        self._keys, self._values = by_head.split(sizes, dim=1)
        # A token attends only to tokens with its own adapter, so LoRA is absorbed in the same way.
        self._is_foreign: Tensor | None = None
        if hasattr(projection, "low_rank"):  # See model/lora.py.
            self._a, b, self._is_foreign = projection.low_rank()
            by_head = b.unflatten(1, (-1, sum(sizes))).transpose(0, 1)
            self._b_keys, self._b_values = by_head.split(sizes, dim=2)

    def queries(self, queries: Tensor) -> Tensor:
        by_head = queries.transpose(0, 1)
        absorbed: Tensor = by_head @ self._keys
        if self._is_foreign is not None:
            low = (by_head @ self._b_keys.mT).masked_fill_(self._is_foreign[:, 0], 0)
            absorbed.view(-1, absorbed.shape[2]).addmm_(low.flatten(0, 1), self._a)
        return absorbed.transpose(0, 1)

    def outputs(self, latents: Tensor) -> Tensor:
        outputs: Tensor = latents.transpose(0, 1) @ self._values.mT
        if self._is_foreign is not None:
            low = (latents @ self._a.T).masked_fill_(self._is_foreign, 0)
            outputs.baddbmm_(low.transpose(0, 1), self._b_values)
        return outputs.transpose(0, 1)
