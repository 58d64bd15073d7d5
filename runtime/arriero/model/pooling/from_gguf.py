"""An embedder or a cross-encoder in a GGUF file."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError, Setting
from arriero.model.architectures.llama_config import ModelConfig
from arriero.model.conversion.tensors import gguf_namer
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.gguf_header import GgufTensor
from arriero.model.pooling import gguf_keys
from arriero.model.pooling.config import PoolingConfig, PoolingMode, PoolingTask
from arriero.model.pooling.encoder import encoder_shapes
from arriero.model.pooling.gguf_keys import CLASSIFIER, POOLER
from arriero.model.pooling.heads import HeadLayer, check_one_label, load_head, with_truncation
from arriero.model.pooling.modules import GenerativeRerankerError
from arriero.model.pooling.weights import Dense, EncoderConfig, NotImplementedHereError
from arriero.model.weights import GgufWeights, LlamaCppOnlyError, can_dequantize, read_gguf_blocks
from arriero.planning.architectures import GGUF_ENCODERS

_DENSE = ("dense_2", "dense_3")  # sentence-transformers' Dense modules, with no activation.
_HEAD_TENSORS = frozenset(
    f"{name}.{suffix}" for name in (POOLER, CLASSIFIER, *_DENSE) for suffix in ("weight", "bias")
)
_POSITIONS, _TOKEN_TYPES = "position_embd.weight", "token_types.weight"


class GgufUse:
    """How the file does `task`. Reads only its header, until `head`."""

    needs_transformers_head = False

    def __init__(self, checkpoint: GgufCheckpoint, task: PoolingTask) -> None:
        self._checkpoint, self._task = checkpoint, task
        self._is_encoder = checkpoint.architecture in GGUF_ENCODERS
        if checkpoint.task == "rerank" and "tokenizer.chat_template.rerank" in checkpoint.metadata:
            raise GenerativeRerankerError(checkpoint.name)
        if task == "rerank" and checkpoint.task != "rerank":
            raise ModelError(f"{checkpoint.name} has no head that scores a pair; use a reranker.")
        if checkpoint.rope_override and _POSITIONS in checkpoint.tensors:
            # The longer context would be read from beyond the end of that table.
            raise ModelError(
                f"{checkpoint.name} has a table of positions and no RoPE; leave out ",
                Setting("rope_scaling"),
                " and ",
                Setting("rope_factor"),
                ".",
            )

    @cached_property
    def config(self) -> PoolingConfig:
        checkpoint, layers = self._checkpoint, self._layers
        size = layers[-1].outputs if layers else checkpoint.facts.hidden_size
        if self._task == "rerank":
            check_one_label(size, checkpoint.name)
        is_own_task = self._task == checkpoint.task
        own = gguf_keys.own_settings(checkpoint.metadata if is_own_task else {})
        return PoolingConfig(
            self._task,
            (self._mode(),),
            min(size, own.dimensions or size),
            normalize=own.normalize and self._task == "embed",
            include_prompt=own.include_prompt,
            prompts=own.prompts,
            default_prompt=own.default_prompt,
        )

    def head(self) -> list[Dense]:
        pooled = self._checkpoint.facts.hidden_size
        return with_truncation(load_head(self._layers), pooled, self.config.dimensions)

    def _mode(self) -> PoolingMode:
        metadata, architecture = self._checkpoint.metadata, self._checkpoint.architecture
        if self._task == "rerank":
            kind = metadata.get(f"{architecture}.classifier.pooling_type")
            default: PoolingMode = "cls" if self._is_encoder else "lasttoken"
        else:
            kind = gguf_keys.pooling_type(metadata)
            is_causal = metadata.get(f"{architecture}.attention.causal", not self._is_encoder)
            default = "lasttoken" if is_causal else "mean"
        return next((mode for mode, n in gguf_keys.POOLING_TYPES.items() if n == kind), default)

    @cached_property
    def _layers(self) -> list[HeadLayer]:
        stored = self._checkpoint.tensors
        if self._task == "embed":
            names = [name for name in _DENSE if f"{name}.weight" in stored]
        else:
            names = [POOLER, CLASSIFIER] if self._is_encoder else [CLASSIFIER]
            self._check_classifier(names)
        layers, size = [], self._checkpoint.facts.hidden_size
        for name in names:
            layers.append(self._layer(name, size, "tanh" if name == POOLER else "identity"))
            size = layers[-1].outputs
        return layers

    def _check_classifier(self, names: list[str]) -> None:
        checkpoint = self._checkpoint
        stored, architecture = checkpoint.tensors, checkpoint.architecture
        for name in names:
            # llama.cpp's converter leaves out BERT's pooler, and the scores are then meaningless.
            if f"{name}.weight" not in stored:
                raise ModelError(
                    f"{checkpoint.name} lacks {name}.weight, a layer of its classifier, so its "
                    "scores would be wrong; serve the safetensors, or use `arriero convert`."
                )
        activation = checkpoint.metadata.get(f"{architecture}.classifier.activation", "tanh")
        if architecture == "bert" and _TOKEN_TYPES not in stored:
            activation = "relu"  # Only DistilBERT has no token types.
        if activation != "tanh" or "cls.norm.weight" in stored:
            what = "a norm" if activation == "tanh" else f"the activation {activation!r:.60}"
            raise ModelError(
                f"The classifier of {checkpoint.name} has {what}, which is not supported in GGUF; "
                "serve the safetensors on the torch backend."
            )

    def _layer(self, name: str, inputs: int, activation: Literal["identity", "tanh"]) -> HeadLayer:
        checkpoint = self._checkpoint
        weight, bias = checkpoint.tensors[f"{name}.weight"], checkpoint.tensors.get(f"{name}.bias")
        outputs = math.prod(weight.shape[:-1])  # A single row is stored as a vector.
        fits = weight.shape[-1:] == (inputs,) and (not bias or bias.shape == (outputs,))
        if not (outputs and fits and all(can_dequantize(t.type) for t in (weight, bias or weight))):
            raise ModelError(
                f"{name} in {checkpoint.name} has the wrong shape or type; convert the model again."
            )
        tensors = {"weight": dataclasses.replace(weight, shape=(outputs, inputs)), "bias": bias}

        def blocks(suffix: str) -> Iterator[NDArray[np.float32]]:
            return read_gguf_blocks(checkpoint.files, tensors[suffix] or weight)

        return HeadLayer(outputs, bias is not None, activation, blocks)


class GgufEncoder:
    """`PoolingWeights` of the architecture bert, whose converter crops RoBERTa's positions."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._files, facts, stored = checkpoint.files, checkpoint.facts, checkpoint.tensors
        if checkpoint.metadata.get("bert.attention.causal") or _TOKEN_TYPES not in stored:
            what = "causal attention" if _TOKEN_TYPES in stored else "no token types"
            raise NotImplementedHereError(checkpoint.name, what, "llamacpp")
        if facts.layers > len(stored) or facts.hidden_size % facts.heads:
            raise ModelError(
                f"{checkpoint.name} declares {facts.layers} layers of {facts.heads} heads, which "
                "its tensors cannot be; download or convert it again."
            )
        self.config = EncoderConfig(
            vocab_size=facts.vocab_size,
            hidden_size=facts.hidden_size,
            intermediate_size=facts.intermediate_size,
            layers=facts.layers,
            heads=facts.heads,
            positions=checkpoint.number("context_length"),
            first_position=0,
            token_types=math.prod(stored[_TOKEN_TYPES].shape[:-1]),
            norm_eps=checkpoint.number("attention.layer_norm_epsilon", 1e-12),
            gelu=gguf_keys.own_settings(checkpoint.metadata).gelu,
        )
        gguf_name, shapes = gguf_namer("bert", facts.layers), encoder_shapes(self.config)
        for name in sorted(stored.keys() - set(map(gguf_name, shapes)) - _HEAD_TENSORS):
            raise NotImplementedHereError(checkpoint.name, f"the tensor {name[:100]}", "llamacpp")
        self._tensors: dict[str, GgufTensor] = {}
        for name, shape in shapes.items():
            tensor = stored.get(gguf_name(name))
            if not tensor or shape not in (tensor.shape, (1, *tensor.shape)):
                what = f"no tensor {gguf_name(name)} of shape {shape}"
                raise NotImplementedHereError(checkpoint.name, what, "llamacpp")
            self._tensors[name] = dataclasses.replace(tensor, shape=shape)
        for kind in sorted({tensor.type for tensor in self._tensors.values()}):
            if not can_dequantize(kind):
                raise NotImplementedHereError(checkpoint.name, f"{kind} weights", "llamacpp")

    def rope_frequencies(self) -> list[float]:
        return []

    def blocks(self, name: str) -> Iterator[NDArray[np.float32]]:
        return read_gguf_blocks(self._files, self._tensors[name])

    def in_gguf(self, name: str) -> tuple[Path, GgufTensor]:
        return self._files.fetch(self._tensors[name].file), self._tensors[name]


class GgufDecoder:
    """`PoolingWeights` of a Llama-like file."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        try:
            self._weights = GgufWeights(checkpoint, unused=_HEAD_TENSORS)
        except LlamaCppOnlyError as error:
            raise NotImplementedHereError(checkpoint.name, error.feature, "llamacpp") from error
        self.config: ModelConfig = dataclasses.replace(self._weights.config, tied=True)

    def rope_frequencies(self) -> list[float]:
        return self._weights.rope_frequencies()

    def blocks(self, name: str) -> Iterator[NDArray[np.float32]]:
        return self._weights.blocks(name)

    def in_gguf(self, name: str) -> tuple[Path, GgufTensor]:
        return self._weights.path(name), self._weights.stored(name)
