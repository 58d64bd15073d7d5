"""An embedder or a cross-encoder in transformers' layout."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.architectures.llama_config import ModelConfig
from arriero.model.conversion.tensors import read_tensor
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.formats.safetensors_header import check_tensor, read_safetensors_header
from arriero.model.pooling.config import PoolingConfig, PoolingMode, PoolingTask
from arriero.model.pooling.detection import can_generate, class_name, own_classes
from arriero.model.pooling.encoder import bert_name, encoder_shapes, parse_encoder_config
from arriero.model.pooling.heads import HeadLayer, check_one_label, load_head, with_truncation
from arriero.model.pooling.modules import MODULES, DenseModule, Pipeline
from arriero.model.pooling.weights import Dense, EncoderConfig, NotImplementedHereError
from arriero.model.quantization.tensor import LogicalTensor
from arriero.planning.architectures import ENCODER_FAMILIES, NATIVE_FAMILIES

_ROBERTA_HEAD = ("classifier.dense", "classifier.out_proj")
# The linear layers of each family's ForSequenceClassification. A tanh lies between two.
_CLASSIFIERS: dict[str, tuple[PoolingMode, tuple[str, ...]]] = {
    "bert": ("cls", ("pooler.dense", "classifier")),
    **dict.fromkeys(("camembert", "mpnet", "roberta", "xlm-roberta"), ("cls", _ROBERTA_HEAD)),
    **dict.fromkeys(NATIVE_FAMILIES, ("lasttoken", ("score",))),
}
_NETWORK = ("embeddings.", "encoder.", "model.")  # Other tensors belong to some head.
_BUFFERS = ("position_ids", "token_type_ids", "rotary_emb.inv_freq")


def has_own_code(checkpoint: SafetensorsCheckpoint) -> bool:
    """Whether the network is the model's own, and perhaps not the one that its family names."""
    classes = [] if checkpoint.text_model.multimodal else own_classes(checkpoint.raw_config)
    return any(name.startswith("AutoModel") for name in classes)


class SafetensorsUse:
    """How the checkpoint does `task`. Reads only headers and small files, until `head`."""

    def __init__(self, checkpoint: SafetensorsCheckpoint, task: PoolingTask) -> None:
        self._checkpoint, self._task = checkpoint, task
        self._files, modules = checkpoint.files, checkpoint.modules
        _check_positions(checkpoint)
        if task == "rerank" and checkpoint.task != "rerank":
            raise ModelError(f"{self._files.label} has no head that scores a pair; use a reranker.")
        listed = modules.pipeline() if modules.listed else None
        # Its own settings are for its own task, as in sentence-transformers.
        self._is_described = listed is not None and task == checkpoint.task
        default = Pipeline(() if task == "rerank" else (self._default_mode(),))
        self._pipeline = listed if listed and self._is_described else default
        if task == "embed" and not self._pipeline.modes:
            raise ModelError(f"{MODULES} in {self._files.label} has no Pooling module; add one.")
        self.uses_classifier = not self._pipeline.modes
        known = None if has_own_code(checkpoint) else _CLASSIFIERS.get(checkpoint.architecture)
        self._classifier = known if self.uses_classifier else None
        self.needs_transformers_head = self.uses_classifier and not known

    def _default_mode(self) -> PoolingMode:
        raw = self._checkpoint.raw_config
        return "lasttoken" if can_generate(raw) and raw.get("is_causal", True) else "mean"

    @cached_property
    def config(self) -> PoolingConfig:
        pipeline, layers = self._pipeline, self._layers
        modes = pipeline.modes or (self._classifier[0] if self._classifier else "cls",)
        size = layers[-1].outputs if layers else len(modes) * self._checkpoint.facts.hidden_size
        if self._task == "rerank":
            check_one_label(self._labels() if self.uses_classifier else size, self._files.label)
            size = 1
        if not self._is_described:
            return PoolingConfig(self._task, modes, size)
        model = self._checkpoint.modules.model
        # sentence-transformers gives every embedder these two, empty unless it has its own.
        prompts = {"query": "", "document": ""} if self._task == "embed" else {}
        prompts |= {name: text or "" for name, text in model.prompts.items()}
        if model.default_prompt_name not in (None, *prompts):
            raise ModelError(
                f"The default prompt {model.default_prompt_name!r:.60} of {self._files.label} is "
                "not among its prompts; fix config_sentence_transformers.json."
            )
        return PoolingConfig(
            self._task,
            modes,
            min(size, model.truncate_dim or size),
            normalize=pipeline.normalize,
            include_prompt=pipeline.include_prompt,
            prompts=prompts,
            default_prompt=model.default_prompt_name,
        )

    def head(self) -> list[Dense]:
        if self.needs_transformers_head:
            what = f"the classifier of {class_name(self._checkpoint.raw_config)[:60]}"
            raise NotImplementedHereError(self._files.label, what, "torch")
        pooled = len(self.config.modes) * self._checkpoint.facts.hidden_size
        return with_truncation(load_head(self._layers), pooled, self.config.dimensions)

    def _labels(self) -> int:
        raw = self._checkpoint.raw_config
        if self._layers:
            return self._layers[-1].outputs
        labels = raw.get("id2label")
        count = len(labels) if isinstance(labels, dict) else raw.get("num_labels")
        return count if isinstance(count, int) else 2  # transformers' default.

    @cached_property
    def _layers(self) -> list[HeadLayer]:
        size = max(1, len(self._pipeline.modes)) * self._checkpoint.facts.hidden_size
        layers: list[HeadLayer] = []
        names = self._classifier[1] if self._classifier else ()
        for name in names:
            stored = _named_as_in_bert(self._checkpoint)
            weight = stored.get(f"{name}.weight")
            is_last, has_bias = name == names[-1], f"{name}.bias" in stored
            outputs = weight.shape[0] if weight and weight.shape and is_last else size
            module = DenseModule("", size, outputs, has_bias, "identity" if is_last else "tanh")
            layers.append(self._layer(stored, name, module))
        for module in self._pipeline.dense:
            if module.inputs != size:
                raise ModelError(
                    f"{module.file} in {self._files.label} takes {module.inputs} values but gets "
                    f"{size}; use the modules that belong with this model."
                )
            stored = dict(read_safetensors_header(self._files, module.file))
            layers.append(self._layer(stored, "linear", module))
            size = module.outputs
        return layers

    def _layer(self, stored: dict[str, LogicalTensor], name: str, module: DenseModule) -> HeadLayer:
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (module.outputs, module.inputs)}
        shapes |= {f"{name}.bias": (module.outputs,)} if module.bias else {}
        for key, shape in shapes.items():
            check_tensor(stored, key, shape, self._files.label)

        def blocks(suffix: str) -> Iterator[NDArray[np.float32]]:
            return read_tensor(self._files.fetch, stored[f"{name}.{suffix}"])

        return HeadLayer(module.outputs, module.bias, module.activation, blocks)


