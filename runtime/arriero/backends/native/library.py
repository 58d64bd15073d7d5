"""The C library through ctypes. csrc/arriero.h defines and explains these types."""

import ctypes
import itertools
from ctypes import c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("libarriero.so")

GROUP = 32
ROW_SLACK = 16
PAGE_TOKENS = 16
EXTENT_PAGES = 16
CACHE_SLACK = 64
MAX_PARTS = 3

LINEAR_STORE, LINEAR_ADD, LINEAR_SWIGLU, LINEAR_GELU_ERF, LINEAR_GELU_TANH = range(5)


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Tensor(ctypes.Structure):
    _fields_ = _fields(data=c_void_p, width=c_int32, stride=c_int32)


class Matrix(ctypes.Structure):
    _fields_ = _fields(data=c_void_p, bias=c_void_p, type=c_int32, rows=c_int32, columns=c_int32)


class Norm(ctypes.Structure):
    _fields_ = _fields(weight=c_void_p, epsilon=c_float)


class Embed(ctypes.Structure):
    _fields_ = _fields(table=Matrix, output=Tensor, ids=c_void_p)


class Linear(ctypes.Structure):
    _fields_ = _fields(
        input=Tensor,
        norm=Norm,
        mode=c_int32,
        part_count=c_int32,
        parts=Matrix * MAX_PARTS,
        outputs=Tensor * MAX_PARTS,
        first_part=c_int32,
        wide_input=c_int32,
    )


class Lora(ctypes.Structure):
    _fields_ = _fields(a=c_void_p, b=c_void_p, rank=c_int32)


class LoraRun(ctypes.Structure):
    _fields_ = _fields(parts=c_void_p, first_row=c_int32, count=c_int32)


class LayerNorm(ctypes.Structure):
    _fields_ = _fields(rows=Tensor, weight=c_void_p, bias=c_void_p, epsilon=c_float)


class HeadNorm(ctypes.Structure):
    _fields_ = _fields(heads=Tensor, norm=Norm, head_dim=c_int32)


class Angles(ctypes.Structure):
    _fields_ = _fields(frequencies=c_void_p, output=Tensor, scale=c_float)


class Rope(ctypes.Structure):
    _fields_ = _fields(queries=Tensor, keys=Tensor, angles=Tensor, interleaved=c_int32)


class Attention(ctypes.Structure):
    _fields_ = _fields(
        queries=Tensor,
        keys=Tensor,
        values=Tensor,
        output=Tensor,
        cache=c_void_p,
        extent_stride=c_int64,
        head_dim=c_int32,
        window=c_int32,
        scale=c_float,
        bidirectional=c_int32,
    )


class SelectOutputs(ctypes.Structure):
    _fields_ = _fields(tensors=Tensor * 2)


class Sample(ctypes.Structure):
    _fields_ = _fields(logits=Tensor)


OP_KINDS = (Embed, Linear, HeadNorm, Angles, Rope, Attention, SelectOutputs, Sample, LayerNorm)
"""In the order of `OpKind`."""


class Op(ctypes.Structure):
    _fields_ = _fields(kind=c_int32, arguments=c_void_p)


class Draw(ctypes.Structure):
    _fields_ = _fields(
        seed=c_uint64,
        position=c_uint64,
        temperature=c_float,
        top_p=c_float,
        min_p=c_float,
        top_k=c_int32,
        row=c_int32,
        token=c_int32,
    )


class Step(ctypes.Structure):
    _fields_ = _fields(
        token_count=c_int32,
        span_count=c_int32,
        output_count=c_int32,
        draw_count=c_int32,
        tokens=c_void_p,
        spans=c_void_p,
        pages=c_void_p,
        output_rows=c_void_p,
        draws=c_void_p,
        lora_runs=c_void_p,
        lora_run_count=c_int32,
    )


_SHAPE = (c_void_p, c_int32, c_int32, c_int32)  # The kernels, a weight type, rows and columns.
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, and then the arguments.
    "arriero_kernels": (c_void_p, c_int32),
    "arriero_kernels_name": (c_char_p, c_void_p),
    "arriero_panel_rows": (c_int32, c_void_p),
    "arriero_packed_bytes": (c_size_t, *_SHAPE),
    "arriero_pack": (None, *_SHAPE, c_void_p, c_void_p),
    "arriero_create": (c_void_p, c_void_p, c_int32),
    "arriero_destroy": (None, c_void_p),
    "arriero_run": (c_int32, c_void_p, ctypes.POINTER(Op), c_int32, ctypes.POINTER(Step)),
}


@cache
def functions() -> ctypes.CDLL:
    """Each call releases the GIL."""
    library = ctypes.CDLL(str(PATH))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def usable_kernels() -> dict[str, int]:
    """The address of the kernels for each instruction set that this processor has, best first."""
    library = functions()
    found = itertools.takewhile(bool, map(library.arriero_kernels, itertools.count()))
    return {library.arriero_kernels_name(kernels).decode(): kernels for kernels in found}
