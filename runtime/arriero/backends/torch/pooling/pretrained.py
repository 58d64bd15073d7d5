"""Loads an embedder or a reranker as a transformers model."""

import inspect
import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from arriero.backends.torch.errors import blaming_the_model
from arriero.backends.torch.model.pretrained import _DTYPES, Pretrained
from arriero.errors import ModelError, Setting
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.pooling.reading import has_own_code

log = logging.getLogger(__name__)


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
            self.config, self._class = self._read_config(folder, checkpoint.architecture)
        self.config.use_cache = False

    def _read_config(self, folder: Path, family: str) -> tuple[Any, Any]:
        auto, classes = "AutoModel", transformers.MODEL_MAPPING
        if self._classifies:
            auto = "AutoModelForSequenceClassification"
            classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        # transformers' class of the same family may load its weights, and yet give other results.
        is_own = has_own_code(self.checkpoint)
        if is_own and not self.trust_remote_code:
            raise ModelError(
                f"{self.checkpoint.name} has a network of its own; read its code, and pass ",
                Setting("trust_remote_code"),
                " to run it.",
            )
        if not is_own and family not in transformers.CONFIG_MAPPING:
            raise ModelError(
                f"transformers {transformers.__version__} lacks the architecture {family!r}; "
                "upgrade it, or use a GGUF file."
            )
        with blaming_the_model(family):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_own)
            if own := is_own and self.checkpoint.raw_config["auto_map"].get(auto):
                loader = transformers.dynamic_module_utils.get_class_from_dynamic_module
                return config, loader(str(own), folder)
            return config, classes[type(config)]

    def load(self, weight_type: str, **placement: Any) -> Any:
        checkpoint = self.checkpoint
        options = placement | {"config": self.config, "dtype": _DTYPES[weight_type]}
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        if "add_pooling_layer" in inspect.signature(self._class).parameters:
            options["add_pooling_layer"] = False  # Its output is not used, and many files lack it.
        with (
            self._staged(checkpoint, weights=True) as folder,
            blaming_the_model(checkpoint.architecture),
        ):
            model, report = self._class.from_pretrained(folder, use_safetensors=True, **options)
        # transformers would fill missing or mismatched tensors with random numbers.
        if wrong := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            raise ModelError(
                f"{checkpoint.name} lacks the tensor {min(wrong)}, or has it in another shape; "
                "use the weights that belong with this config.json."
            )
        # The file may well have heads for other uses.
        network = tuple(f"{name}." for name, _ in model.base_model.named_children())
        names = (n.removeprefix(f"{model.base_model_prefix}.") for n in report["unexpected_keys"])
        if unused := [name for name in names if name.startswith(network)]:
            log.warning(
                "%d tensors are not part of the model, such as %s", len(unused), min(unused)
            )
        self._patch_rope(model)
        if checkpoint.rope_override and not checkpoint.needs_transformers:
            rope, rotary = checkpoint.config.rope, model.base_model.rotary_emb
            rotary.inv_freq.copy_(torch.tensor(rope.frequencies(checkpoint.config.head_dim)))
            rotary.attention_scaling = rope.attention_scale
        return model.eval().requires_grad_(False)
