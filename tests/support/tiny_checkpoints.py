"""A tiny seeded checkpoint from any config.json, and transformers' model of it."""

import copy
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.checkpoints import add_tokenizer
from tests.support.tiny_config import shrink, shrink_tower

__all__ = ["TinyCheckpoint", "UnbuildableError", "build", "sample_config", "shrink"]

CONFIG_FOLDER = Path(__file__).with_name("configs")
"""One config of our own for each kind of layer and of quantization."""
_MAX_PARAMETERS = 50_000_000
_BASE_OF_OWN_CODE = {"mimo": "Qwen2ForCausalLM"}  # Its own class adds only a layer that drafts.


class UnbuildableError(Exception):
    """transformers cannot make a small model of this config."""


@dataclass
class TinyCheckpoint:
    path: Path
    oracle: transformers.PreTrainedModel
    """The whole model, other towers included, in float32 and with any weights dequantized."""

    @torch.no_grad()
    def logprobs(self, tokens):
        """[position, vocabulary]: the distribution of the token after each position."""
        logits = self.oracle(input_ids=torch.tensor([tokens]), use_cache=False).logits
        return logits[0].log_softmax(-1).numpy()


def sample_config(kind):
    return json.loads((CONFIG_FOLDER / f"{kind}.json").read_bytes())


def build(config, folder):
    """`folder` gets the shrunk config as it is spelled, and bfloat16 or quantized weights."""
    config = shrink(config)
    plain, quantization = _without_quantization(config)
    model = _seeded(plain)
    with tempfile.TemporaryDirectory() as scratch:
        floats = Path(scratch) if quantization else folder
        model.bfloat16().save_pretrained(floats)
        (floats / "generation_config.json").unlink(missing_ok=True)
        add_tokenizer(floats)
        if quantization:
            from tests.support.quantized import quantize_checkpoint

            file = floats / "model.safetensors"
            exact = quantize_checkpoint(floats, folder, quantization)
            tensors = safetensors.torch.load(file.read_bytes()) | exact
            tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
            safetensors.torch.save_file(tensors, file, metadata={"format": "pt"})
        oracle = type(model).from_pretrained(
            floats,
            config=model.config,
            dtype=torch.float32,
            attn_implementation="eager",  # SDPA drops a softcap and sinks.
        )
    (folder / "config.json").write_text(json.dumps(config))
    return TinyCheckpoint(folder, oracle.eval())


def _without_quantization(config):
    plain = {key: value for key, value in config.items() if key != "auto_map"}
    quantization = plain.pop("quantization_config", None)
    if plain.get("text_config"):
        plain["text_config"], inner = _without_quantization(plain["text_config"])
        quantization = quantization or inner
    return copy.deepcopy(plain), quantization


def _model_class(config):
    family = config.get("model_type")
    names = [
        *(config.get("architectures") or ()),
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family, ""),
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family, ""),
        _BASE_OF_OWN_CODE.get(family, ""),
    ]
    for name in names:
        if name and hasattr(transformers, name):
            return getattr(transformers, name)
    raise UnbuildableError(f"transformers has no model for {family!r}")


def _parsed(config_class, config):
    config = {key: value for key, value in config.items() if key != "model_type"}
    if limits := config.get("time_step_limit"):  # JSON's stand-in for infinity overflows float32.
        config["time_step_limit"] = [math.inf if n > 1e38 else n for n in limits]
    full = config_class.from_dict(copy.deepcopy(config))
    # A tower may leave its sizes to the defaults.
    for name in config_class.sub_configs.keys() - {"text_config"}:
        if tower := getattr(full, name):
            config[name] = shrink_tower(tower.to_dict())
    return config_class.from_dict(config)


def _seeded(config):
    model_class = _model_class(config)
    parsed = _parsed(model_class.config_class, config)
    with torch.device("meta"):
        size = model_class(parsed).num_parameters()
    if size > _MAX_PARAMETERS:
        raise UnbuildableError(f"transformers makes {size:,} parameters of the shrunk config")
    torch.manual_seed(0)
    model = model_class(parsed)
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if weight.is_floating_point():
                _seed(name, weight, parsed.get_text_config().hidden_size)
    return model


def _seed(name, weight, hidden_size):
    """So large that mistakes show, and with a recurrent state that outlasts a short text."""
    if name.endswith("A_log"):
        weight.uniform_(-4.0, -1.0)
    elif weight.dim() < 2:  # Norms start at 1, or at 0 where the model adds the 1.
        weight.add_(torch.randn_like(weight) * (0.05 if "correction" in name else 0.2))
    else:
        inputs = hidden_size if "experts" in name else math.prod(weight.shape[1:])
        weight.normal_(0.0, 1.3 / math.sqrt(inputs))
