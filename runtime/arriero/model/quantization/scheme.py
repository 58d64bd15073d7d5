"""Parses how a checkpoint says that it is quantized, and refuses the methods that we cannot read.

The scheme gives only what the tensors' names and shapes leave open. Its lists of ignored modules
are not read: they use the names of whichever library wrote them, and are often incomplete.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import pydantic
from pydantic import AliasChoices, Field, PositiveInt

from arriero.errors import ModelError
from arriero.model.sources.base import ModelFiles, read_json

SCHEME_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""Where older tools state the scheme, and the method that each file implies."""

REMEDY = "use the original weights, or a copy in FP8, AWQ, GPTQ or compressed-tensors"

_MAX_NAME_LENGTH = 40
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"),
)
_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)


@dataclass(frozen=True)
class Group:
    """One way in which the checkpoint's matrices may be quantized."""

    bits: int
    block: tuple[int, int]
    """The rows and columns that share a scale. 0 stands for all."""
    is_integer: bool = False
    targets: tuple[str, ...] = ()
    """compressed-tensors' module names, classes and "re:" patterns."""


@dataclass(frozen=True)
class Scheme:
    method: Literal["fp8", "fbgemm_fp8", "modelopt", "compressed-tensors", "awq", "gptq", "mxfp4"]
    groups: tuple[Group, ...] = ()
    zeros_less_one: bool = False
    """GPTQ's first format stores each zero point minus one."""


def unsupported(what: str) -> ModelError:
    return ModelError(f"Checkpoints quantized with {what} are not supported; {REMEDY}.")


def declared_scheme(config: dict[str, Any]) -> Scheme | None:
    """The scheme in config.json, at the top or in the text model's part."""
    for level in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(level, dict) and level.get(key):
                return _parse(level[key], "config.json")
    return None


def scheme_beside(files: ModelFiles) -> Scheme | None:
    """The scheme in one of `SCHEME_FILES`."""
    for name, method in SCHEME_FILES.items():
        if name in files.names:
            return _parse({"quant_method": method} | read_json(files, name), name)
    return None


def _parse(raw: object, file: str) -> Scheme:
    if not isinstance(raw, dict):
        raise unsupported("another tool")
    raw = {key: value for key, value in raw.items() if value is not None}
    method = str(raw.get("quant_method") or _implied_method(raw)).lower()
    if method not in _PARSERS:
        raise unsupported(method[:_MAX_NAME_LENGTH])
    try:
        return _PARSERS[method](raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))[-_MAX_NAME_LENGTH:]
        raise ModelError(
            f"The quantization's {key} in {file} is wrong ({first['msg'].lower()}); fix the file."
        ) from error


def _implied_method(raw: dict[str, Any]) -> str:
    if "quant_algo" in raw:
        return "modelopt"
    return "bitsandbytes" if raw.get("load_in_4bit") or raw.get("load_in_8bit") else "another tool"


def _require(value: object, allowed: tuple[object, ...], what: str) -> None:
    """`what` names the feature, with {} for the value."""
    if value not in allowed:
        raise unsupported(what.format(str(value)[:_MAX_NAME_LENGTH]))


class _Fp8(pydantic.BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _fp8(raw: dict[str, Any]) -> Scheme:
    block = _Fp8.model_validate(raw).weight_block_size
    return Scheme("fp8", (Group(8, block),) if block else ())


def _modelopt(raw: dict[str, Any]) -> Scheme:
    nested = raw.get("quantization")
    algorithm = (nested if isinstance(nested, dict) else raw).get("quant_algo")
    if algorithm:  # It has none if only the KV cache is quantized.
        _require(str(algorithm).upper(), _MODELOPT_ALGORITHMS, "ModelOpt's {}")
    return Scheme("modelopt", (Group(8, (128, 128)), Group(8, (1, 32))))


class _Grouped(pydantic.BaseModel):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, ge=-1, validation_alias=AliasChoices("group_size", "q_group_size"))

    def group(self) -> Group:
        return Group(self.bits, (1, max(0, self.group_size)), is_integer=True)


class _Gptq(_Grouped):
    dynamic: dict[str, dict[str, Any]] = {}
    """GPTQModel's settings for the modules that match a pattern."""


def _awq(raw: dict[str, Any]) -> Scheme:
    config = _Grouped.model_validate(raw)
    for key in ("version", "format", "checkpoint_format"):
        _require(str(raw.get(key, "gemm")).lower(), ("gemm",), "AWQ's {} layout")
    if str(raw.get("backend")).lower() == "llm-awq":
        raise unsupported("AWQ's llm-awq layout")
    _require(config.bits, (4,), "{}-bit AWQ")
    return Scheme("awq", (config.group(),))


def _gptq(raw: dict[str, Any]) -> Scheme:
    config = _Gptq.model_validate(raw)
    layout = str(raw.get("checkpoint_format") or raw.get("format") or "gptq").lower()
    layout = "marlin" if raw.get("is_marlin_format") else layout
    _require(layout, ("gptq", "gptq_v2"), "GPTQ's {} layout")
    _require(raw.get("pack_dtype", "int32"), ("int32",), "GPTQ packed in {}")
    for key, what in (("rotation", "rotated weights"), ("adapter", "a correcting adapter")):
        if raw.get(key):
            raise unsupported(f"GPTQ and {what}")
    overrides = (_Grouped.model_validate(raw | each) for each in config.dynamic.values())
    groups = tuple(dict.fromkeys(each.group() for each in (config, *overrides)))
    for group in groups:
        _require(group.bits, (4, 8), "{}-bit GPTQ")
    return Scheme("gptq", groups, zeros_less_one=layout == "gptq")


class _CompressedWeights(pydantic.BaseModel):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = Field(None, ge=-1)
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    @pydantic.field_validator("block_structure", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.split("x") if isinstance(value, str) else value  # Once written "128x128".

    @property
    def block(self) -> tuple[int, int]:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "tensor" or not (self.strategy or self.group_size):
            return 0, 0
        return 1, max(0, self.group_size or 0)


class _CompressedGroup(pydantic.BaseModel):
    targets: tuple[str, ...] = ()
    format: str | None = None
    weights: _CompressedWeights | None = None


class _Compressed(pydantic.BaseModel):
    format: str = "dense"
    config_groups: dict[str, _CompressedGroup] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def _compressed_tensors(raw: dict[str, Any]) -> Scheme:
    config = _Compressed.model_validate(raw)
    # Sparse weights that are stored with their zeros are like any others.
    _require(config.sparsity_config.get("format", "dense"), ("dense",), "{} sparsity")
    if config.transform_config:
        raise unsupported("compressed-tensors' transforms (rotated weights)")
    groups = []
    for group in config.config_groups.values():
        _require(group.format or config.format, _COMPRESSED_FORMATS, "compressed-tensors' {}")
        if weights := group.weights:
            _require(weights.type, ("int", "float"), "compressed-tensors' type {}")
            _require(weights.num_bits, (4, 8), "{}-bit compressed-tensors")
            groups += [Group(weights.num_bits, weights.block, weights.type == "int", group.targets)]
    return Scheme("compressed-tensors", tuple(groups))


_PARSERS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "fp8": _fp8,
    "mxfp8": lambda raw: Scheme("fp8", (Group(8, (1, 32)),)),
    "fbgemm_fp8": lambda raw: Scheme("fbgemm_fp8"),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda raw: Scheme("mxfp4"),
}
