"""Refuses safetensors that no backend could load, before any weights are read."""

from arriero.errors import ModelError, Setting
from arriero.model.architectures.transformers_table import is_known
from arriero.model.architectures.unserved import layer_problem, transformers_problem
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.pooling.detection import has_own_network
from arriero.model.tokenizer.tokenizer_json import check_has_tokenizer


def check_loadable(checkpoint: Checkpoint, task: str, trust_remote_code: bool) -> None:
    """`task` is the option's value. Only a generator needs layers that we can page."""
    if not isinstance(checkpoint, SafetensorsCheckpoint):
        return
    if task == "generate":
        checkpoint.use_as_generator()
    if checkpoint.task or task not in ("auto", "generate"):
        check_network(checkpoint, trust_remote_code)
    elif checkpoint.needs_transformers:
        check_generator(checkpoint, trust_remote_code)
    check_has_tokenizer(checkpoint.files)


def check_generator(checkpoint: SafetensorsCheckpoint, trust_remote_code: bool) -> None:
    family = checkpoint.architecture
    if why := layer_problem(checkpoint.text_config):
        raise _refusal(family, why)
    if (why := transformers_problem(family)) and not checkpoint.runs_own_code:
        raise _refusal(family, why)
    if why and not trust_remote_code:
        raise ModelError(
            f"The architecture {family!r} needs the model's own code, as {why}; read that code, "
            "and pass ",
            Setting("trust_remote_code"),
            " to run it, which works only if it uses transformers' attention interface.",
        )


def check_network(checkpoint: SafetensorsCheckpoint, trust_remote_code: bool) -> None:
    """For an embedder or a reranker."""
    is_own = not checkpoint.text_model.multimodal and has_own_network(checkpoint.raw_config)
    # transformers' class of the same family may load its weights, and yet give other results.
    if is_own and not trust_remote_code:
        raise ModelError(
            f"{checkpoint.name} has a network of its own; read its code, and pass ",
            Setting("trust_remote_code"),
            " to run it.",
        )
    if not is_own and not is_known(checkpoint.architecture):
        raise _refusal(checkpoint.architecture, "transformers lacks it")


def _refusal(family: str, why: str) -> ModelError:
    return ModelError(
        f"The architecture {family!r:.100} is not supported in safetensors, as {why}; "
        "use another model."
    )
