"""Loads a model whose quantized matrices stay quantized.

transformers builds the model with no data, and splits it over the ranks. We then take the
parameters that our kernels can multiply, and it loads the rest, which are converted to floats.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from transformers.integrations.accelerate import get_device

from arriero.backends.torch.model.experts import is_transposed, route_llama4
from arriero.backends.torch.quantization.joining import join_experts
from arriero.backends.torch.quantization.sources import Parts, find_sources
from arriero.backends.torch.quantization.weight import QuantizedWeight, replace_parameter
from arriero.units import format_bytes

log = logging.getLogger(__name__)

# Layers whose weights are read directly at each step. All are small.
_READ_DIRECTLY = re.compile(r"\.(kv_b_proj|weights_proj|gate|router)\.weight$")
_READERS = 4  # Threads. Each holds one matrix's codes on the host.
_WORTH_A_WARNING = 1 << 30  # Bytes.


class _Job(NamedTuple):
    target: str
    """The parameter's name."""
    names: list[str]
    """Those of its tensors in the checkpoint."""
    read: Callable[..., QuantizedWeight | None]


def keeping_quantized(model_class: Any) -> Any:
    """A class whose `from_pretrained` takes the `state_dict` of dequantizing.py."""

    def load(model: Any, tensors: Any, files: Any, settings: Any, *more: Any) -> Any:
        model.__class__ = model_class
        left = _take_quantized(model, tensors, settings)
        return model_class._load_pretrained_model(model, left, files, settings, *more)

    # transformers offers no public hook between splitting a model and loading it.
    members = {"_load_pretrained_model": staticmethod(load), "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def _take_quantized(model: Any, tensors: dict[str, Any], settings: Any) -> dict[str, Any]:
    """Returns the tensors that are left for transformers."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    linears: list[_Job] = []
    stacks: list[_Job] = []
    for target, names, parts in find_sources(model, tensors, settings.weight_mapping or []):
        path, _, name = target.rpartition(".")
        module = model.get_submodule(path)
        is_linear = isinstance(module, nn.Linear) and not _READ_DIRECTLY.search(target)
        if target in tied or not (is_linear or is_transposed(module) is not None):
            continue
        device = get_device(settings.device_map or {"": "cpu"}, target, valid_torch_device=True)
        read = partial(_read, getattr(module, name), parts, bool(is_transposed(module)), device)
        (linears if is_linear else stacks).append(_Job(target, names, read))

    with ThreadPoolExecutor(_READERS) as pool:
        weights = [*pool.map(lambda job: job.read(map), linears)]
        # Joining experts holds them twice, so the threads work on one stack at a time.
        weights += [job.read(pool.map) for job in stacks]
    left, converted = dict(tensors), {}
    for job, weight in zip(linears + stacks, weights, strict=True):
        if weight is None:
            converted[job.target] = (
                model.get_parameter(job.target).numel() * settings.dtype.itemsize
            )
            continue
        path, _, name = job.target.rpartition(".")
        replace_parameter(model.get_submodule(path), name, weight)
        for each in job.names:
            del left[each]
    if sum(converted.values()) >= _WORTH_A_WARNING:
        size = format_bytes(sum(converted.values()))
        log.warning("%s of weights cannot stay quantized, such as %s", size, min(converted))
    route_llama4(model, only_quantized=True)
    return left


def _read(
    parameter: Any, parts: Parts, flip: bool, device: Any, each: Callable[..., Iterable[Any]]
) -> QuantizedWeight | None:
    """This rank's part. None if it has no quantized form. `each` is `map`, or a pool's.

    A wrong shape gives None too, and transformers then reports it.
    """
    shape, own = [1, *parameter.shape][-3:], [[range(1)], *own_ranges(parameter)][-3:]
    if flip:
        parts = [[source.transposed() for source in part] for part in parts]
        shape, own = [shape[0], shape[2], shape[1]], [own[0], own[2], own[1]]
    sizes = [part[0].shape[0] for part in parts]
    for part, size in zip(parts, sizes, strict=True):
        if [source.shape for source in part] != shape[0] * [(size, shape[2])]:
            return None
    if sum(sizes) != shape[1] or len(own[2]) != 1 or not all(own):
        return None

    matrices = []
    for number, rows in _pieces(own[1], sizes):
        sources = [parts[number][expert] for experts in own[0] for expert in experts]
        read = each(lambda source, rows=rows: source.read(rows, own[2][0], device), sources)
        if (matrix := join_experts(list(read))) is None:
            return None
        matrices.append(matrix)
    return QuantizedWeight(matrices, parameter.dtype, stack=parameter.ndim == 3, flip=flip)


def _pieces(spans: list[range], sizes: list[int]) -> Iterator[tuple[int, range]]:
    """Splits ranges of a joined matrix's rows into a part's number, and rows of that part."""
    for span in spans:
        first = 0
        for number, size in enumerate(sizes):
            if rows := range(max(span.start - first, 0), min(span.stop - first, size)):
                yield number, rows
            first += size


def own_ranges(parameter: Any) -> list[list[range]]:
    """For each dimension, the ranges that this rank holds."""
    own = [[range(size)] for size in parameter.shape]
    for axis, placement in enumerate(getattr(parameter, "placements", ())):
        if hasattr(placement, "dim"):
            mesh, packed = parameter.device_mesh, getattr(placement, "split_factor", 1)
            ranks, rank = mesh.size(axis), mesh.get_local_rank(axis)
            members = [
                _chunk(span, n, packed) for span in own[placement.dim] for n in range(packed)
            ]
            own[placement.dim] = [span for m in members if (span := _chunk(m, rank, ranks))]
    return own


def _chunk(span: range, number: int, count: int) -> range:
    size = -(-len(span) // count)
    return span[number * size :][:size]
