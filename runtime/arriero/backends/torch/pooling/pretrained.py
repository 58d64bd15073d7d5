"""Loads an embedder or a reranker as a transformers model."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from arriero.backends.torch.errors import blaming_the_model
from arriero.backends.torch.model.pretrained import Pretrained
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.loadable import check_network
from arriero.model.pooling.reading import has_own_code


class PretrainedPooling(Pretrained):
    """The network with no head, or if it `classifies`, with transformers' own for a sequence."""

    checkpoint: SafetensorsCheckpoint

    def __init__(
        self, checkpoint: SafetensorsCheckpoint, classifies: bool, trust_remote_code: bool
    ) -> None:
        self.checkpoint = checkpoint
        self.trust_remote_code = trust_remote_code
        self._weights = None
        self._classifies = classifies
        with self._staged(checkpoint) as folder:
            self.config, self.model_class = self._read_config(folder, checkpoint.architecture)
        self.config.use_cache = False

    def _read_config(self, folder: Path, family: str) -> tuple[Any, Any]:
        auto, classes = "AutoModel", transformers.MODEL_MAPPING
        if self._classifies:
            auto = "AutoModelForSequenceClassification"
            classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        check_network(self.checkpoint, self.trust_remote_code)
        is_own = has_own_code(self.checkpoint)
        with blaming_the_model(family):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_own)
            if own := is_own and self.checkpoint.raw_config["auto_map"].get(auto):
                loader = transformers.dynamic_module_utils.get_class_from_dynamic_module
                return config, loader(str(own), folder)
            return config, classes[type(config)]

    def load(self, weight_type: str, keep_quantized: bool = False, **placement: Any) -> Any:
        if "add_pooling_layer" in inspect.signature(self.model_class).parameters:
            placement["add_pooling_layer"] = False  # Its output is unused, and many files lack it.
        model, checkpoint = super().load(weight_type, keep_quantized, **placement), self.checkpoint
        if checkpoint.rope_override and not checkpoint.needs_transformers:
            rope, rotary = checkpoint.config.rope, model.base_model.rotary_emb
            rotary.inv_freq.copy_(torch.tensor(rope.frequencies(checkpoint.config.head_dim)))
            rotary.attention_scaling = rope.attention_scale
        return model

    def _worth_a_warning(self, model: Any, unused: Iterable[str]) -> list[str]:
        """Only the network's own, as the file may well have heads for other uses."""
        network = tuple(f"{name}." for name, _ in model.base_model.named_children())
        names = (name.removeprefix(f"{model.base_model_prefix}.") for name in unused)
        return [name for name in names if name.startswith(network)]
