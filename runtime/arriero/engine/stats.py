"""What the engine reports to the metrics."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    held_tokens: int = 0
    """KV that running sequences hold."""
    cached_tokens: int = 0
    """KV in the prefix cache, which is evicted when running sequences need the space."""
    preemptions: int = 0
    host_tokens: int = 0
    """Evicted KV that is kept in host memory."""


@dataclass(frozen=True)
class StepStats:
    sequences: int
    prefill: bool
    """Whether the step computed any prompt tokens."""
    forward_seconds: float
    total_seconds: float
    drafts: int
    accepted_drafts: int
