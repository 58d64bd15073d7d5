"""A checkpoint of either format as plain tensors under transformers' names."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

import gguf
import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.architectures.llama_config import HEAD, ModelConfig
from arriero.model.checkpoint import Checkpoint
from arriero.model.conversion import tensors
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.gguf_header import GgufTensor
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.sources.base import ModelFiles
from arriero.planning.architectures import NATIVE_FAMILIES

Blocks = Iterator[NDArray[np.float32]]

_ROPE_FREQS = "rope_freqs.weight"
_BLOCK_ROWS = 1024
# GGUF keys that may change the result, each with the only value that we implement.
_ASSUMED = {
    "attention.causal": True,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class LlamaCppOnlyError(ModelError):
    def __init__(self, model: str, feature: str) -> None:
        super().__init__(
            f"{model} has {feature}, which only llama.cpp can run; "
            "use the llamacpp backend, on a CPU or a GPU."
        )
        self.feature = feature


class Weights(Protocol):
    @property
    def config(self) -> ModelConfig:
        """The config, read from the headers alone. `tied` means that no LM head is stored."""

    def rope_frequencies(self) -> list[float]: ...

    def blocks(self, name: str) -> Blocks:
        """The tensor as [rows, columns] blocks; a vector is one column. Downloads its file."""


def weights_of(checkpoint: Checkpoint) -> Weights:
    return (
        GgufWeights(checkpoint)
        if isinstance(checkpoint, GgufCheckpoint)
        else _SafetensorsWeights(checkpoint)
    )


class _SafetensorsWeights:
    def __init__(self, checkpoint: SafetensorsCheckpoint) -> None:
        self._checkpoint = checkpoint
        self.config = dataclasses.replace(checkpoint.config, tied=HEAD not in checkpoint.tensors)

    def rope_frequencies(self) -> list[float]:
        return self.config.rope.frequencies(self.config.head_dim)

    def blocks(self, name: str) -> Blocks:
        return tensors.read_tensor(self._checkpoint.files.fetch, self._checkpoint.tensors[name])


class GgufWeights:
    def __init__(self, checkpoint: GgufCheckpoint, unused: Collection[str] = ()) -> None:
        """`unused` names tensors that the file may have beside the network's."""
        self._checkpoint = checkpoint
        self._stored = stored = {k: v for k, v in checkpoint.tensors.items() if k not in unused}
        facts, family = checkpoint.facts, checkpoint.architecture
        if family not in NATIVE_FAMILIES.values():
            raise self._unsupported(f"the architecture {family!r}")
        rope = checkpoint.rope[0]
        if rope.type == "longrope":  # type: ignore[comparison-overlap]
            raise self._unsupported("longrope scaling")
        if checkpoint.number("rope.dimension_count", facts.head_dim) != facts.head_dim:
            raise self._unsupported("partial RoPE")
        if checkpoint.number("attention.value_length", facts.head_dim) != facts.head_dim:
            raise self._unsupported("keys and values of different sizes")
        for key, value in _ASSUMED.items():
            if checkpoint.metadata.get(f"{family}.{key}", value) != value:
                raise self._unsupported(f"its own {key}")
        # Such a file's matrices expect a rotated input, and only its metadata says so.
        if any(key.startswith("prism.hadamard.") for key in checkpoint.metadata):
            raise self._unsupported("Hadamard-folded weights")
        declared = checkpoint.metadata.get(f"{family}.rope.scaling.type")
        if _ROPE_FREQS in stored and declared == "yarn":
            raise self._unsupported("yarn on top of llama3 scaling")
        # llama.cpp multiplies the RoPE type's attention scale by this factor.
        factor = checkpoint.number("rope.scaling.attn_factor", 1.0)
        if factor != 1 and rope.type != "yarn":
            raise self._unsupported("an attention factor without yarn")
        scale = rope.attention_scale * factor
        original = rope.original_context or checkpoint.number("context_length")
        if facts.heads % facts.kv_heads or facts.head_dim % 2 or not facts.head_dim:
            raise ModelError(
                f"{checkpoint.name} declares {facts.heads} query and {facts.kv_heads} KV heads of "
                f"size {facts.head_dim}, which no model can have; download or convert it again."
            )
        if facts.layers > len(stored):  # The name map takes time and memory for each layer.
            raise ModelError(
                f"{checkpoint.name} declares {facts.layers} layers but has only {len(stored)} "
                "tensors; download or convert it again."
            )
        self._gguf_name = tensors.gguf_namer(family, facts.layers)
        projections = ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o")
        projections += ("mlp.gate", "mlp.up", "mlp.down")  # type: ignore[assignment]
        self.config = ModelConfig(
            family=family,
            vocab_size=facts.vocab_size,
            hidden_size=facts.hidden_size,
            intermediate_size=facts.intermediate_size,
            layers=facts.layers,
            heads=facts.heads,
            kv_heads=facts.kv_heads,
            head_dim=facts.head_dim,
            context_length=facts.context_length,
            sliding_window=None,  # The context length is already capped at the window.
            norm_eps=checkpoint.number("attention.layer_norm_rms_epsilon", 1e-5),
            tied=self._gguf_name(HEAD) not in stored,
            biased=frozenset(
                f"{name.partition('.')[2]}_proj"
                for name in projections
                if self._gguf_name(f"model.layers.0.{name}_proj.bias") in stored
            ),
            rope=dataclasses.replace(rope, attention_factor=scale, original_context=original),
        )
        shapes = {self._gguf_name(name): s for name, s in self.config.tensor_shapes().items()}
        shapes |= {_ROPE_FREQS: (facts.head_dim // 2,)} if _ROPE_FREQS in stored else {}
        for name in sorted(shapes.keys() | stored.keys()):
            if name not in shapes:  # The experts of an MoE model, for example.
                raise self._unsupported(f"the tensor {name}")
            if name not in stored or stored[name].shape != shapes[name]:
                raise ModelError(
                    f"{checkpoint.name} lacks a tensor {name} of shape {shapes[name]}; "
                    "download or convert it again."
                )
        for type_name in sorted({tensor.type for tensor in stored.values()}):
            if not can_dequantize(type_name):
                raise self._unsupported(f"weights of type {type_name}")

    def _unsupported(self, what: str) -> ModelError:
        return LlamaCppOnlyError(self._checkpoint.name, what)

    def rope_frequencies(self) -> list[float]:
        rope, size = self.config.rope, self.config.head_dim
        if _ROPE_FREQS not in self._stored:
            return rope.frequencies(size)
        # This tensor is the file's only record of llama3 scaling, which long prompts depend on.
        divisors = np.concatenate(list(self._read(_ROPE_FREQS, 1)))[:, 0]
        unscaled = dataclasses.replace(rope, type="linear").frequencies(size)
        return [frequency / float(each) for frequency, each in zip(unscaled, divisors, strict=True)]

    def blocks(self, name: str) -> Blocks:
        size = self.config.head_dim
        permuted = self.config.family == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")
        for block in self._read(self._gguf_name(name), size):
            yield tensors.unpermute_qk(block, size) if permuted else block

    def stored(self, name: str) -> GgufTensor:
        return self._stored[self._gguf_name(name)]

    def path(self, name: str) -> Path:
        """Downloads the file that holds the tensor."""
        return self._checkpoint.files.fetch(self.stored(name).file)

    def vector(self, name: str) -> NDArray[np.float32]:
        """A norm's weight or a bias, in the file's own order."""
        return np.concatenate(list(self._read(self._gguf_name(name), 1)))[:, 0]

    def _read(self, name: str, row_multiple: int) -> Blocks:
        return read_gguf_blocks(self._checkpoint.files, self._stored[name], row_multiple)


def read_gguf_blocks(files: ModelFiles, tensor: GgufTensor, row_multiple: int = 1) -> Blocks:
    """The tensor as [rows, columns] blocks, in the file's own order. Downloads the file."""
    kind, columns = gguf.GGMLQuantizationType[tensor.type], math.prod(tensor.shape[1:])
    row_bytes, rows = tensor.nbytes // tensor.shape[0], _BLOCK_ROWS + -_BLOCK_ROWS % row_multiple
    with files.fetch(tensor.file).open("rb") as file:
        file.seek(tensor.offset)
        for first in range(0, tensor.shape[0], rows):
            data = file.read(min(rows, tensor.shape[0] - first) * row_bytes)
            block = gguf.dequantize(np.frombuffer(data, np.uint8).reshape(-1, row_bytes), kind)
            yield block.astype(np.float32, copy=False).reshape(-1, columns)


def can_dequantize(type_name: str) -> bool:
    """The gguf package has no public list of these types, so this tries one block."""
    try:
        kind = gguf.GGMLQuantizationType[type_name]
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True
