"""Reads the tensor list of a safetensors file, and checks it against the file's size.

The safetensors package needs the whole file on disk, and torch or jax for bfloat16.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

import pydantic

from arriero.errors import ModelError
from arriero.model.sources.base import ModelFiles
from arriero.planning.facts import QUANTIZED_TYPES
from arriero.units import MIB

_MAX_HEADER_BYTES = 100 * MIB  # The format's own limit.
FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_BYTES = FLOAT_BYTES | {"I32": 4} | dict.fromkeys(("I8", "U8", "F8_E4M3", "F8_E8M0"), 1)


@dataclass(frozen=True)
class StoredTensor:
    file: str
    offset: int
    """The position of the data, in bytes from the start of the file."""
    nbytes: int
    dtype: str
    shape: tuple[int, ...]


class _Described(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


_Tensor = TypeVar("_Tensor", bound=_Described)


class _Entry(pydantic.BaseModel):
    dtype: str
    shape: tuple[pydantic.NonNegativeInt, ...]
    data_offsets: tuple[pydantic.NonNegativeInt, pydantic.NonNegativeInt]


def read_safetensors_header(files: ModelFiles, name: str) -> dict[str, StoredTensor]:
    label = f"{files.label}/{name}"
    prefix = files.read(name, 0, 8)
    if prefix == b"version ":
        raise ModelError(f"{label} is a Git LFS pointer; run `git lfs pull` to get the file.")
    damaged = ModelError(f"{label} is not a whole safetensors file; download or copy it again.")
    length = int.from_bytes(prefix, "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise damaged
    try:
        header = pydantic.TypeAdapter(dict[str, object]).validate_json(files.read(name, 8, length))
        header.pop("__metadata__", None)
        entries = {key: _Entry.model_validate(value) for key, value in header.items()}
    except pydantic.ValidationError as error:
        raise damaged from error

    tensors = {}
    for key, entry in entries.items():
        start, end = entry.data_offsets
        width = _BYTES.get(entry.dtype)
        if width and end - start != width * math.prod(entry.shape):
            raise damaged
        tensors[key] = StoredTensor(name, 8 + length + start, end - start, entry.dtype, entry.shape)
    expected = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if (size := files.size(name)) < expected:
        raise ModelError(
            f"{label} is truncated (it has {size} of {expected} bytes); download or copy it again."
        )
    return tensors


def check_tensor(
    stored: Mapping[str, _Tensor], name: str, shape: tuple[int, ...], model: str
) -> _Tensor:
    """The tensor, which must have this shape, and a float type or a quantization that we read."""
    remedy = "use the weights that belong with this config.json"
    if name not in stored:
        raise ModelError(f"{model} lacks the tensor {name}; {remedy}.")
    if stored[name].shape != shape:
        raise ModelError(f"{name} has shape {stored[name].shape}, not {shape}; {remedy}.")
    if stored[name].dtype not in (*FLOAT_BYTES, *QUANTIZED_TYPES):
        raise ModelError(
            f"{name} is {stored[name].dtype}; use weights in float32, float16 or bfloat16."
        )
    return stored[name]
