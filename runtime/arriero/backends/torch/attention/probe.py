"""Runs a model once on a short text, to learn what its attention does or to refuse it.

Nothing is taken from the config, whose keys mean different things to different architectures.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from arriero.backends.torch.attention.interface import PAGED, Layer, dense, own_sinks, visible
from arriero.backends.torch.attention.splitting import own_layers
from arriero.backends.torch.attention.temperature import take_over_temperature
from arriero.backends.torch.errors import cannot_serve
from arriero.backends.torch.layers.base import CachedLayer
from arriero.backends.torch.layers.registry import cached_layers
from arriero.backends.torch.layers.unknown import refusing_unknown_recurrence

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
        self._stored: list[tuple[Tensor, Tensor]] = []
        self._windows: dict[object, tuple[int | None, bool]] = {}

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        scale, softcap = options.pop("scaling", None), options.pop("softcap", None)
        causal, sinks = options.pop("is_causal", None), options.pop("s_aux", None)
        if not (getattr(module, "is_causal", True) if causal is None else causal):
            raise _UnsupportedError("its attention is not causal")
        if unknown := [
            n for n, value in options.items() if value is not None and n not in _HARMLESS
        ]:
            raise _UnsupportedError(f"its attention takes {' and '.join(sorted(unknown))}")
        if k.shape[:3] != v.shape[:3] or q.shape[2:] != k.shape[2:]:
            raise _UnsupportedError("it has more or fewer keys than queries or values")
        if not hasattr(mask, "rule"):
            raise _UnsupportedError("it changes the mask of its attention")
        heads, size = q.shape[1], q.shape[3]
        layer = Layer(
            *(heads, k.shape[1], size, scale or size**-0.5),
            softcap=softcap,
            value_dim=v.shape[3] if v.shape[3] != size else None,
            has_sinks=sinks is not None,
            temperature=take_over_temperature(module),  # It has been applied to `q`.
        )
        if mask.rule not in self._windows:  # A context may have millions of tokens.
            self._windows[mask.rule] = self._window(layer, mask.rule, q.device)
        window, chunked = self._windows[mask.rule]
        layer = replace(layer, window=window, chunked=chunked)
        self.layers.append(replace(layer, reads=self._owner(layer, k, v)))
        self._stored.append((k, v))
        positions = torch.arange(q.shape[2], device=q.device)
        seen = visible(layer, positions[:, None], positions)[None]
        sinks = None if sinks is None else own_sinks(sinks, heads)
        return dense(layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), seen, sinks)

    def _owner(self, layer: Layer, k: Tensor, v: Tensor) -> int | None:
        """The earlier layer that had these very keys and values, and keeps as many of them."""
        for number, (other, (keys, values)) in enumerate(
            zip(self.layers, self._stored, strict=True)
        ):
            if keys is k and values is v and other.window == layer.window:
                return number
        return None

    def _window(
        self, layer: Layer, rule: Callable[..., Tensor], device: torch.device
    ) -> tuple[int | None, bool]:
        """Infers the window, and whether it is a chunk, from samples of the mask function."""
        last, keys = self._context - 1, torch.arange(self._context, device=device)
        try:
            window = int(rule(keys[0], keys[0], keys, keys[0]).sum())  # Those that see the first.
            samples = [0, min(window, last), last // 3, last // 2, last - 1, last]
            queries = torch.tensor(samples, device=device)[:, None]
            seen = rule(keys[0], keys[0], queries, keys)
        except IndexError:
            raise _UnsupportedError("the mask of its attention depends on the text") from None
        for chunked in (False, True):
            if torch.equal(
                seen, visible(replace(layer, window=window, chunked=chunked), queries, keys)
            ):
                return (window, chunked) if window < self._context else (None, False)
        raise _UnsupportedError("its attention is not causal, in a sliding window or in chunks")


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
def probe_attention(
    model: Any, context: int, device: torch.device, length: int, latent: bool = True
) -> AttentionProbe:
    """Records each layer's attention, and then switches the model to paged attention.

    Without `latent`, the model's own code expands a latent to keys and values for each head.
    """
    config, observer = model.config, _Observer(context)
    tokens = random.Random(0).choices(range(config.vocab_size), k=min(length, context))
    ids = torch.tensor(tokens, device=device)
    cached = [layer for layer in cached_layers(model) if latent or not layer.attends]
    # No model has both latent attention and the plain kind.
    is_latent = any(layer.attends for layer in cached)
    model.set_attn_implementation("eager" if is_latent else PROBE)
    try:
        with refusing_unknown_recurrence(model, cached):
            # As in a step. Given a number, Gemma 4 would cut its masks.
            kept = torch.arange(len(ids), device=device)
            output = model(ids[None], use_cache=False, logits_to_keep=kept, observer=observer)
    except _UnsupportedError as error:
        raise cannot_serve(config.model_type, str(error)) from None
    if not cached and len(observer.layers) < config.num_hidden_layers:
        raise cannot_serve(config.model_type, "some of its layers have no attention")
    model.set_attn_implementation(PAGED)
    logits = output.logits[0].float()
    logprobs = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    layers, largest = own_layers(model, observer.layers), float(logits.abs().max())
    return AttentionProbe(layers, tokens, logprobs.tolist(), largest, cached)
