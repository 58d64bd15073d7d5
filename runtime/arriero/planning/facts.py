"""What is known about a model before any weight is read. The operator imports this too."""

from dataclasses import dataclass
from typing import Literal

NATIVE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""What our converter and our JAX model know. Other safetensors run on transformers' classes."""


@dataclass(frozen=True)
class ModelFacts:
    format: Literal["safetensors", "gguf"]
    architecture: str
    revision: str | None
    parameters: int
    weight_type: str
    weight_bytes: int
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    rope_scaling: str

    @property
    def needs_transformers(self) -> bool:
        return self.format == "safetensors" and self.architecture not in NATIVE_FAMILIES

    @property
    def identity(self) -> str:
        """Tells models apart without reading their weights, whatever type those are served in."""
        return f"{self.architecture}:{self.parameters}:{self.vocab_size}@{self.revision or ''}"

    @property
    def kv_bytes_per_token(self) -> int:
        """Keys and values of all layers, at 16 bits."""
        return 2 * self.layers * self.kv_heads * self.head_dim * 2
