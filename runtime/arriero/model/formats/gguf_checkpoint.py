"""A model in one GGUF file, or split over several."""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from arriero.errors import ModelError, OptionError, Setting
from arriero.model.architectures.gguf_cache import cache_layout
from arriero.model.architectures.gguf_support import ENCODERS, RECURRENT, architecture_problem
from arriero.model.architectures.rope import Rope, RopeOverride, RopeType
from arriero.model.formats.gguf_header import WINDOW_KEY, GgufHeader, GgufTensor, read_gguf_header
from arriero.model.formats.gguf_names import has_projector, part_names
from arriero.model.formats.gguf_types import FILE_TYPES
from arriero.model.generation_config import GenerationConfig, generation_config_from_gguf
from arriero.model.pooling.config import PoolingTask
from arriero.model.pooling.gguf_keys import detect_task, own_settings
from arriero.model.sources.base import ModelFiles, redact_urls
from arriero.planning.facts import ModelFacts


class GgufCheckpoint:
    needs_transformers = False

    def __init__(self, files: ModelFiles, file: str, name: str, rope: RopeOverride) -> None:
        self.files = files
        self.name = name
        self.parts = part_names(file)
        self.rope_override = rope
        for part in self.parts:
            if part not in files.names:
                remedy = "add that part" if len(self.parts) > 1 else "check the file's name"
                raise ModelError(f"{files.label} has no file {redact_urls(part)}; {remedy}.")
        self._label = f"{files.label}/{self.parts[0]}"

    @cached_property
    def _header(self) -> GgufHeader:
        headers = [read_gguf_header(self.files, part) for part in self.parts]
        count = headers[0].metadata.get("split.count") or 1
        if count != len(headers):
            raise ModelError(
                f"{self._label} is one of {count} parts; "
                f"give them all their original names, such as NAME-00001-of-{count:05}.gguf."
            )
        tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        if not tensors:
            raise ModelError(f"{self._label} holds no weights; use a whole model.")
        return GgufHeader(headers[0].metadata, tensors)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._header.metadata

    @property
    def tensors(self) -> dict[str, GgufTensor]:
        return self._header.tensors

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def task(self) -> PoolingTask | None:
        """None for a model that generates text."""
        return detect_task(self.metadata, self.tensors)

    def number(self, key: str, default: float | None = None) -> Any:
        """The positive number at ARCHITECTURE.`key`; an int, unless `default` is a float."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        if isinstance(value, list):  # One value per layer. The largest gives a safe size.
            value = max(value, default=None)
        kind = int | float if isinstance(default, float) else int
        if isinstance(value, kind) and 0 < value < math.inf:
            return value
        if default is None:
            raise ModelError(
                f"{self._label} has no {self.architecture}.{key}, which a language model must "
                "have; download or convert it again."
            )
        return default

    @cached_property
    def rope(self) -> tuple[Rope, int]:
        """The RoPE settings after any override, and the resulting context length."""
        kind = self.metadata.get(f"{self.architecture}.rope.scaling.type", "linear")
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1.0))
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise ModelError(
                f"RoPE scaling {kind!r} in {self._label} is not supported; use another file."
            )
        if "rope_freqs.weight" in self._header.tensors:
            kind, factor = "llama3", 1.0 if kind == "none" else factor
        elif "rope_factors_long.weight" in self._header.tensors:
            kind = "longrope"
        elif kind == "none" or (factor == 1 and kind != "longrope"):
            kind, factor = "none", 1.0
        if self.rope_override and (
            kind in ("llama3", "longrope") or self.rope_override.type == "llama3"
        ):
            raise OptionError(
                "llama3 and longrope scaling are part of a GGUF file's weights, so ",
                Setting("rope_scaling"),
                " and ",
                Setting("rope_factor"),
                " cannot add or change them; serve the safetensors checkpoint.",
            )
        # llama.cpp would still apply attn_factor, though it belongs to the replaced scaling.
        if self.rope_override and self.number("rope.scaling.attn_factor", 1.0) != 1:
            raise OptionError(
                f"{self._label} has an attention factor of its own, so ",
                Setting("rope_scaling"),
                " and ",
                Setting("rope_factor"),
                " cannot change its scaling; serve the safetensors checkpoint.",
            )
        stored = Rope(
            theta=self.number("rope.freq_base", 10000.0),
            type=cast(RopeType, kind),
            factor=factor,
            original_context=self.number("rope.scaling.original_context_length", 0),
        )
        declared = stored.context_length(self.number("context_length"))
        rope, context = self.rope_override.apply(stored, declared)
        return rope, min(context, self.metadata.get(WINDOW_KEY) or context)

    @cached_property
    def facts(self) -> ModelFacts:
        if problem := architecture_problem(self.metadata, self.tensors, bool(self.task)):
            raise ModelError(f"{self._label} {problem}.")
        facts = self._plain_facts()
        if self.architecture in ENCODERS:
            return facts
        layout = cache_layout(self.metadata, self.tensors, self._label)
        drafting = tuple(f"blk.{layer}." for layer in layout.draft_layers)
        unused = [tensor for name, tensor in self.tensors.items() if name.startswith(drafting)]
        unused_bytes = sum(tensor.nbytes for tensor in unused)
        return replace(
            facts,
            parameters=facts.parameters - sum(math.prod(tensor.shape) for tensor in unused),
            weight_bytes=facts.weight_bytes - unused_bytes,
            unused_bytes=unused_bytes or None,
            kv_groups=None if layout.kv_groups == facts.kv_layout else layout.kv_groups,
            state_bytes=layout.state_bytes or None,
            multimodal=self.architecture if has_projector(self.files.names) else None,
        )

    def _plain_facts(self) -> ModelFacts:
        tensors, hidden = self._header.tensors.values(), self.number("embedding_length")
        # A model with no attention at all is described as having one head.
        heads = self.number("attention.head_count", 1 if self.architecture in RECURRENT else None)
        rope, context = self.rope
        if self.task:
            context = min(context, own_settings(self.metadata).longest_input or context)
        return ModelFacts(
            format="gguf",
            architecture=self.architecture,
            revision=self.files.revision,
            parameters=sum(math.prod(tensor.shape) for tensor in tensors),
            weight_type=self._weight_type(),
            weight_bytes=sum(tensor.nbytes for tensor in tensors),
            layers=self.number("block_count"),
            hidden_size=hidden,
            intermediate_size=self.number("feed_forward_length", 4 * hidden),
            heads=heads,
            kv_heads=self.number("attention.head_count_kv", heads),
            head_dim=self.number("attention.key_length", hidden // heads),
            vocab_size=len(self.metadata.get("tokenizer.ggml.tokens", ()))
            or self.number("vocab_size"),
            context_length=context,
            rope_scaling=rope.type,
            task=self.task,
        )

    def _weight_type(self) -> str:
        declared = self.metadata.get("general.file_type")
        if isinstance(declared, int) and declared in FILE_TYPES:
            return FILE_TYPES[declared]
        matrices = (t.type for t in self._header.tensors.values() if len(t.shape) > 1)
        return next(iter(Counter(matrices).most_common(1)), ("F32", 0))[0]

    def generation_config(self) -> GenerationConfig:
        return generation_config_from_gguf(self.metadata)

    def fetch(self) -> list[Path]:
        return self.files.fetch_all(self.parts)
