"""One rank's part of a model, with its KV cache. It turns a step's buffer into logits."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from arriero.backends.paged.layout import Shapes, step_packing, windowed
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.trial_steps import warm_up_step
from arriero.backends.torch.attention.interface import Layer, Step
from arriero.backends.torch.attention.splitting import among_all_heads, own_heads
from arriero.backends.torch.attention.temperature import tuned
from arriero.backends.torch.devices.base import Device, Program
from arriero.backends.torch.layers.base import CachedLayer, StepContext
from arriero.backends.torch.model.lora import TorchPools
from arriero.backends.torch.model.rank_caches import RankCaches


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
        self.caches = RankCaches(layers, cached, shapes, device, model.dtype)
        self.history = zeros(shapes.pages, shapes.page_tokens, dtype=torch.long)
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
        adapters = self._pools.applied(step, count) if self._pools else contextlib.nullcontext()
        with adapters, self._own_layers(StepContext(step, self.shapes, self.device)):
            logits: Tensor = self._model(
                tokens[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=step["outputs"][:rows].long(),
                next_layer=self._attention(step, positions),
            ).logits[0]
        return logits

    def _attention(self, step: Step, positions: Tensor) -> Callable[..., Tensor]:
        """Each call of the result attends for the next layer."""
        caches = iter(self.caches.plain)
        whole = in_window = self.device.attention(step, self.shapes)
        if self.shapes.capacity.window_tokens:
            in_window = self.device.attention(windowed(step), self.shapes)

        def next_layer(queries: Tensor, *rest: Any, sinks: Tensor | None = None) -> Tensor:
            layer, cache, is_windowed = next(caches)
            if layer.temperature:
                queries = tuned(queries, positions, layer.temperature)
            attend = in_window if is_windowed else whole
            if not layer.part:
                return attend(layer, cache, queries, *rest, sinks=sinks)
            own = (own_heads(heads, layer.part) for heads in (queries, *rest))
            return among_all_heads(attend(layer, cache, *own), layer.part)

        return next_layer

    @contextlib.contextmanager
    def _own_layers(self, step: StepContext) -> Iterator[None]:
        # Tensor parallelism may have given a module a `forward` of its own, which must come back.
        before = [(layer.module, layer.module.forward) for layer, _ in self.caches.own]
        for layer, cache in self.caches.own:
            layer.module.forward = partial(layer.forward, step, cache)
        try:
            yield
        finally:
            for module, forward in before:
                module.forward = forward
