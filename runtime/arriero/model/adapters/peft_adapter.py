"""An adapter in PEFT's layout: adapter_config.json and adapter_model.safetensors."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from arriero.errors import ModelError
from arriero.model.adapters import base_model
from arriero.model.adapters.adapter import LoraModule
from arriero.model.adapters.peft_config import CONFIG, read_peft_config
from arriero.model.adapters.stored import Matrices, StoredAdapter, module_of
from arriero.model.architectures.text_model import TextModel
from arriero.model.checkpoint import Checkpoint
from arriero.model.conversion.tensors import read_blocks
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.safetensors_header import (
    FLOAT_BYTES,
    StoredTensor,
    read_safetensors_header,
)
from arriero.model.sources.base import ModelFiles
from arriero.planning.architectures import NATIVE_FAMILIES

WEIGHTS, PICKLE = "adapter_model.safetensors", "adapter_model.bin"

# A module inside a numbered layer. Some trainers leave in PEFT's name for the adapter.
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>[\w.]+\.\d+\.[\w.]+?)\.lora_(?P<side>[AB])"
    r"(?:\.default)?\.weight"
)


class PeftAdapter(StoredAdapter):
    def __init__(self, files: ModelFiles, name: str) -> None:
        super().__init__(files, WEIGHTS, name)
        self._config = config = read_peft_config(files)
        self.base_model, self.base_revision = config.base_model_name_or_path, config.revision
        if WEIGHTS not in files.names:
            remedy = "add it"
            if PICKLE in files.names:
                remedy = "save the adapter as safetensors, as a pickle can run code"
            raise ModelError(f"{files.label} has {CONFIG} but no {WEIGHTS}; {remedy}.")
        self._tensors: dict[str, dict[str, StoredTensor]] = {}
        for key, tensor in sorted(read_safetensors_header(files, WEIGHTS).items()):
            match = _TENSOR.fullmatch(key) if len(key) <= 256 else None
            if not match:
                raise self._unsupported_tensor(key)
            if tensor.dtype not in FLOAT_BYTES:
                raise ModelError(
                    f"{key} in {self.label} is not float32, float16 or bfloat16; save it as one."
                )
            self._tensors.setdefault(match["module"], {})[match["side"]] = tensor
        self.modules = self._as_saved = [self._module(module) for module in self._tensors]
        self._saved_names = {name: name for name in self._tensors}
        if not self.modules:
            raise ModelError(f"{self.label} has no tensors; save the adapter again.")

    def _module(self, name: str) -> LoraModule:
        shapes = {side: tensor.shape for side, tensor in self._tensors[name].items()}
        module = module_of(self.label, name, shapes.get("A"), shapes.get("B"))
        if module.rank != (told := self._config.rank_of(name)):
            raise ModelError(
                f"{name} in {self.label} has rank {module.rank}, and {CONFIG} says {told}; "
                "use the config that belongs with these weights."
            )
        return module

    def check(self, base: Checkpoint) -> None:
        base_model.check_name(self.files.label, self.base_model, base)
        # llama.cpp's converter reorders the rows of other architectures in ways of their own.
        if isinstance(base, GgufCheckpoint) and base.architecture not in NATIVE_FAMILIES.values():
            raise ModelError(
                f"A GGUF of the architecture {base.architecture!r} takes only GGUF adapters; "
                f"convert {self.files.label} with llama.cpp's convert_lora_to_gguf.py."
            )
        if not isinstance(base, GgufCheckpoint) and base.text_model.multimodal:
            self._keep_text_modules(base.text_model)
        base_model.check_shapes(self.files.label, self.modules, base)

    def _keep_text_modules(self, model: TextModel) -> None:
        """Those of the other towers have no effect on text."""
        kept = {name: each for each in self._as_saved if (name := model.name_of(each.name))}
        if not kept:
            raise ModelError(
                f"{self.label} changes no layer of the language model, and only text is served; "
                "serve its base without it."
            )
        self._saved_names = {name: each.name for name, each in kept.items()}
        self.modules = [dataclasses.replace(each, name=name) for name, each in kept.items()]

    def read(self, path: Path, module: LoraModule, head_dim: int) -> Matrices:
        saved = self._saved_names[module.name]
        tensors = self._tensors[saved]
        a, b = (np.concatenate(list(read_blocks(path, tensors[side]))) for side in "AB")
        scale = np.float32(self._config.scale_of(saved))
        return a.reshape(module.rank, module.inputs), b.reshape(module.outputs, module.rank) * scale
