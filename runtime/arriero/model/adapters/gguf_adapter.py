"""An adapter as llama.cpp's convert_lora_to_gguf.py writes it."""

import math
import re
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.adapters import base_model
from arriero.model.adapters.adapter import LoraModule
from arriero.model.adapters.stored import Matrices, StoredAdapter, module_of
from arriero.model.checkpoint import Checkpoint
from arriero.model.conversion.tensors import unpermute_qk
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.gguf_header import GgufTensor

_TENSOR = re.compile(r"blk\.(?P<layer>\d{1,4})\.(?P<matrix>\w{1,60})\.weight\.lora_(?P<side>[ab])")
_TYPES = ("F32", "F16", "BF16", "Q8_0")
_IN_TRANSFORMERS = {theirs: ours for ours, theirs in base_model.PROJECTIONS.items()}


def is_adapter(file: GgufCheckpoint) -> bool:
    return file.metadata.get("general.type") == "adapter"


class GgufAdapter(StoredAdapter):
    is_gguf = True

    def __init__(self, file: GgufCheckpoint) -> None:
        super().__init__(file.files, file.parts[0], file.name)
        self._architecture, metadata = file.architecture, file.metadata
        if metadata.get("adapter.type") != "lora" or len(file.parts) > 1:
            raise ModelError(f"{self.label} is not a LoRA adapter in one file; name one that is.")
        if "adapter.alora.invocation_tokens" in metadata:
            raise ModelError(f"{self.label} is an activated LoRA (aLoRA); use a plain one.")
        self._alpha = metadata.get("adapter.lora.alpha", 0.0)
        if not isinstance(self._alpha, int | float) or not math.isfinite(self._alpha):
            raise ModelError(f"adapter.lora.alpha in {self.label} is no number; convert it again.")
        url = str(metadata.get("general.base_model.0.repo_url", ""))
        self.base_model = url.partition("huggingface.co/")[2] or None

        self._tensors: dict[str, dict[str, GgufTensor]] = {}
        for key, tensor in file.tensors.items():
            if not (match := _TENSOR.fullmatch(key)):
                raise self._unsupported_tensor(key)
            if tensor.type not in _TYPES:
                raise ModelError(
                    f"{key} in {self.label} is {tensor.type}; convert to {', '.join(_TYPES)}."
                )
            self._tensors.setdefault(_module_name(match), {})[match["side"]] = tensor
        for name, sides in sorted(self._tensors.items()):
            shapes = {side: tensor.shape for side, tensor in sides.items()}
            self.modules.append(module_of(self.label, name, shapes.get("a"), shapes.get("b")))

    def check(self, base: Checkpoint) -> None:
        base_model.check_name(self.label, self.base_model, base)
        if not (theirs := base_model.gguf_architecture_of(base)):
            raise ModelError(
                f"Safetensors of the architecture {base.architecture!r} take no GGUF adapter; "
                f"use {self.label} in PEFT's layout."
            )
        if theirs != self._architecture:
            raise ModelError(
                f"{self.label} is for the architecture {self._architecture[:60]!r}, and the "
                f"model's is {theirs!r}; serve it on the model that it was trained on."
            )
        base_model.check_shapes(self.label, self.modules, base)

    def read(self, path: Path, module: LoraModule, head_dim: int) -> Matrices:
        a, b = (_dequantized(path, self._tensors[module.name][side]) for side in "ab")
        if self._architecture == "llama" and module.name.endswith(("q_proj", "k_proj")):
            b = unpermute_qk(b, head_dim)
        return a, b * np.float32(self._alpha / module.rank if self._alpha else 1)


def _module_name(match: re.Match[str]) -> str:
    """A matrix that Llama lacks keeps its GGUF name, as only llama.cpp will load it."""
    if ours := _IN_TRANSFORMERS.get(match["matrix"]):
        return f"model.layers.{int(match['layer'])}.{ours}"
    return f"blk.{match['layer']}.{match['matrix']}"


def _dequantized(path: Path, tensor: GgufTensor) -> NDArray[np.float32]:
    rows = np.fromfile(path, np.uint8, tensor.nbytes, offset=tensor.offset)
    values = gguf.dequantize(
        rows.reshape(tensor.shape[0], -1), gguf.GGMLQuantizationType[tensor.type]
    )
    return values.astype(np.float32, copy=False).reshape(tensor.shape)
