"""What a model's headers say about it. `arriero inspect` reports this, and planning reads it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Task = Literal["generate", "embed", "rerank"]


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
    sliding_window: int | None = None
    """In tokens, for a native family. A backend that lacks windows serves no longer context."""
    experts: int | None = None
    """In each layer of a mixture of experts in safetensors."""
    llamacpp_only: str | None = None
    """A feature of the GGUF that only llama.cpp implements, such as "partial RoPE"."""
    native_kernels: bool | None = None
    """Whether the native backend can run it. None if inspected by a release that lacks it."""
    task: Task | None = None
    """What the model's files say that it is for. None is the same as generate."""
    lora_rank: int | None = None
    """Set if the source is a LoRA adapter. Except for `revision`, the rest is about its base."""

    @classmethod
    def from_report(cls, report: Mapping[str, Any]) -> "ModelFacts":
        """Reads the JSON of `arriero inspect`, from this or any other release."""
        known = (field.name for field in dataclasses.fields(cls))
        values = {name: report[name] for name in known if name in report}
        served = report.get("served_context_length")
        if served and served < report["context_length"]:
            values["sliding_window"] = served
        return cls(**values)

    @property
    def identity(self) -> str:
        """Tells models apart without reading their weights, whatever type those are served in."""
        return f"{self.architecture}:{self.parameters}:{self.vocab_size}@{self.revision or ''}"

    @property
    def kv_bytes_per_token(self) -> int:
        """The keys and values of one token in all layers, at 16 bits."""
        return 2 * self.layers * self.kv_heads * self.head_dim * 2

    @property
    def layer_parameters(self) -> int:
        """The matrices of one dense, Llama-like layer."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def lora_parameters_per_rank(self) -> int:
        """A row of A and a column of B, for each matrix of each dense, Llama-like layer."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * (7 * self.hidden_size + attention + 3 * self.intermediate_size)

    @property
    def windowed_context_length(self) -> int:
        """The longest context that is right without sliding-window attention."""
        return min(self.context_length, self.sliding_window or self.context_length)
