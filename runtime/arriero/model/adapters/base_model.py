"""Checks that an adapter belongs to the model that it is applied to."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from arriero.errors import ModelError
from arriero.model.adapters.adapter import LoraModule
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.sources.base import redact_urls
from arriero.planning.architectures import NATIVE_FAMILIES

log = logging.getLogger(__name__)

PROJECTIONS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
"""A Llama-like layer's matrices, by their names in transformers and in GGUF."""

_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::[\w.-]+|/.+\.gguf)?", re.I | re.A)
# What a mirror or a quantized copy adds to a model's name.
_PACKAGING = re.compile(
    r"(?<![a-z0-9])(i?q\d(_[a-z0-9]{1,2})*|(b|n|mx|nv)?fp?(4|8|16|32)|int[48]|[2-8]-?bits?|w\da\d+"
    r"|awq|bnb|dynamic|ggml|gguf|gptq|hf|i1|imat(rix)?|meta|mlx|qat|(un)?quantized|safetensors"
    r"|sharded|unsloth)(?![a-z0-9])"
)
_OWN_BASE = "serve it on the model that it was trained on"


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name)  # noqa: PTH110 - never raises


def head_dim_of(base: Checkpoint) -> int:
    """Reads no safetensors of a native family, as a conversion may have replaced them."""
    if isinstance(base, GgufCheckpoint) or base.needs_transformers:
        return base.facts.head_dim
    return base.config.head_dim


def gguf_architecture_of(base: Checkpoint) -> str | None:
    if isinstance(base, GgufCheckpoint):
        return base.architecture
    return NATIVE_FAMILIES.get(base.architecture)


def check_name(label: str, trained_on: str | None, base: Checkpoint) -> None:
    """A model and its instruction-tuned twin have the same shapes, so only names tell them apart.

    Only a Hub id is certain to say which model it is. A folder may have any name.
    """
    if not trained_on or _is_same_model(trained_on, base.name):
        return
    theirs, ours = redact_urls(trained_on)[:200], redact_urls(base.name)
    if is_hub_id(trained_on) and is_hub_id(base.name):
        raise ModelError(
            f"{label} was trained on {theirs!r}, and the model is {ours}; {_OWN_BASE}, or correct "
            "the base in the adapter's config."
        )
    log.info("%s was trained on %r; only its shapes show that it suits %s", label, theirs, ours)


def _is_same_model(first: str, second: str) -> bool:
    words, owners = [], set()
    for name in (first.lower(), second.lower()):
        match = _HUB_ID.fullmatch(name)
        owner, model = match.groups() if match else ("", Path(name).name.removesuffix(".gguf"))
        words.append(set(re.split(r"[-_\s]+|\.(?!\d)", _PACKAGING.sub("", model))))
        owners |= {"", owner, *owner.split("-")}  # Some mirrors put the owner in the name.
    return words[0] - owners == words[1] - owners


def check_shapes(label: str, modules: Sequence[LoraModule], base: Checkpoint) -> None:
    """For an architecture that only transformers has, the backend checks this as it loads."""
    if base.needs_transformers:
        return
    shape_of = _shapes_of(base)
    for module in modules:
        shape, own = shape_of(module.name), (module.outputs, module.inputs)
        if shape != own:
            has = f"it is {shape}" if shape else "there is no such matrix"
            raise ModelError(
                f"{label} changes {module.name[:100]} of shape {own}, but in "
                f"{redact_urls(base.name)} {has}; {_OWN_BASE}."
            )


def _shapes_of(base: Checkpoint) -> Callable[[str], tuple[int, ...] | None]:
    if not isinstance(base, GgufCheckpoint):
        shapes = base.config.tensor_shapes()
        return lambda module: shapes.get(f"{module}.weight")

    def in_gguf(module: str) -> tuple[int, ...] | None:
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
            module = f"blk.{match[1]}.{PROJECTIONS.get(match[2])}"
        tensor = base.tensors.get(f"{module}.weight")
        return tensor.shape if tensor else None

    return in_gguf