def _check_positions(checkpoint: SafetensorsCheckpoint) -> None:
    """transformers 5 has dropped these kinds, and would run the model without them."""
    kind = checkpoint.raw_config.get("position_embedding_type") or "absolute"
    is_stock = checkpoint.architecture in ENCODER_FAMILIES and not has_own_code(checkpoint)
    if is_stock and kind != "absolute":
        raise ModelError(
            f"{checkpoint.files.label} has the position_embedding_type {kind!r:.60}, which is not "
            "supported; use a model with absolute positions."
        )


def _named_as_in_bert(checkpoint: SafetensorsCheckpoint) -> dict[str, LogicalTensor]:
    return {bert_name(name): tensor for name, tensor in checkpoint.logical.items()}


class SafetensorsNetwork:
    """`PoolingWeights`. The constructor reads only headers."""

    config: EncoderConfig | ModelConfig

    def __init__(self, checkpoint: SafetensorsCheckpoint) -> None:
        self._files = files = checkpoint.files
        raw, family = checkpoint.raw_config, checkpoint.architecture
        if has_own_code(checkpoint):
            raise NotImplementedHereError(files.label, "code of its own", "torch")
        if family in ENCODER_FAMILIES:
            _check_positions(checkpoint)
            self.config = parse_encoder_config(raw, files.label)
            shapes, stored = encoder_shapes(self.config), _named_as_in_bert(checkpoint)
        elif family not in NATIVE_FAMILIES:
            raise NotImplementedHereError(files.label, f"the architecture {family!r}", "torch")
        elif not raw.get("is_causal", True) or raw.get("use_bidirectional_attention"):
            raise NotImplementedHereError(files.label, "bidirectional attention", "torch")
        else:
            self.config = dataclasses.replace(checkpoint.config, tied=True)
            shapes = self.config.tensor_shapes()
            stored = checkpoint.logical if checkpoint.task else checkpoint.tensors
        self.tensors = {
            name: check_tensor(stored, name, shape, files.label) for name, shape in shapes.items()
        }
        for name in sorted(stored.keys() - shapes.keys()):
            if name.startswith(_NETWORK) and not name.endswith(_BUFFERS):
                raise NotImplementedHereError(files.label, f"the tensor {name[:100]}", "torch")

    def rope_frequencies(self) -> list[float]:
        config = self.config
        return config.rope.frequencies(config.head_dim) if isinstance(config, ModelConfig) else []

    def blocks(self, name: str) -> Iterator[NDArray[np.float32]]:
        return read_tensor(self._files.fetch, self.tensors[name])

    def in_gguf(self, name: str) -> None:
        return None
