"""Runs a model once on a short text, to learn what its attention does or to refuse it.

Nothing is taken from the config, whose keys mean different things to different architectures.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from arriero.backends.torch.attention.interface import PAGED, Layer, dense, visible
from arriero.backends.torch.errors import cannot_serve
from arriero.backends.torch.layers.base import CachedLayer
from arriero.backends.torch.layers.registry import cached_layers

PROBE = "arriero_probe"

# Attention arguments that are safe to ignore: the mask covers them, or they change no result.
_HARMLESS = {"position_ids", "use_cache", "sliding_window", "output_attentions", "dropout"}
_HARMLESS |= {"cache_position", "output_router_logits", "output_hidden_states", "return_dict"}


@dataclass(frozen=True)
class AttentionProbe:
    layers: list[Layer]
    tokens: list[int]
    logprobs: list[float]
    """The reference logprob of each token but the first, computed with no cache or batching."""
    largest_logit: float
    cached: list[CachedLayer]


class _UnsupportedError(Exception):
    pass


class _Observer:
    def __init__(self, context: int) -> None:
        self.layers: list[Layer] = []
        self._context = context

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        scale, softcap = options.pop("scaling", None), options.pop("softcap", None)
        causal = options.pop("is_causal", None)
        if not (getattr(module, "is_causal", True) if causal is None else causal):
            raise _UnsupportedError("its attention is not causal")
        if unknown := [
            n for n, value in options.items() if value is not None and n not in _HARMLESS
        ]:
            raise _UnsupportedError(f"its attention takes {' and '.join(sorted(unknown))}")
        if k.shape != v.shape or q.shape[2:] != k.shape[2:]:
            raise _UnsupportedError("its queries, keys and values differ in size")
        if not hasattr(mask, "rule"):
            raise _UnsupportedError("it changes the mask of its attention")
        window = self._window(mask.rule, q.device)
        layer = Layer(
            q.shape[1], k.shape[1], q.shape[3], scale or q.shape[3] ** -0.5, window, softcap
        )
        self.layers.append(layer)
        positions = torch.arange(q.shape[2], device=q.device)
        seen = visible(layer, positions[:, None], positions)[None]
        return dense(layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), seen)

    def _window(self, rule: Callable[..., Tensor], device: torch.device) -> int | None:
        """Infers the sliding window from the model's mask function, sampled across the context."""
        last = self._context - 1
        queries = torch.tensor([0, last // 3, last // 2, last - 1, last], device=device)[:, None]
        keys = torch.arange(self._context, device=device)
        try:
            seen = rule(keys[0], keys[0], queries, keys)
        except IndexError:
            raise _UnsupportedError("the mask of its attention depends on the text") from None
        window = int(seen[-1].sum())
        if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            raise _UnsupportedError("its attention is neither causal nor a sliding window")
        return window if window < self._context else None


def _observed(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **more: Any
) -> tuple[Tensor, None]:
    if (observer := more.pop("observer", None)) is None:
        raise _UnsupportedError("it passes no arguments down to its attention")
    return observer.attend(module, query, key, value, attention_mask, more), None


def _rule_as_mask(*, mask_function: Any, q_length: int, kv_length: int, **more: Any) -> Tensor:
    """An all-zero mask with the mask function attached. A model that edits the mask loses that."""
    mask = torch.zeros(1, 1, q_length, kv_length, dtype=more["dtype"], device=more["device"])
    mask.rule = mask_function  # type: ignore[attr-defined]
    return mask


AttentionInterface.register(PROBE, _observed)
AttentionMaskInterface.register(PROBE, _rule_as_mask)


@torch.no_grad()
def probe_attention(model: Any, context: int, device: torch.device, length: int) -> AttentionProbe:
    """Records each layer's attention, and then switches the model to paged attention."""
    config, observer = model.config, _Observer(context)
    tokens = random.Random(0).choices(range(config.vocab_size), k=min(length, context))
    ids = torch.tensor(tokens, device=device)
    cached = cached_layers(model)
    # No model has both latent attention and the plain kind.
    is_latent = any(layer.attends for layer in cached)
    model.set_attn_implementation("eager" if is_latent else PROBE)
    try:
        logits = model(ids[None], use_cache=False, observer=observer).logits[0].float()
    except _UnsupportedError as error:
        raise cannot_serve(config.model_type, str(error)) from None
    if not cached and len(observer.layers) < config.num_hidden_layers:
        raise cannot_serve(config.model_type, "some of its layers have no attention")
    model.set_attn_implementation(PAGED)
    logprobs = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    largest = float(logits.abs().max())
    return AttentionProbe(observer.layers, tokens, logprobs.tolist(), largest, cached)
