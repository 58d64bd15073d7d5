"""Request bodies."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from arriero.api.http.bodies import Body, check_entries, max_items
from arriero.api.http.options import (
    MAX_MESSAGES,
    MAX_TOOLS,
    GenerationOptions,
    TemplateVariables,
    ToolName,
)
from arriero.api.limits import MAX_TOP_TOKENS
from arriero.api.openai.responses.items import InputItem
from arriero.api.openai.schema import ReasoningEffort

_MAX_INCLUDES = 32
_MAX_METADATA_KEYS = 16

_Metadata = Annotated[  # With OpenAI's limits.
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=_MAX_METADATA_KEYS),
    pydantic.BeforeValidator(lambda value: check_entries(value, _MAX_METADATA_KEYS)),
]


class NamedFunction(Body):
    type: Literal["function"] = "function"
    name: ToolName

    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_functions(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (kind := data.get("type")) not in (None, "function"):
            raise ValueError(f"Only function tools are supported, not {str(kind)[:40]}")
        if "function" in data:
            raise ValueError("This API has no function object; put its keys beside type")
        return data


class FunctionTool(NamedFunction):
    ignored_defaults: ClassVar = {
        **dict.fromkeys(("defer_loading", "output_schema", "cache_control"), ...),
        "allowed_callers": ["direct"],
        "async": False,
    }

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FunctionTool], max_items(MAX_TOOLS)]


def _read_tool_choice(value: object) -> object:
    """Picks the union's member, so that an error is about the one that the client meant."""
    if not isinstance(value, dict):
        if value not in ("none", "auto", "required"):
            raise ValueError("Give none, auto, required or an object")
        return value
    allowed = value.get("type") == "allowed_tools"
    return (AllowedFunctions if allowed else NamedFunction).model_validate(value)


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    ignored_defaults: ClassVar = {"verbosity": ...}

    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Body):
    ignored_defaults: ClassVar = {"summary": ..., "generate_summary": ..., "mode": "standard"}

    effort: ReasoningEffort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


def _as_items(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("Give a text or a list of items")
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseBody(GenerationOptions):
    ignored_defaults: ClassVar = {
        **{k: v for k, v in GenerationOptions.ignored_defaults.items() if k != "metadata"},
        **dict.fromkeys(("stream_options", "client_metadata"), ...),
        **dict.fromkeys(("storage_routing", "access_programs"), ...),
        "max_tool_calls": ...,  # It counts only the calls of OpenAI's built-in tools.
        "truncation": "disabled",
        "background": False,
        "context_management": [],
    }

    input: Annotated[
        list[InputItem],
        max_items(MAX_MESSAGES),
        pydantic.BeforeValidator(_as_items),
    ] = Field([], description="A user's text, or a list of items")
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[list[FunctionTool], max_items(MAX_TOOLS)] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions,
        pydantic.BeforeValidator(_read_tool_choice),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    chat_template_kwargs: TemplateVariables = {}
    max_output_tokens: int | None = Field(None, ge=0, description="Thoughts count too")
    store: bool = True
    include: Annotated[list[str], max_items(_MAX_INCLUDES)] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_TOKENS)
    metadata: _Metadata = {}

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens

    @property
    def logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    @property
    def seals_thoughts(self) -> bool:
        """Without the store, some clients replay only the thoughts that are sealed."""
        return not self.store or "reasoning.encrypted_content" in self.include
