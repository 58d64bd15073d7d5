"""When a checkpoint's own Python code is run in place of transformers'."""

from typing import Any

from arriero.model.architectures.latent_cache import LATENT_FAMILIES
from arriero.model.architectures.recurrent_state import RECURRENT_FAMILIES
from arriero.model.architectures.text_model import is_multimodal, text_model_of


def has_own_generator(raw: dict[str, Any]) -> bool:
    """Whether config.json names a causal LM of its own that the torch backend could run."""
    classes = raw.get("auto_map")
    if not isinstance(classes, dict) or not classes.get("AutoModelForCausalLM"):
        return False
    # Such code would build the other towers too, or layers that ours cannot take over.
    return not is_multimodal(raw) and text_model_of(raw).family not in (
        *LATENT_FAMILIES,
        *RECURRENT_FAMILIES,
    )
