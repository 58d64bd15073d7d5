"""What a model's headers say about it. `arriero inspect` reports this, and planning reads it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from arriero.planning.kv_layout import KvGroup

Task = Literal["generate", "embed", "rerank"]

QUANTIZED_TYPES = ("FP8", "AWQ", "GPTQ", "W4A16", "W8A16", "MXFP4", "NVFP4")
"""The `weight_type`s of quantized safetensors. W4A16 and W8A16 are compressed-tensors' integers."""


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
    kv_groups: tuple[KvGroup, ...] | None = None
    """None if each of `layers` caches `kv_heads` keys and values of `head_dim` for every token."""
    state_bytes: int | None = None
    """The state of the recurrent layers for one sequence. It is float32 on every backend."""
    multimodal: str | None = None
    """The checkpoint's `model_type`, if it has other towers. The rest is about its text model."""
    unused_bytes: int | None = None
    """Tensors that are downloaded and never loaded, such as those of other towers."""
    torch_only: str | None = None
    """A feature of the safetensors that torch-xla lacks, such as "attention sinks"."""

    @classmethod
    def from_report(cls, report: Mapping[str, Any]) -> "ModelFacts":
        """Reads the JSON of `arriero inspect`, from this or any other release."""
        known = (field.name for field in dataclasses.fields(cls))
        values = {name: report[name] for name in known if name in report}
        served = report.get("served_context_length")
        if served and served < report["context_length"]:
            values["sliding_window"] = served
        if (groups := values.get("kv_groups")) is not None:
            names = [field.name for field in dataclasses.fields(KvGroup)]
            values["kv_groups"] = tuple(
                KvGroup(**{name: group[name] for name in names if name in group})
                for group in groups
            )
        return cls(**values)

    @property
    def is_quantized(self) -> bool:
        """Whether these are quantized safetensors. `parameters` counts their weights unpacked."""
        return self.format == "safetensors" and self.weight_type in QUANTIZED_TYPES

    @property
    def kv_layout(self) -> tuple[KvGroup, ...]:
        if self.kv_groups is None:
            return (KvGroup(self.layers, self.kv_heads, self.head_dim, self.head_dim),)
        return self.kv_groups

    @property
    def latent_groups(self) -> list[KvGroup]:
        """That of latent attention, and then that of its sparse indexer, if the model has them."""
        return [group for group in self.kv_layout if not group.value_size]

    @property
    def longest_window(self) -> int:
        """0 if no layer has a window."""
        return max((group.window or 0 for group in self.kv_layout), default=0)

    @property
    def identity(self) -> str:
        """Tells models apart without reading their weights, whatever type those are served in."""
        return f"{self.architecture}:{self.parameters}:{self.vocab_size}@{self.revision or ''}"

    @property
    def kv_bytes_per_token(self) -> int:
        """The keys and values of one token in all layers, at 16 bits."""
        return 2 * sum(group.values_per_token for group in self.kv_layout)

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
