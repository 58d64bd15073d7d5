"""One rank's part of a model, with its KV cache. It turns a step's buffer into logits."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from arriero.backends.paged.layout import Shapes, step_packing
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.trial_steps import warm_up_step
from arriero.backends.torch.attention.interface import Layer
from arriero.backends.torch.devices.base import Device, Program
from arriero.backends.torch.layers.base import CachedLayer, StepContext
from arriero.backends.torch.model.lora import TorchPools


def bytes_per_token(device: Device, layers: list[Layer], dtype: torch.dtype) -> int:
    return sum(math.prod(device.cache_shape(layer)) for layer in layers) * dtype.itemsize


class RankModel:
    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        layers: list[Layer],
        shapes: Shapes,
        device: Device,
        pools: TorchPools | None = None,
        cached: Sequence[CachedLayer] = (),
    ) -> None:
        self.shapes = shapes
        self.device = device
        self.vocab_size: int = model.config.vocab_size
        self._model, self._pools = model, pools
        zeros = partial(torch.zeros, device=device.target)
        pool = shapes.pages, shapes.page_tokens
        self._caches = [
            (layer, zeros(*pool, *device.cache_shape(layer), dtype=model.dtype)) for layer in layers
        ]
        self._own_caches = [(each, each.new_cache(shapes, device, model.dtype)) for each in cached]
        self.history = zeros(pool, dtype=torch.long)
        """The token id at each position of the cache, for penalties."""
        self.drawn = zeros(shapes.capacity.step_outputs, dtype=torch.long)
        """The token that the previous step sampled in each row."""
        device.flush()
        self._programs: dict[int, Program] = {}

    @torch.no_grad()
    def compile(self, report: Callable[[int, int, int], None] = lambda *_: None) -> None:
        """Compiles each token bucket, and calls `report(done, total, tokens)` after each."""
        buckets = self.shapes.token_buckets if self.device.fixed_shapes else []
        # Largest first, as it sets the size of the memory pool that all share.
        for number, bucket in enumerate(reversed(buckets), 1):
            forward = partial(self._forward, bucket, bucket, self.rows(bucket))
            step = warm_up_step(self.shapes, bucket)
            self._programs[bucket] = self.device.compile(forward, step, bucket)
            report(number, len(buckets), bucket)

    def rows(self, bucket: int) -> int:
        """The rows of logits that a bucket's program returns: fixed, so one program will do."""
        return min(bucket, self.shapes.capacity.step_outputs)

    def __call__(self, bucket: int, buffer: Int32Buffer, rows: int) -> Tensor:
        """Runs a step. Returns at least `rows` rows of logits, valid until the next call."""
        if program := self._programs.get(bucket):
            return program(buffer)
        if self.device.fixed_shapes:  # Not compiled, to be measured.
            return self._forward(bucket, bucket, self.rows(bucket), self.device.send(buffer))
        tokens = int(step_packing(self.shapes, bucket).parts(buffer)["starts"][-1])
        # Inference mode takes a tenth off a small model's step, but DTensors cannot use it.
        with torch.no_grad() if torch.distributed.is_initialized() else torch.inference_mode():
            return self._forward(bucket, tokens, max(1, rows), self.device.send(buffer))

    def _forward(self, bucket: int, count: int, rows: int, buffer: Tensor) -> Tensor:
        step = step_packing(self.shapes, bucket).parts(buffer)
        tokens, positions, pages = (
            step[n][:count].long() for n in ("tokens", "positions", "pages")
        )
        tokens = torch.where(tokens < 0, self.drawn[(-1 - tokens).clamp(min=0)], tokens)
        self.history.index_put_((pages, positions % self.shapes.page_tokens), tokens)
        attend, caches = self.device.attention(step, self.shapes), iter(self._caches)
        adapters = self._pools.applied(step, count) if self._pools else contextlib.nullcontext()
        with adapters, self._own_layers(StepContext(step, self.shapes, self.device)):
            logits: Tensor = self._model(
                tokens[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=step["outputs"][:rows].long(),
                next_layer=lambda *heads: attend(*next(caches), *heads),
            ).logits[0]
        return logits

    @contextlib.contextmanager
    def _own_layers(self, step: StepContext) -> Iterator[None]:
        for layer, cache in self._own_caches:
            layer.module.forward = partial(layer.forward, step, cache)
        try:
            yield
        finally:
            for layer, _ in self._own_caches:
                del layer.module.forward
