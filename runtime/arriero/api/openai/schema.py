"""Request bodies."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from arriero.api.http.bodies import Body, TokenIds, max_items
from arriero.api.http.grammar_spec import StructuredOptions
from arriero.api.http.options import (
    MAX_MESSAGES,
    MAX_TOOLS,
    GenerationOptions,
    TemplateVariables,
    ToolName,
)
from arriero.api.limits import MAX_SEQUENCES, MAX_TOP_TOKENS

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Body):
    ignored_defaults: ClassVar = {"include_obfuscation": ...}

    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="With include_usage: in each chunk")


class Options(GenerationOptions, StructuredOptions):
    """The options of both completion routes."""

    ignored_defaults: ClassVar = {
        **StructuredOptions.ignored_defaults,
        **GenerationOptions.ignored_defaults,
        **dict.fromkeys(("store", "verbosity", "prediction"), ...),
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        "functions": [],
        "function_call": ("none", "auto"),
    }

    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(
        None,
        ge=-1,
        description="-1 or absent: until the context ends",
        validation_alias=pydantic.AliasChoices("max_tokens", "n_predict"),
    )
    max_completion_tokens: int | None = Field(None, ge=0, description="Overrides max_tokens")
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)

    @property
    def token_limit(self) -> int | None:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return None if self.max_tokens == -1 else self.max_tokens

    @property
    def choices(self) -> int:
        return self.n


def _as_prompts(value: object) -> object:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if several else [value]


def _one_prompt(value: object, validate: pydantic.ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except pydantic.ValidationError:
        raise ValueError("Give a text or a list of token ids") from None


class CompletionBody(Options):
    ignored_defaults: ClassVar = Options.ignored_defaults | {"add_special_tokens": True}

    prompt: Annotated[
        list[Annotated[str | TokenIds, pydantic.WrapValidator(_one_prompt)]],
        max_items(MAX_SEQUENCES),
        pydantic.BeforeValidator(_as_prompts),
    ] = Field(description="A text or token ids, or a list of either")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_TOKENS)


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    ignored_defaults: ClassVar = {"cache_control": ...}

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], max_items(MAX_TOOLS)]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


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
    texts = []
    for part in content:
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
        if not isinstance(text, str):
            kind = str(part.get("type"))[:40] if isinstance(part, dict) else "this"
            raise ValueError(f"Only text parts are supported, not {kind}; leave that part out")
        texts.append(text)
    return "\n".join(texts)


TextParts = Annotated[str, pydantic.BeforeValidator(_joined_parts)]


class Message(Body):
    # Clients replay whole messages, and templates read keys such as reasoning_content.
    model_config = pydantic.ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: TextParts = ""
    tool_calls: Annotated[list[ToolCall], max_items(MAX_TOOLS)] = []


def _as_tool_choice(value: object) -> object:
    """TGI also takes a bare name."""
    if isinstance(value, str) and value not in ("none", "auto", "required"):
        return {"function": {"name": value}}
    return value


class ChatInput(Body):
    """The fields that decide a chat's prompt."""

    messages: Annotated[list[Message], max_items(MAX_MESSAGES), Field(min_length=1)]
    tools: Annotated[list[Tool], max_items(MAX_TOOLS)] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool | AllowedToolsChoice,
        pydantic.BeforeValidator(_as_tool_choice),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int | None = Field(None, ge=0, description="Thoughts are closed here")
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: TemplateVariables = {}


class ChatBody(Options, ChatInput):
    ignored_defaults: ClassVar = Options.ignored_defaults | {
        "echo": False,
        "add_special_tokens": False,
    }

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_TOKENS)
    include_reasoning: bool = True
