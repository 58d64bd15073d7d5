"""A model in transformers' layout. Only the files that a caller needs are fetched."""

import dataclasses
import hashlib
import json
import math
import re
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from arriero.errors import ModelError
from arriero.model.architectures.cache_layout import CacheLayout, cache_layout
from arriero.model.architectures.generic_config import GenericConfig, parse_generic_config
from arriero.model.architectures.llama_config import (
    EMBEDDING,
    HEAD,
    ModelConfig,
    parse_config,
)
from arriero.model.architectures.own_code import has_own_generator
from arriero.model.architectures.rope import RopeOverride
from arriero.model.architectures.text_model import TextModel, text_model_of, whole_model
from arriero.model.formats.safetensors_header import (
    FLOAT_BYTES,
    StoredTensor,
    check_tensor,
    read_safetensors_header,
)
from arriero.model.generation_config import GenerationConfig, parse_generation_config
from arriero.model.pooling.detection import can_generate, detect_task, first_position, longest_input
from arriero.model.pooling.modules import Modules
from arriero.model.quantization.logical import logical_tensors
from arriero.model.quantization.scheme import SCHEME_FILES, declared_scheme
from arriero.model.quantization.tensor import LogicalTensor, is_filler_bias, quantized_type
from arriero.model.sources.base import ModelFiles, read_json
from arriero.model.sources.folder import FolderFiles
from arriero.model.tokenizer.kimi_tiktoken import RANKS
from arriero.model.tokenizer.tokenizer_json import PROCESSOR_CONFIG, TokenizerFiles, template_files
from arriero.planning.architectures import NATIVE_FAMILIES
from arriero.planning.facts import ModelFacts

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
)
_BARE_DECODER = re.compile(r"^(?=embed_tokens\.|layers\.|norm\.)")  # As LlamaModel saves them.
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
}


