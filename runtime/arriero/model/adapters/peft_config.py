"""Parses PEFT's adapter_config.json, and refuses the options that make more than plain LoRA."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pydantic
from pydantic import Field, PositiveInt

from arriero.errors import ModelError
from arriero.model.sources.base import ModelFiles, read_json

CONFIG = "adapter_config.json"
MERGE = "merge the adapter into its base with PEFT, and serve that"

# These matter only in training, or say which modules have tensors, which the file shows.
# An init's own config counts only if init_lora_weights names that init.
_WITHOUT_EFFECT = """
    astra_config auto_mapping corda_config ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_dropout
    lora_dtype lora_ga_config lorap_emb_lr lorap_lr_ratio megatron_core merge_weights peft_version
    qalora_group_size runtime_config target_modules
"""
# The only values that we implement. Any other init rewrites the base's weights when PEFT loads it.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "peft_type": ("lora",),
    "task_type": (None, "causal_lm"),
    "bias": (None, "none"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
_MAX_PATTERNS, _MAX_PATTERN_LENGTH, _MAX_REPEATS, _MAX_BRANCHES = 4096, 256, 3, 256


class PeftConfig(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    """The base's."""
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, PositiveInt] | None = Field(None, max_length=_MAX_PATTERNS)
    alpha_pattern: dict[str, float] | None = Field(None, max_length=_MAX_PATTERNS)

    @pydantic.field_validator("revision")
    @classmethod
    def _drop_unsloths_mark(cls, revision: str | None) -> str | None:
        """Older releases of Unsloth put their name there, which is no revision."""
        return None if revision == "unsloth" else revision

    @cached_property
    def _patterns(self) -> tuple[dict[re.Pattern[str], float], ...]:
        return _compiled("rank_pattern", self.rank_pattern), _compiled(
            "alpha_pattern", self.alpha_pattern
        )

    def rank_of(self, module: str) -> int:
        return int(_first_match(self._patterns[0], module, self.r))

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _first_match(self._patterns[1], module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_peft_config(files: ModelFiles) -> PeftConfig:
    raw = read_json(files, CONFIG)
    for key, value in raw.items():
        if not _is_implemented(key, value):
            shown = f" ({value!r})" if isinstance(value, str | bool) else ""
            raise ModelError(
                f"{files.label} sets {key[:60]}{shown[:60]} in {CONFIG}, which is not supported; "
                f"{MERGE}."
            )
    try:
        return PeftConfig.model_validate(raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"{first['loc'][0]} in {files.label}/{CONFIG} is wrong ({first['msg'].lower()}); "
            "fix the file."
        ) from error


def _is_implemented(key: str, value: Any) -> bool:
    """An option that we do not know passes only while it is off, as PEFT's defaults are."""
    if key in _IMPLEMENTED:
        return (value.lower() if isinstance(value, str) else value) in _IMPLEMENTED[key]
    return not value or key in PeftConfig.model_fields or key in _WITHOUT_EFFECT.split()


def _compiled(option: str, patterns: Mapping[str, float] | None) -> dict[re.Pattern[str], float]:
    compiled = {}
    for pattern, value in (patterns or {}).items():
        try:
            # A match holds the GIL, so one that backtracks for minutes would stop the server.
            repeats = len(re.findall(r"[*+?{]", pattern))
            if len(pattern) > _MAX_PATTERN_LENGTH or repeats > _MAX_REPEATS:
                raise re.error("it is too long, or repeats too much")
            if re.search(r"\)[*+{]", pattern):
                raise re.error("it repeats a group")
            if math.prod(1 + part.count("|") for part in re.split("[()]", pattern)) > _MAX_BRANCHES:
                raise re.error("it has too many alternatives")
            compiled[re.compile(rf"(.*\.)?({pattern})$")] = value
        except (re.error, OverflowError) as error:
            raise ModelError(
                f"{pattern[:60]!r} in the {option} of {CONFIG} cannot be used ({error}); "
                "give the modules' names."
            ) from error
    return compiled


def _first_match(patterns: Mapping[re.Pattern[str], float], module: str, default: float) -> float:
    return next((value for each, value in patterns.items() if each.match(module)), default)
