"""The facts that planning needs about a checkpoint."""

from dataclasses import replace

from arriero.errors import ModelError
from arriero.model.checkpoint import Checkpoint
from arriero.planning.architectures import is_native
from arriero.planning.facts import ModelFacts


def read_facts(checkpoint: Checkpoint) -> ModelFacts:
    """The checkpoint's own facts, and whether JAX and torch could read it. Reads only headers."""
    facts = checkpoint.facts
    if facts.format == "gguf" and is_native(facts):
        from arriero.model.weights import weights_of  # Safetensors can start without its imports.

        try:
            weights_of(checkpoint)
        except ModelError:
            return replace(facts, llamacpp_only=True)
    return facts
