"""Request bodies."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from arriero.api.http.bodies import Body, StopStrings, TokenIds, check_entries, max_items
from arriero.api.http.grammar_spec import GrammarSpec
from arriero.api.limits import MAX_SEQUENCES, MAX_TOP_TOKENS
from arriero.api.openai.resume import Resume
from arriero.backends.contract import MAX_LOGIT_BIASES
from arriero.engine.request import MAX_CACHE_SALT

MAX_MESSAGES = 4096
MAX_TOOLS = 128

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Probability = Annotated[float, Field(ge=0, le=1)]


class StreamOptions(Body):
    ignored_defaults: ClassVar = {"include_obfuscation": False, "continuous_usage_stats": False}

    include_usage: bool = False


class Options(Body):
    """The options of both routes. Sampling values that are not given are the model's defaults."""

    ignored_defaults: ClassVar = {
        # Bookkeeping and hints, which cannot change an answer.
        **dict.fromkeys(("user", "metadata", "safety_identifier", "service_tier"), ...),
        **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "request_id"), ...),
        "cache_prompt": True,
        "store": False,
        "best_of": 1,
        "suffix": "",
        "min_tokens": 0,
        "length_penalty": 1,
        "use_beam_search": False,
        "skip_special_tokens": True,
        "include_stop_str_in_output": False,
        "stop_token_ids": [],
        "modalities": ["text"],
    }

    model: str | None = Field(None, description="Any name selects the one served model")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=-1, description="-1 or absent: until the context ends")
    max_completion_tokens: int | None = Field(None, ge=0, description="Overrides max_tokens")
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    stop: StopStrings = []
    seed: int | None = None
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
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_LOGIT_BIASES
    )
    ignore_eos: bool = False
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63, description="Lower values are served first")
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_CACHE_SALT)
    response_format: GrammarSpec = GrammarSpec(type="text")
    arriero_resume: SkipJsonSchema[Resume | None] = None

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, value: object) -> object:
        return check_entries(value, MAX_LOGIT_BIASES)

    @pydantic.model_validator(mode="after")
    def _resume_only_streams(self) -> Self:
        if self.arriero_resume and not self.stream:
            raise ValueError("arriero_resume needs stream to be true")
        return self

    @property
    def token_limit(self) -> int | None:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return None if self.max_tokens == -1 else self.max_tokens


def _as_prompts(value: object) -> object:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if several else [value]


def _one_prompt(value: object, validate: pydantic.ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except pydantic.ValidationError:
        raise ValueError("Give a text or a list of token ids") from None


class CompletionBody(Options):
    prompt: Annotated[
        list[Annotated[str | TokenIds, pydantic.WrapValidator(_one_prompt)]],
        max_items(MAX_SEQUENCES),
        pydantic.BeforeValidator(_as_prompts),
    ] = Field(description="A text or token ids, or a list of either")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_TOKENS)


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Body):
    model_config = pydantic.ConfigDict(extra="ignore")

    name: str
    arguments: Any = ""


class ToolCall(Body):
    model_config = pydantic.ConfigDict(extra="ignore")

    id: str = ""
    function: CalledFunction


def _joined_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            kind = str(part.get("type"))[:40] if isinstance(part, dict) else "this"
            raise ValueError(f"Only text parts are supported, not {kind}")
    return "\n".join(part["text"] for part in content)


class Message(Body):
    # Clients replay whole messages, and templates read keys such as reasoning_content.
    model_config = pydantic.ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: Annotated[str, pydantic.BeforeValidator(_joined_parts)] = ""
    tool_calls: Annotated[list[ToolCall], max_items(MAX_TOOLS)] = []


def _as_tool_choice(value: object) -> object:
    """TGI also takes a bare name."""
    if isinstance(value, str) and value not in ("none", "auto", "required"):
        return {"function": {"name": value}}
    return value


class ChatBody(Options):
    messages: Annotated[list[Message], max_items(MAX_MESSAGES), Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_TOKENS)
    tools: Annotated[list[Tool], max_items(MAX_TOOLS)] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool, pydantic.BeforeValidator(_as_tool_choice)
    ] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _reject_reserved_names(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in ("messages", "tools", "add_generation_prompt", "continue_final_message"):
            if name in variables:
                raise ValueError(f"{name} is a field of the request; move it there")
        return variables
