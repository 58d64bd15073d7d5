"""When a checkpoint's own Python code is run in place of transformers'."""

from typing import Any

from arriero.model.architectures.cache_layout import SINK_FAMILIES
from arriero.model.architectures.latent_cache import LATENT_FAMILIES
from arriero.model.architectures.recurrent_state import RECURRENT_FAMILIES
from arriero.model.architectures.text_model import is_multimodal, text_model_of
from arriero.model.architectures.unserved import transformers_problem
from arriero.model.quantization.scheme import declared_scheme


def has_own_generator(raw: dict[str, Any]) -> bool:
    """Whether config.json names a causal LM of its own that the torch backend could run."""
    classes = raw.get("auto_map")
    if not isinstance(classes, dict) or not classes.get("AutoModelForCausalLM"):
        return False
    if is_multimodal(raw):  # Its code would build the other towers too.
        return False
    family = text_model_of(raw).family
    # Our layers, and our quantized weights, fit only into transformers' classes of these.
    has_our_parts = family in (*LATENT_FAMILIES, *RECURRENT_FAMILIES, *SINK_FAMILIES)
    return not has_our_parts and not (declared_scheme(raw) and not transformers_problem(family))
