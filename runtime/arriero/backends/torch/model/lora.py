"""One rank's pools of LoRA adapters. paged/adapters.py explains their rows."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from arriero.backends.paged.adapters import BLOCK_RANKS, LoraBlock
from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.model.lora_targets import Target
from arriero.backends.torch.quantization.weight import as_declared


class _Pool:
    """For one matrix product, whose members are one linear layer or several that are fused."""

    def __init__(self, members: list[Target], ranks: int, zeros: Callable[..., Tensor]) -> None:
        self.a = zeros(len(members) * ranks, len(members[0].own_inputs))
        """Each member's rows in turn, so that one product serves them all."""
        self.b = [zeros(ranks, len(member.own_outputs)) for member in members]

    def add(self, x: Tensor, y: Tensor, is_foreign: Tensor) -> None:
        """Adds to `y` in place. `is_foreign` is [tokens, 1, ranks]."""
        tokens, _, ranks = is_foreign.shape
        low = linear(x, self.a).view(tokens, -1, ranks).masked_fill_(is_foreign, 0)
        rows, start = y.view(tokens, -1), 0
        for number, b in enumerate(self.b):
            rows.narrow(1, start, b.shape[1]).addmm_(low[:, number], b)
            start += b.shape[1]


class TorchPools:
    def __init__(self, model: Any, targets: Mapping[str, Target], ranks: int, device: Device):
        """Changes `model` in place, after `fuse` and while its layers still have their names."""
        self.targets = {name: (each.inputs, each.outputs) for name, each in targets.items()}
        self.nbytes = 0
        self._ranks, self._device = ranks, device
        self._places: dict[str, tuple[Target, _Pool, int]] = {}
        self._is_foreign: Tensor | None = None

        members: dict[Any, dict[int, str]] = {}
        for name in targets:
            module = model.get_submodule(name)
            product = getattr(module, "whole", module)
            members.setdefault(product, {})[getattr(module, "number", 0)] = name
        zeros = partial(torch.zeros, dtype=model.dtype, device=device.target)
        for product, names in members.items():
            pool = _Pool([targets[names[number]] for number in range(len(names))], ranks, zeros)
            self.nbytes += sum(each.nbytes for each in (pool.a, *pool.b))
            self._places |= {name: (targets[name], pool, n) for n, name in names.items()}
            self._attach(product, pool, targets[names[0]].style)
        device.flush()
        if device.fixed_sampler:  # Such a device compiles each write, which must happen now.
            for name, sizes in self.targets.items():
                a, b = (np.zeros((BLOCK_RANKS, size), np.float32) for size in sizes)
                self.write(LoraBlock(name, np.zeros(BLOCK_RANKS, np.int32), a, b))

    def _attach(self, product: Any, pool: _Pool, style: Any) -> None:
        weight = as_declared(getattr(product, "weight", None))
        mesh = getattr(weight, "device_mesh", None)  # A fused weight is only this rank's.
        plain = partial(type(product).forward, product) if mesh else product.forward

        def forward(x: Tensor) -> Tensor:
            y: Tensor = plain(x)
            if self._is_foreign is not None:
                pool.add(x, y, self._is_foreign)
            return y

        product.forward = forward
        # For latent attention, which reads one layer's weight and never calls the layer.
        product.low_rank = lambda: (pool.a, pool.b[0], self._is_foreign)
        if mesh:  # The layer's own collective goes around both, so LoRA needs none.
            style.install_forward(product, mesh)

    @contextlib.contextmanager
    def applied(self, step: Step, tokens: int) -> Iterator[None]:
        """Inside, the model gives each of the step's first `tokens` its adapter."""
        adapters = step["adapters"][:tokens]
        if self._device.fixed_shapes or adapters.any():  # Only a CPU can look at no cost.
            self._is_foreign = adapters[:, None, None] != step["owners"]
        try:
            yield
        finally:
            self._is_foreign = None

    @torch.no_grad()
    def write(self, block: LoraBlock) -> None:
        """In place, as CUDA graphs hold the pools' addresses."""
        target, pool, number = self._places[block.name]
        send, rows = self._device.send, block.rows.astype(np.int64)
        for held, index, values, own in (
            (pool.a, rows + number * self._ranks, block.a, target.own_inputs),
            (pool.b[number], rows, block.b, target.own_outputs),
        ):
            part = np.ascontiguousarray(values[:, own.start : own.stop])
            held.index_put_((send(index),), send(part).to(held.dtype))
        self._device.flush()
