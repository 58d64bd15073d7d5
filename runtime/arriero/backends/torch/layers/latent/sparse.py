"""DeepSeek's sparse attention: latent attention over the tokens that an indexer scores highest."""

from typing import Any

import torch
from torch import Tensor

from arriero.backends.torch.layers.base import StepContext
from arriero.backends.torch.layers.latent.dense import InterleavedAttention, latent_step
from arriero.backends.torch.layers.latent.interface import LatentStep
from arriero.backends.torch.layers.latent.rope import rotate


class SparseAttention(InterleavedAttention):
    """A token also caches the indexer's key. Each rank runs the whole indexer."""

    _interleaves_index = False

    @property
    def _cached_sizes(self) -> tuple[int, ...]:
        indexer = self.module.indexer
        return super()._cached_sizes + (() if indexer is None else (indexer.head_dim,))

    def forward(
        self,
        step: StepContext,
        cache: tuple[Tensor, ...],
        /,
        hidden_states: Tensor,
        position_embeddings: Any,
        **_unused: Any,
    ) -> Any:
        module, x, embeddings = self.module, hidden_states, position_embeddings
        compressed = module.q_a_layernorm(module.q_a_proj(x))
        if module.indexer is not None:  # Otherwise the choice of the layer before stands.
            step.shared[SparseAttention] = self._choose(
                latent_step(step), cache[1], x, compressed, embeddings
            )
        queries, chosen = module.q_b_proj(compressed), step.shared[SparseAttention]
        return self._attend(step, cache[0], x, queries, embeddings, chosen), None

    def _choose(
        self, paged: LatentStep, cache: Tensor, x: Tensor, compressed: Tensor, embeddings: Any
    ) -> Tensor:
        indexer, rope_size = self.module.indexer, self.module.qk_rope_head_dim
        # The queries, and the key as one more head.
        heads = torch.cat([indexer.wq_b(compressed), indexer.k_norm(indexer.wk(x))], dim=2)
        heads = heads[0].unflatten(1, (-1, indexer.head_dim))
        heads[..., :rope_size] = rotate(heads[..., :rope_size], embeddings, self._interleaves_index)
        paged.write(cache, heads[:, -1])

        # transformers may keep this one in float32. Its positive factors change no ranking.
        weight = getattr(indexer.weights_proj, "weight", x)
        weights = indexer.weights_proj(x.float() if weight.dtype == torch.float32 else x)
        return paged.choose(cache, heads[:, :-1], weights[0].float(), indexer.index_topk)


class GlmSparseAttention(SparseAttention):
    _interleaves_index = True

    def forward(
        self, step: StepContext, cache: tuple[Tensor, ...], /, *args: Any, **kw: Any
    ) -> Any:
        """The module also returns its choice, which we pass on in the step."""
        return *super().forward(step, cache, *args, **kw), None
