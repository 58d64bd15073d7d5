"""The request fields that control generation, which OpenAI's and Anthropic's routes share."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from arriero.api.http.bodies import Body, StopStrings, TokenIds, check_entries, max_items
from arriero.api.http.resume import Resume
from arriero.api.limits import MAX_STOP_STRINGS
from arriero.backends.contract import MAX_LOGIT_BIASES
from arriero.engine.request import MAX_CACHE_SALT

MAX_MESSAGES = 4096
MAX_TOOLS = 128

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Probability = Annotated[float, Field(ge=0, le=1)]


def _reject_reserved_names(variables: dict[str, Any]) -> dict[str, Any]:
    for name in ("messages", "tools", "add_generation_prompt", "continue_final_message"):
        if name in variables:
            raise ValueError(f"{name} is a field of the request; move it there")
    return variables


TemplateVariables = Annotated[dict[str, Any], pydantic.AfterValidator(_reject_reserved_names)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class GenerationOptions(Body):
    """Sampling values that are not given are the model's defaults."""

    ignored_defaults: ClassVar[dict[str, Any]] = {
        # Bookkeeping and hints, which cannot change an answer.
        **dict.fromkeys(("user", "metadata", "safety_identifier", "service_tier"), ...),
        **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "request_id"), ...),
        **dict.fromkeys(("prompt_cache_options", "cache_prompt", "id_slot"), ...),
        # vLLM's, at their neutral values.
        "length_penalty": 1,
        "use_beam_search": False,
        "include_stop_str_in_output": False,
        "spaces_between_special_tokens": True,
        "bad_words": [],
        "return_token_ids": False,
        # llama-server's samplers, switched off. Their other settings then have no effect.
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
        **dict.fromkeys(("mirostat_tau", "mirostat_eta", "xtc_threshold"), ...),
        **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_penalty_last_n"), ...),
        **dict.fromkeys(("dry_sequence_breakers", "dynatemp_exponent"), ...),
        **dict.fromkeys(("min_keep", "n_probs", "n_keep", "top_a"), 0),
        "tfs_z": 1,
        "top_n_sigma": (-1, 0),
        # llama-server's other options, at their neutral values.
        **dict.fromkeys(("timings_per_token", "return_progress", "return_tokens"), False),
        "post_sampling_probs": False,
        "reasoning_format": ("auto", "deepseek"),
        "lora": [],
    }

    model: str | None = Field(
        None, description="The model or one of its adapters. Without adapters, any name"
    )
    stream: bool = False
    stop: StopStrings = []
    stop_token_ids: Annotated[TokenIds, max_items(MAX_STOP_STRINGS)] = []
    min_tokens: int = Field(0, ge=0, description="Nothing but the limit ends a reply before this")
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    seed: int | None = Field(None, description="-1 or absent: a random one")
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: _Probability | None = None
    top_k: int | None = Field(None, ge=-1, description="-1 or 0: off")
    min_p: _Probability | None = None
    typical_p: _Probability | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    repetition_penalty: float | None = Field(
        None,
        gt=0,
        validation_alias=pydantic.AliasChoices("repetition_penalty", "repeat_penalty"),
    )
    repeat_last_n: int = Field(-1, ge=-1, description="With a penalty, only -1: the whole context")
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_LOGIT_BIASES
    )
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63, description="Lower values are served first")
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_CACHE_SALT)
    arriero_resume: SkipJsonSchema[Resume | None] = None

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, value: object) -> object:
        return check_entries(value, MAX_LOGIT_BIASES)

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.arriero_resume and not self.stream:
            raise ValueError("arriero_resume needs stream to be true")
        if self.token_limit is not None and self.min_tokens > self.token_limit:
            raise ValueError(f"min_tokens is above the limit of {self.token_limit}; lower it")
        return self

    # Each protocol has its own fields for these.

    @property
    def token_limit(self) -> int | None:
        return None

    @property
    def choices(self) -> int:
        return 1

    @property
    def stop_strings(self) -> Sequence[str]:
        return self.stop
