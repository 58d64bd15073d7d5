"""The facts that planning needs about a checkpoint."""

from dataclasses import replace

from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.pooling.detection import can_generate
from arriero.planning.architectures import GGUF_ENCODERS, is_native
from arriero.planning.facts import ModelFacts, Task
from arriero.planning.weight_types import NATIVE_TENSOR_TYPES

_MAX_FEATURE_LENGTH = 100  # It may hold a tensor's name, and must fit a termination message.


def read_facts(checkpoint: Checkpoint) -> ModelFacts:
    """The checkpoint's own facts, and which backends could run it. Reads only headers."""
    facts = _as_generator(checkpoint)
    if facts.task:
        return replace(facts, native_kernels=_pools_natively(checkpoint, facts.task))
    return facts


def _as_generator(checkpoint: Checkpoint) -> ModelFacts:
    facts = checkpoint.facts
    if not isinstance(checkpoint, GgufCheckpoint):
        return replace(facts, native_kernels=is_native(facts))
    facts = replace(facts, native_kernels=False)
    if not is_native(facts):
        return facts
    # Imported here, to keep it out of the start-up of other models.
    from arriero.model.weights import LlamaCppOnlyError, weights_of

    try:
        weights_of(checkpoint)
    except LlamaCppOnlyError as error:
        return replace(facts, llamacpp_only=error.feature[:_MAX_FEATURE_LENGTH])
    except ModelError:  # llama.cpp may know the layout, or will say what is damaged.
        return replace(facts, llamacpp_only="an unusual set of tensors")
    return replace(facts, native_kernels=_has_native_types(checkpoint))


def _has_native_types(checkpoint: GgufCheckpoint) -> bool:
    return {tensor.type for tensor in checkpoint.tensors.values()}.issubset(NATIVE_TENSOR_TYPES)


def _pools_natively(checkpoint: Checkpoint, task: Task) -> bool:
    """Raises for a model that no backend could run, so that no pod is started for it."""
    from arriero.model.pooling import reading
    from arriero.model.pooling.weights import NotImplementedHereError

    if isinstance(checkpoint, GgufCheckpoint):
        generates = checkpoint.architecture not in GGUF_ENCODERS
    else:
        generates = can_generate(checkpoint.raw_config)
    if not generates:  # Otherwise the task may yet be set to generate, and loading will check it.
        reading.pooling_config(checkpoint, task)
    try:
        reading.pooling_weights(checkpoint)
    except ModelError as error:
        if isinstance(error, NotImplementedHereError) or isinstance(checkpoint, GgufCheckpoint):
            return False
        raise
    return not isinstance(checkpoint, GgufCheckpoint) or _has_native_types(checkpoint)


def facts_if_converted(checkpoint: Checkpoint, cache: Cache) -> ModelFacts | None:
    """The config's facts, if the safetensors were converted and so may have been deleted since.

    Only the safetensors state their weight type, so these facts assume one.
    """
    if (
        isinstance(checkpoint, SafetensorsCheckpoint)
        and not checkpoint.needs_transformers
        and not checkpoint.task
        and any((cache.converted / checkpoint.fingerprint()).glob("*.gguf"))
    ):
        return replace(checkpoint.facts_from_config(), native_kernels=True)
    return None
