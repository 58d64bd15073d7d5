"""Refuses safetensors that no backend could load, before any weights are read."""

from typing import Any

from arriero.errors import ModelError, Setting
from arriero.model.architectures.transformers_table import is_known
from arriero.model.architectures.unserved import layer_problem, remedy_for, transformers_problem
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.tokenizer.tokenizer_json import check_has_tokenizer

# transformers' own, and those that a family's config class renames.
_ROPE_TYPES = (
    *("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn"),
    *("deepseek_yarn", "mrope", "ntk_alpha", "su", "xdrope"),
)


def check_loadable(checkpoint: Checkpoint, task: str, trust_remote_code: bool) -> None:
    """`task` is the option's value. Only a generator needs layers that we can page."""
    if not isinstance(checkpoint, SafetensorsCheckpoint):
        return
    if task == "generate":
        checkpoint.use_as_generator()
    if checkpoint.task or task not in ("auto", "generate"):
        check_network(checkpoint, trust_remote_code)
    else:
        check_generator(checkpoint, trust_remote_code)
    check_has_tokenizer(checkpoint.files)


def check_generator(checkpoint: SafetensorsCheckpoint, trust_remote_code: bool) -> None:
    family = checkpoint.architecture
    if not checkpoint.needs_transformers:
        return
    if why := layer_problem(checkpoint.text_config):
        raise _refusal(family, why)
    if (why := transformers_problem(family)) and not checkpoint.runs_own_code:
        raise _refusal(family, why)
    if why and not trust_remote_code:
        known = " in a form that we can run" if is_known(family) else ""
        raise ModelError(
            f"transformers lacks the architecture {family!r:.100}{known}; read the model's own "
            "code, and pass ",
            Setting("trust_remote_code"),
            " to run it, which works only if it uses transformers' attention interface.",
        )
    if not (trust_remote_code and checkpoint.runs_own_code):
        _check_rope_type(checkpoint.text_config)


def _check_rope_type(config: dict[str, Any]) -> None:
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    kind = isinstance(rope, dict) and (rope.get("rope_type") or rope.get("type"))
    if kind and kind not in _ROPE_TYPES:
        raise ModelError(
            f"transformers lacks the RoPE type {kind!r:.40} in config.json; "
            "use the config.json that was published with the weights."
        )


def check_network(checkpoint: SafetensorsCheckpoint, trust_remote_code: bool) -> None:
    """For an embedder or a reranker."""
    from arriero.model.pooling.reading import has_own_code  # It is slow to import.

    raw, is_own = checkpoint.raw_config, has_own_code(checkpoint)
    is_nested = isinstance(raw.get("text_config"), dict) and "hidden_size" not in raw
    # One that was trained to embed expects its processor's prompts.
    if (checkpoint.task and is_nested) or (
        checkpoint.text_model.multimodal and checkpoint.needs_transformers
    ):
        raise ModelError(
            f"The multimodal architecture {raw.get('model_type')!r:.100} is not supported as an "
            "embedder or a reranker; use a model that takes only text."
        )
    # transformers' class of the same family may load its weights, and yet give other results.
    if is_own and not trust_remote_code:
        raise ModelError(
            f"{checkpoint.name} has a network of its own; read its code, and pass ",
            Setting("trust_remote_code"),
            " to run it.",
        )
    if not is_own and not is_known(checkpoint.architecture):
        raise _refusal(checkpoint.architecture, "transformers lacks it", "use another model")


def _refusal(family: str, why: str, remedy: str | None = None) -> ModelError:
    return ModelError(
        f"The architecture {family!r:.100} is not supported in safetensors, as {why}; "
        f"{remedy or remedy_for(family)}."
    )
