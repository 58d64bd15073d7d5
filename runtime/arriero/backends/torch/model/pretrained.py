"""Loads a safetensors or GGUF checkpoint as a transformers model."""

import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from arriero.backends.torch.errors import blaming_the_model, cannot_serve
from arriero.backends.torch.model.text_only import causal_lm_class, with_experts_transposed
from arriero.backends.torch.quantization.dequantizing import dequantized
from arriero.errors import ModelError
from arriero.model.architectures.generic_config import LENGTH_DEPENDENT_ROPE
from arriero.model.architectures.llama_config import ModelConfig
from arriero.model.architectures.recurrent_state import RECURRENT_FAMILIES
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.safetensors_checkpoint import INDEX, SINGLE_FILE, SafetensorsCheckpoint
from arriero.model.loadable import check_generator
from arriero.model.quantization.tensor import is_filler_bias
from arriero.model.weights import Weights, weights_of

log = logging.getLogger(__name__)

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
# Config keys that choose how the model runs. They are dropped: one may even name code on the Hub.
_RUN_KEYS = re.compile(r"implementation|^(return_dict|transformers_weights|output_\w+s)$")


class Pretrained:
    """A checkpoint for transformers. The constructor checks the config, and fetches no weights."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool = False) -> None:
        self.checkpoint = checkpoint
        self.trust_remote_code = trust_remote_code
        self._weights = None if checkpoint.needs_transformers else weights_of(checkpoint)
        if isinstance(checkpoint, GgufCheckpoint):
            assert self._weights
            self.config = _config_of_gguf(self._weights.config)
            self.model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
            return
        with self._staged(checkpoint) as folder:
            self.config, self.model_class = self._read_config(folder, checkpoint.architecture)
        # Hybrids disclaim this for their recurrent layers, which our own code takes over.
        is_hybrid = checkpoint.architecture in RECURRENT_FAMILIES
        if not is_hybrid and not self.model_class.is_backend_compatible():
            raise cannot_serve(self.config.model_type, "its attention cannot be replaced")

    def _read_config(self, folder: Path, family: str) -> tuple[Any, Any]:
        assert isinstance(self.checkpoint, SafetensorsCheckpoint)
        check_generator(self.checkpoint, self.trust_remote_code)
        runs_remote = self.checkpoint.runs_own_code and self.trust_remote_code
        with blaming_the_model(family):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=runs_remote)
            if runs_remote:
                remote = self.checkpoint.raw_config["auto_map"]["AutoModelForCausalLM"]
                loader = transformers.dynamic_module_utils.get_class_from_dynamic_module
                return config, loader(str(remote), folder)
            return config, causal_lm_class(config)

    @contextlib.contextmanager
    def _staged(self, checkpoint: SafetensorsCheckpoint, weights: bool = False) -> Iterator[Path]:
        """Yields a temporary folder with a cleaned config.json, and only the files to be read."""
        config = _without_run_keys(checkpoint.text_config)
        if self._weights:  # We compute RoPE for the native families, and `load` installs it.
            config = {key: value for key, value in config.items() if key not in _ROPE_KEYS}
        linked = checkpoint.weight_files if weights else []
        with tempfile.TemporaryDirectory(prefix="arriero-") as name:
            folder = Path(name)
            (folder / "config.json").write_text(json.dumps(config))
            if weights and SINGLE_FILE not in linked:
                names, stored = checkpoint.original_names, checkpoint.stored
                index = {"metadata": {}, "weight_map": {names[n]: stored[n].file for n in stored}}
                (folder / INDEX).write_text(json.dumps(index))
            self._link(folder, linked)
            yield folder

    def _link(self, folder: Path, names: list[str]) -> None:
        files = self.checkpoint.files
        code = [n for n in files.names if self.trust_remote_code and n.endswith(".py")]
        for name in [*names, *code]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(files.fetch(name).absolute())

    def link_into(self, folder: Path) -> Path:
        """Links the model's files into `folder`. Returns a path that a worker can open offline."""
        checkpoint = self.checkpoint
        if isinstance(checkpoint, GgufCheckpoint):
            self._link(folder, checkpoint.parts)
            return folder / checkpoint.parts[0]
        index = [] if checkpoint.weight_files == [SINGLE_FILE] else [INDEX]
        self._link(folder, checkpoint.needed_files() + checkpoint.extra_files() + index)
        return folder

    def load(self, weight_type: str, keep_quantized: bool = False, **placement: Any) -> Any:
        """`placement` is transformers' `device_map` or `distributed_config`, and the like.

        With `keep_quantized`, `weight_type` is that of the tensors that are stored as floats.
        """
        checkpoint, dtype = self.checkpoint, _DTYPES[weight_type]
        if isinstance(checkpoint, GgufCheckpoint):
            assert self._weights
            state = _dequantized(self._weights, self.config, dtype)
            return self._load(self.model_class, None, state_dict=state, dtype=dtype, **placement)
        with blaming_the_model(checkpoint.architecture):
            if checkpoint.logical != checkpoint.stored:
                tensors = dequantized(checkpoint, _slices(checkpoint), dtype)
            elif checkpoint.text_model.multimodal:
                tensors = _slices(checkpoint)
            else:  # A model's own code may expect a folder.
                with self._staged(checkpoint, weights=True) as folder:
                    placement |= {"use_safetensors": True, "dtype": dtype}
                    return self._load(self.model_class, folder, **placement)
            model_class = self.model_class
            if keep_quantized:
                from arriero.backends.torch.quantization.loading import keeping_quantized

                model_class = keeping_quantized(model_class)
            if checkpoint.text_model.multimodal == "qwen3_vl_moe":
                tensors = with_experts_transposed(tensors, self.config)
            return self._load(model_class, None, state_dict=tensors, dtype=dtype, **placement)

    def _load(self, model_class: Any, folder: Path | None, **options: Any) -> Any:
        checkpoint = self.checkpoint
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = model_class.from_pretrained(folder, config=self.config, **options)
        # transformers would fill missing or mismatched tensors with random numbers.
        if wrong := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            raise ModelError(
                f"{checkpoint.name} lacks the tensor {min(wrong)}, or has it in another shape; "
                "use the weights that belong with this config.json."
            )
        if unused := self._worth_a_warning(model, report["unexpected_keys"]):
            log.warning(
                "%d tensors are not part of the model, such as %s", len(unused), min(unused)
            )
        self._patch_rope(model)
        return model.eval().requires_grad_(False)

    def _worth_a_warning(self, model: Any, unused: Iterable[str]) -> list[str]:
        """Those of the file's unused tensors that suggest a wrong config."""
        if isinstance(self.checkpoint, GgufCheckpoint):
            return list(unused)
        # transformers reads whole files, which may also have MTP layers.
        used, tensors = self.checkpoint.text_model.name_of, self.checkpoint.logical
        names = unused if self.checkpoint.text_model.multimodal else filter(used, unused)
        return [name for name in names if not is_filler_bias(name, tensors)]

    def _patch_rope(self, model: Any) -> None:
        if self._weights:
            rotary = model.model.rotary_emb
            rotary.inv_freq.copy_(torch.tensor(self._weights.rope_frequencies()))
            rotary.attention_scaling = self._weights.config.rope.attention_scale
        for module in model.modules():
            # These switch frequencies by the batch's highest position, but only past our context.
            if getattr(module, "rope_type", None) in LENGTH_DEPENDENT_ROPE:
                module.rope_type = "default"


