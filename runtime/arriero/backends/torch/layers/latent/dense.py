"""Multi-head latent attention: DeepSeek V3's, and what other families change in it."""

from typing import Any

import torch
from torch import Tensor

from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.layers.base import CachedLayer, StepContext
from arriero.backends.torch.layers.latent.absorption import Absorption
from arriero.backends.torch.layers.latent.cpu import CpuLatentStep
from arriero.backends.torch.layers.latent.interface import LatentStep
from arriero.backends.torch.layers.latent.rope import rotate


def latent_step(step: StepContext) -> LatentStep:
    if LatentStep not in step.shared:
        if capability := getattr(step.device, "capability", None):
            # Not at the top, as Triton is not installed for a CPU.
            from arriero.backends.torch.layers.latent.gpu import TritonLatentStep

            step.shared[LatentStep] = TritonLatentStep(step.parts, step.shapes, capability)
        else:
            step.shared[LatentStep] = CpuLatentStep(step.parts, step.shapes)
    shared: LatentStep = step.shared[LatentStep]
    return shared


class LatentAttention(CachedLayer):
    """A token caches its latent and its RoPE key, which are whole on each rank."""

    attends = True

    @property
    def _cached_sizes(self) -> tuple[int, ...]:
        return (self.module.kv_lora_rank + self.module.qk_rope_head_dim,)

    @property
    def values_per_token(self) -> int:
        return sum(self._cached_sizes)

    def new_cache(self, shapes: Shapes, device: Device, dtype: Any) -> tuple[Tensor, ...]:
        entries = shapes.pages * shapes.page_tokens
        return tuple(
            torch.zeros(entries, size, dtype=dtype, device=device.target)
            for size in self._cached_sizes
        )

    def forward(
        self,
        step: StepContext,
        cache: tuple[Tensor, ...],
        /,
        hidden_states: Tensor,
        position_embeddings: Any,
        **_unused: Any,
    ) -> Any:
        module = self.module
        if module.q_lora_rank is None:
            queries = module.q_proj(hidden_states)
        else:
            queries = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden_states)))
        return self._attend(step, cache[0], hidden_states, queries, position_embeddings), None

    def _attend(
        self,
        step: StepContext,
        cache: Tensor,
        x: Tensor,
        queries: Tensor,
        embeddings: Any,
        chosen: Tensor | None = None,
    ) -> Any:
        module, paged = self.module, latent_step(step)
        plain_size, rope_size = module.qk_nope_head_dim, module.qk_rope_head_dim
        latents, keys = module.kv_a_proj_with_mqa(x).split([module.kv_lora_rank, rope_size], dim=2)
        queries, latents = self._scaled(step, queries[0], module.kv_a_layernorm(latents)[0])
        queries = queries.unflatten(1, (-1, plain_size + rope_size))
        plain, rotated = queries.split([plain_size, rope_size], dim=2)
        # The key goes as one more head, which halves the launches.
        rotated = self._rotate(torch.cat([rotated, keys[0, :, None]], dim=1), embeddings)
        paged.write(cache, torch.cat([latents, rotated[:, -1]], dim=1))

        absorption = Absorption(module.kv_b_proj, plain_size, module.v_head_dim)
        # The module's `scaling` has YaRN's mscale in it.
        mixed = paged.attend(
            cache, absorption.queries(plain), rotated[:, :-1], module.scaling, chosen
        )
        return module.o_proj(absorption.outputs(mixed).flatten(1)[None])

    def _rotate(self, x: Tensor, embeddings: Any) -> Tensor:
        return rotate(x, embeddings, self.module.config.rope_interleave)

    def _scaled(self, step: StepContext, queries: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [tokens, size]."""
        return queries, latents


class InterleavedAttention(LatentAttention):
    """Where transformers reads no `rope_interleave`."""

    def _rotate(self, x: Tensor, embeddings: Any) -> Tensor:
        return rotate(x, embeddings, interleaved=True)


class MiniCpmAttention(LatentAttention):
    def _rotate(self, x: Tensor, embeddings: Any) -> Tensor:
        return rotate(x, embeddings, interleaved=False)


class LongcatAttention(InterleavedAttention):
    def _scaled(self, step: StepContext, queries: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        return queries * self.module.mla_scale_q_lora, latents * self.module.mla_scale_kv_lora


class MistralAttention(LatentAttention):
    """Queries grow with each multiple of the trained context, as Llama 4's do."""

    def _scaled(self, step: StepContext, queries: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        rope, positions = self.module.config.rope_parameters, step.parts["positions"]
        contexts = positions[: len(queries), None] // rope["original_max_position_embeddings"]
        growth = 1 + rope["llama_4_scaling_beta"] * contexts.log1p()
        return queries * growth.to(queries.dtype), latents