class SafetensorsCheckpoint:
    def __init__(self, files: ModelFiles, name: str, rope: RopeOverride) -> None:
        if "config.json" not in files.names:
            raise ModelError(f"{files.label} has no config.json; put the model's own there.")
        self.files = files
        self.name = name
        self.rope_override = rope
        self.raw_config = read_json(files, "config.json")
        declared_scheme(self.raw_config)  # Refuses a quantization that we cannot read.
        self.modules = Modules(files)
        self.task = detect_task(self.raw_config, self.modules)
        """None for a model that generates text."""
        self._choose_model()

    def _choose_model(self) -> None:
        self.text_model: TextModel = (whole_model if self.task else text_model_of)(self.raw_config)
        self.architecture = self.text_model.family
        self.needs_transformers = self.architecture not in NATIVE_FAMILIES

    def use_as_generator(self) -> None:
        """Sets aside sentence-transformers' files, if the model is a causal one as well."""
        if self.task and can_generate(self.raw_config):
            self.task = None
            self._choose_model()
            for name, value in vars(SafetensorsCheckpoint).items():
                if isinstance(value, cached_property):
                    self.__dict__.pop(name, None)

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The config.json of the model that is run: with no other towers, and in floats."""
        if not self.text_model.leaves_tying_open:
            return self.text_model.config
        names = self._weight_map or self.stored
        tied = HEAD not in map(self.text_model.name_of, names) and HEAD not in names
        return self.text_model.config | {"tie_word_embeddings": tied}

    @cached_property
    def runs_own_code(self) -> bool:
        """Whether it has code of its own, which torch prefers to transformers' if it is trusted."""
        return self.needs_transformers and has_own_generator(self.raw_config)

    @cached_property
    def config(self) -> ModelConfig:
        """The parsed config.json. Like `tensors`, it is available only for a native family."""
        return parse_config(self.text_config, self.rope_override)

    def _name_of(self, stored: str) -> str | None:
        if self.task:
            return stored if self.needs_transformers else _BARE_DECODER.sub("model.", stored)
        return stored if self.runs_own_code else self.text_model.name_of(stored)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        """The shard of each tensor. Empty if there is only one file."""
        if SINGLE_FILE in self.files.names:
            return {}
        weight_map = read_json(self.files, INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ModelError(f"{INDEX} in {self.files.label} has no weight_map; replace it.")
        return {name: str(file) for name, file in weight_map.items()}

    @cached_property
    def weight_files(self) -> list[str]:
        """The shards in the index that hold any of the model that is run.

        A glob could also match a copy of them in another layout.
        """
        if SINGLE_FILE in self.files.names:
            return [SINGLE_FILE]
        names = sorted({file for name, file in self._weight_map.items() if self._name_of(name)})
        for name in names:
            if name not in self.files.names:
                raise ModelError(f"{self.files.label} lacks {name}, which {INDEX} lists; add it.")
        return names

    @cached_property
    def tensors(self) -> dict[str, LogicalTensor]:
        """The model's tensors in its own order, checked against the config."""
        shapes, stored = self.config.tensor_shapes(), dict(self.logical)
        if self.config.tied and EMBEDDING not in stored and HEAD in stored:
            # safetensors' save_model keeps one name of a shared tensor, and it is the head's.
            stored[EMBEDDING] = stored.pop(HEAD)
        if HEAD in stored:
            shapes[HEAD] = (self.config.vocab_size, self.config.hidden_size)

        for name, shape in shapes.items():
            check_tensor(stored, name, shape, self.files.label)
        remedy = "use the weights that belong with this config.json"
        for name in stored.keys() - shapes.keys():
            # Old checkpoints store RoPE's frequencies, which follow from the config.
            if not name.endswith("rotary_emb.inv_freq") and not is_filler_bias(name, stored):
                raise ModelError(f"{self.files.label} has the unexpected tensor {name}; {remedy}.")
        return {name: stored[name] for name in shapes}

    @cached_property
    def _in_files(self) -> dict[str, StoredTensor]:
        read, names = partial(read_safetensors_header, self.files), self.weight_files
        if isinstance(self.files, FolderFiles):
            headers = list(map(read, names))
        else:
            from arriero.model.sources.download import read_together  # It is slow to import.

            headers = read_together(read, names)
        return {name: tensor for header in headers for name, tensor in header.items()}

    @cached_property
    def original_names(self) -> dict[str, str]:
        """The name in the files of each tensor in `stored`."""
        return {name: each for each in self._in_files if (name := self._name_of(each))}

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """Every tensor of the model that is run, unchecked, and named as in a checkpoint of it."""
        return {name: self._in_files[each] for name, each in self.original_names.items()}

    @cached_property
    def logical(self) -> dict[str, LogicalTensor]:
        """`stored`, with the parts of each quantized tensor as one."""
        return logical_tensors(self.files, self.raw_config, self.stored)

    @cached_property
    def _dimensions(self) -> ModelConfig | GenericConfig:
        if self.needs_transformers:
            raw = self.text_config
            if self.architecture == "distilbert":
                raw = raw | {name: raw.get(own) for name, own in _DISTILBERT_KEYS.items()}
            return parse_generic_config(raw, self.rope_override, generates=not self.task)
        return self.config

    @cached_property
    def facts(self) -> ModelFacts:
        config = self._dimensions
        if self.text_model.multimodal and not self.stored:
            raise ModelError(
                f"{self.files.label} has no tensor of its language model under a name that "
                "transformers uses; use the weights that belong with this config.json."
            )
        if isinstance(config, ModelConfig) and not self.task:
            used = [self.tensors[name] for name in config.tensor_shapes()]
        else:
            used = list(self.logical.values())
        types = Counter(t.dtype for t in used if len(t.shape) == 2 and t.dtype in FLOAT_BYTES)
        weight_type = quantized_type(used) or max(types, key=types.__getitem__, default=None)
        if not weight_type:
            raise ModelError(f"{self.files.label} has no weights in float32, float16 or bfloat16.")
        parameters = sum(math.prod(tensor.shape) for tensor in used)
        facts = self._facts(parameters, weight_type, sum(t.nbytes for t in used))
        unused = sum(t.nbytes for name, t in self._in_files.items() if not self._name_of(name))
        return dataclasses.replace(facts, unused_bytes=unused or None)

    def facts_from_config(self) -> ModelFacts:
        """For a native family, without reading any weights file. It assumes that they are BF16."""
        parameters = sum(map(math.prod, self.config.tensor_shapes().values()))
        return self._facts(parameters, "BF16", 2 * parameters)

    def _facts(self, parameters: int, weight_type: str, weight_bytes: int) -> ModelFacts:
        config, cache = self._dimensions, CacheLayout()
        if isinstance(config, ModelConfig):
            scaling: str = config.rope.type
            window, experts = config.sliding_window, None
        else:  # Only torch runs these, and it implements their windows.
            scaling, window, experts = config.rope_type, None, config.experts
            cache = cache if self.task else cache_layout(self.text_config, config)
        return ModelFacts(
            format="safetensors",
            architecture=config.family,
            revision=self.files.revision,
            parameters=parameters,
            weight_type=weight_type,
            weight_bytes=weight_bytes,
            layers=config.layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size or 4 * config.hidden_size,
            heads=config.heads,
            kv_heads=config.kv_heads or config.heads,
            head_dim=config.head_dim or config.hidden_size // config.heads,
            vocab_size=config.vocab_size,
            context_length=self._longest_input() if self.task else config.context_length,
            rope_scaling=scaling,
            sliding_window=window,
            experts=experts,
            task=self.task,
            kv_groups=cache.kv_groups,
            state_bytes=cache.state_bytes,
            torch_only=cache.torch_only,
            multimodal=self.text_model.multimodal,
        )

    def _longest_input(self) -> int:
        positions = max(1, self._dimensions.context_length - first_position(self.raw_config))
        tokenizer_config = read_json(self.files, "tokenizer_config.json")
        return longest_input(positions, self.modules, tokenizer_config)

    def tokenizer_files(self) -> TokenizerFiles:
        return TokenizerFiles(self.files, self._dimensions.vocab_size)

    def generation_config(self) -> GenerationConfig:
        return parse_generation_config(read_json(self.files, "generation_config.json"))

    def fingerprint(self) -> str:
        """A hash of every file and setting that a conversion depends on."""
        rope = dataclasses.astuple(self.config.rope)
        parts = [*map(self.files.identity, self.needed_files()), rope, self.config.context_length]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]

    def fetch(self) -> list[Path]:
        return self.files.fetch_all([*self.needed_files(), *self.extra_files()])

    def extra_files(self) -> list[str]:
        """No part of the fingerprint, or the conversions of a release would be made again."""
        return [name for name in ("added_tokens.json", *SCHEME_FILES) if name in self.files.names]

    def needed_files(self) -> list[str]:
        wanted = list(_METADATA_FILES)
        wanted += [PROCESSOR_CONFIG] if self.text_model.multimodal else []
        wanted += [] if "tokenizer.json" in self.files.names else [RANKS]
        metadata = (name for name in wanted if name in self.files.names)
        templates = template_files(self.files).values()
        return [*metadata, *templates, *self.modules.file_names(), *self.weight_files]
