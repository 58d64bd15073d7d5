"""Reads a GGUF file's metadata and tensor list, and checks them against the file's size.

The gguf package's reader needs the whole file on disk, and seconds for a large vocabulary.
"""

import math
import struct
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from arriero.errors import ModelError
from arriero.model.formats.gguf_types import TENSOR_TYPES
from arriero.model.sources.base import ModelFiles
from arriero.units import MIB, format_bytes

MAX_HEADER_BYTES = 256 * MIB

# Keys of our own, which llama.cpp ignores.
END_IDS_KEY = "arriero.eos_token_ids"  # GGUF has room for three, and most converters write one.
WINDOW_KEY = "arriero.sliding_window"  # A limit on the context that no RoPE scaling lifts.

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")

# Required types of the keys that other code reads unchecked; [str] is a list of strings.
_KEY_TYPES: dict[str, type | list[type]] = {
    "general.alignment": int,
    "general.architecture": str,
    "split.count": int,
    END_IDS_KEY: [int],
    WINDOW_KEY: int,
    "tokenizer.ggml.model": str,
    "tokenizer.ggml.pre": str,
    "tokenizer.ggml.tokens": [str],
    "tokenizer.ggml.token_type": [int],
    "tokenizer.ggml.merges": [str],
    **{f"tokenizer.ggml.{role}_token_id": int for role in ("bos", "eos", "eot", "eom")},
}


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]
    """Slowest dimension first, as in numpy and the reverse of the file."""
    type: str
    nbytes: int
    file: str
    offset: int
    """The position of the data, in bytes from the start of the file."""


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


class _Reader:
    def __init__(self, files: ModelFiles, name: str) -> None:
        self._files = files
        self._name = name
        self._data = b""
        self.label = f"{files.label}/{name}"
        self.size = files.size(name)
        self.offset = 0

    def damaged(self, detail: str) -> ModelError:
        return ModelError(f"{self.label} is damaged ({detail}); download or convert it again.")

    def truncated(self, detail: str) -> ModelError:
        return ModelError(f"{self.label} is truncated ({detail}); download or copy it again.")

    def _load(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over {format_bytes(MAX_HEADER_BYTES)}")
        loaded = len(self._data)
        if end <= self.size:
            self._data += self._files.read(self._name, loaded, max(end - loaded, loaded // 2, MIB))
        if end > len(self._data):
            raise self.truncated(f"it ends inside its header, after {self.size} bytes")

    def take(self, count: int) -> bytes:
        start, self.offset = self.offset, self.offset + count
        if self.offset > len(self._data):
            self._load(self.offset)
        return self._data[start : self.offset]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        """Reads a string array in an inlined loop, as a vocabulary has some 100,000 entries."""
        strings: list[str] = []
        data, at, length_at = self._data, self.offset, _LENGTH.unpack_from
        size = len(data)
        for _ in range(count):
            start = at + 8
            if start <= size and (end := start + length_at(data, at)[0]) <= size:
                strings.append(data[start:end].decode("utf-8", "replace"))
                at = end
            else:
                self.offset = at
                strings.append(self.string())
                data, at, size = self._data, self.offset, len(self._data)
        self.offset = at
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise self.damaged(f"it has a value of unknown type {kind}")
        return list(self.numbers(_SCALARS[kind], count))

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _ARRAY:
            return self.values(self.number("I"), self.number("Q"))
        return self.values(kind, 1)[0]


def _has_type(value: object, kind: type | list[type]) -> bool:
    if isinstance(kind, list):  # The items of an array all have one type.
        return isinstance(value, list) and all(type(item) is kind[0] for item in value[:1])
    return type(value) is kind


def read_gguf_header(files: ModelFiles, name: str) -> GgufHeader:
    reader = _Reader(files, name)
    magic = reader.take(4)
    if magic == b"vers":
        raise ModelError(
            f"{reader.label} is a Git LFS pointer; run `git lfs pull` to get the file."
        )
    if magic != b"GGUF":
        raise ModelError(f"{reader.label} is not a GGUF file; name one, or a model's folder.")
    if (version := reader.number("I")) not in (2, 3):
        raise ModelError(
            f"{reader.label} is GGUF version {version}; convert it to little-endian version 3."
        )
    tensor_count, key_count = reader.numbers("Q", 2)
    if max(tensor_count, key_count) > 1 << 20:
        raise reader.damaged("it declares over a million entries")
    metadata = {reader.string(): reader.value() for _ in range(key_count)}
    for key, kind in _KEY_TYPES.items():
        if key in metadata and not _has_type(metadata[key], kind):
            raise reader.damaged(f"{key} has the wrong type")

    tensors, data_bytes = {}, 0
    for _ in range(tensor_count):
        tensor_name = reader.string()
        if (dimensions := reader.number("I")) > 4:
            raise reader.damaged(f"it has a tensor of {dimensions} dimensions")
        shape = reader.numbers("Q", dimensions)[::-1]
        type_id, offset = reader.number("I"), reader.number("Q")
        if type_id not in TENSOR_TYPES:
            raise ModelError(
                f"{reader.label} has weights of ggml type {type_id}, which is not supported; "
                "use another quantization of the model."
            )
        type_name, block_weights, block_bytes = TENSOR_TYPES[type_id]
        if math.prod(shape[-1:]) % block_weights:
            raise reader.damaged(f"a tensor's rows are not whole blocks of {type_name}")
        nbytes = math.prod(shape) // block_weights * block_bytes
        tensors[tensor_name] = GgufTensor(shape, type_name, nbytes, name, offset)
        data_bytes = max(data_bytes, offset + nbytes)

    alignment = metadata.get("general.alignment", 32)
    if alignment < 1:
        raise reader.damaged("general.alignment is not a positive number")
    start = reader.offset + -reader.offset % alignment
    expected = start + data_bytes
    if tensors and reader.size < expected:
        raise reader.truncated(f"it has {reader.size} of {expected} bytes")
    ordered = sorted(tensors.values(), key=lambda tensor: tensor.offset)
    if any(one.offset + one.nbytes > other.offset for one, other in pairwise(ordered)):
        raise reader.damaged("two of its tensors overlap")
    placed = {key: replace(each, offset=start + each.offset) for key, each in tensors.items()}
    return GgufHeader(metadata, placed)