def _slices(checkpoint: SafetensorsCheckpoint) -> dict[str, Any]:
    """The text model's tensors, each read only when it is indexed."""
    files, names = checkpoint.files, checkpoint.original_names
    opened: dict[str, Any] = {
        name: safetensors.safe_open(files.fetch(name), "pt") for name in checkpoint.weight_files
    }
    return {n: opened[each.file].get_slice(names[n]) for n, each in checkpoint.stored.items()}


def _without_run_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_run_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _RUN_KEYS.search(key)
    }


def _config_of_gguf(config: ModelConfig) -> Any:
    biases = {}
    if config.family != "qwen2":  # Its biases are always there.
        biases["attention_bias"] = any(f"{name}_proj" in config.biased for name in "qkvo")
        biases["mlp_bias"] = any(f"{n}_proj" in config.biased for n in ("gate", "up", "down"))
    return transformers.AutoConfig.for_model(
        config.family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_dim,
        max_position_embeddings=config.context_length,
        rms_norm_eps=config.norm_eps,
        tie_word_embeddings=config.tied,
        **biases,
    )


class _LazyTensor:
    """A lazy tensor, like a safetensors slice, so that only a few are in memory at once."""

    def __init__(self, weights: Weights, name: str, shape: tuple[int, ...], dtype: torch.dtype):
        self._weights, self._name, self._shape, self._dtype = weights, name, shape, dtype

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def __getitem__(self, index: Any) -> Tensor:
        blocks = [torch.tensor(b, dtype=self._dtype) for b in self._weights.blocks(self._name)]
        return torch.cat(blocks).reshape(self._shape)[index]


def _dequantized(weights: Weights, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    shapes = weights.config.tensor_shapes()
    state: dict[str, Any] = {
        n: _LazyTensor(weights, n, shape, dtype) for n, shape in shapes.items()
    }
    for name, shape in shapes.items():
        # transformers gives a bias to all of a block's projections, or to none.
        switch = "attention_bias" if ".self_attn." in name else "mlp_bias"
        if name.endswith("_proj.weight") and getattr(config, switch, False):
            state.setdefault(name.replace(".weight", ".bias"), torch.zeros(shape[0], dtype=dtype))
    return state
