"""Finds the linear layers that a LoRA adapter may change, and this rank's part of each."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from arriero.backends.torch.quantization.weight import as_declared

# Inside a decoder layer. A second number would be that of an expert, which sees only some tokens.
_IN_A_LAYER = re.compile(r"(\D\w*\.)+\d+(\.\D\w*)+")


@dataclass(frozen=True)
class Target:
    inputs: int
    outputs: int
    own_inputs: range
    own_outputs: range
    style: Any = None
    """transformers' `TensorParallelLayer`, if the layer is split over ranks."""


@contextlib.contextmanager
def finding_targets(model: Any) -> Iterator[dict[str, Target]]:
    """Watches the unfused model run once. Afterwards the result has the targets, by name.

    A layer counts if it was called with one row for each token. Another cannot tell its rows'
    adapters, or has its weight read directly, so that an adapter would silently have no effect.
    """
    targets: dict[str, Target] = {}
    rows: dict[str, set[object]] = {}  # With their type, as a few layers stay in float32.
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and _IN_A_LAYER.fullmatch(name)
    }

    def record(name: str, _module: object, _inputs: object, output: Tensor) -> None:
        rows.setdefault(name, set()).add((output.shape[:-1].numel(), output.dtype))

    with contextlib.ExitStack() as hooks:
        for name, module in (layers | {"": model.get_input_embeddings()}).items():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield targets
    for name, module in layers.items():
        if rows.get(name) == rows[""] and (target := _target(model, name, module)):
            targets[name] = target


def _target(model: Any, name: str, module: Any) -> Target | None:
    weight, style = as_declared(module.weight), None
    outputs, inputs = weight.shape if type(module) is nn.Linear else reversed(weight.shape)
    own = [range(outputs), range(inputs)]
    if hasattr(weight, "placements"):
        if type(module) is not nn.Linear or not (style := _style(model, name)):
            return None
        mesh = weight.device_mesh
        for axis, placement in enumerate(weight.placements):
            if placement.is_shard():
                size = -(-len(own[placement.dim]) // mesh.size(axis))
                own[placement.dim] = own[placement.dim][size * mesh.get_local_rank(axis) :][:size]
    return Target(inputs, outputs, own[1], own[0], style)


def _style(model: Any, name: str) -> Any:
    """None unless it gives each rank one block of the rows or of the columns."""
    from transformers.distributed import parallel_utils, tensor_parallel

    generic = parallel_utils.replace_layer_number_by_wildcard(name)
    style = parallel_utils.ALL_PARALLEL_STYLES.get(
        model.tp_plan.get(name) or model.tp_plan.get(generic)
    )
    in_blocks = isinstance(style, tensor_parallel.ColwiseParallel | tensor_parallel.RowwiseParallel)
    return style if in_blocks else None
