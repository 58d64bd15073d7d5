"""Request bodies."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from arriero.api.anthropic.blocks import AssistantBlocks, TextBlocks, UserBlocks
from arriero.api.http.bodies import Body, StopStrings, max_items
from arriero.api.http.options import (
    MAX_MESSAGES,
    MAX_TOOLS,
    GenerationOptions,
    TemplateVariables,
    ToolName,
)


class _Message(Body):
    model_config = pydantic.ConfigDict(extra="ignore")  # Clients replay whole replies.


class SystemMessage(Body):
    ignored_defaults: ClassVar = {"cache_control": ..., "clear_at": "never"}

    role: Literal["system"]
    content: TextBlocks


class UserMessage(_Message):
    role: Literal["user"]
    content: UserBlocks


class AssistantMessage(_Message):
    role: Literal["assistant"]
    content: AssistantBlocks


AnyMessage = Annotated[SystemMessage | UserMessage | AssistantMessage, Field(discriminator="role")]


class Tool(Body):
    ignored_defaults: ClassVar = {
        **dict.fromkeys(("cache_control", "defer_loading", "eager_input_streaming"), ...),
        "allowed_callers": ["direct"],
    }

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    strict: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_built_in(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "custom"):
            raise ValueError(
                f"Anthropic's own tools, such as {str(data['type'])[:40]}, are not supported; "
                "give a tool with an input_schema"
            )
        return data


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @pydantic.model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("Give a name with the type tool, and with no other")
        return self


class Thinking(Body):
    ignored_defaults: ClassVar = {"block_binding": ...}

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "updates", "titles", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    ignored_defaults: ClassVar = {"task_budget": ...}

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class ContextEdit(Body):
    """Claude Code sends one unasked. Clearing only saves room, but compaction adds to a reply."""

    model_config = pydantic.ConfigDict(extra="ignore")

    type: str

    @pydantic.field_validator("type")
    @classmethod
    def _only_clearing(cls, kind: str) -> str:
        if not kind.startswith("clear_"):
            raise ValueError(f"{kind[:40]} is not supported; leave it out")
        return kind


class ContextManagement(Body):
    edits: Annotated[list[ContextEdit], Field(fail_fast=True)] = []


class CountBody(GenerationOptions):
    """Takes all that /v1/messages does, as some clients send the same body to both."""

    ignored_defaults: ClassVar = {
        **GenerationOptions.ignored_defaults,
        **dict.fromkeys(("cache_control", "diagnostics", "inference_geo", "speed"), ...),
        **dict.fromkeys(("betas", "anthropic_beta", "anthropic_version"), ...),
        **dict.fromkeys(("billing_policy", "fallbacks", "server_timeout_minutes"), ...),
        "mcp_servers": [],
    }

    messages: Annotated[list[AnyMessage], max_items(MAX_MESSAGES), Field(min_length=1)]
    system: TextBlocks = []
    tools: Annotated[list[Tool], max_items(MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = Field(None, description="Absent: as the chat template has it")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="As output_config.format")
    context_management: ContextManagement | None = Field(None, description="Has no effect")
    chat_template_kwargs: TemplateVariables = {}
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: StopStrings = []
    thread: SkipJsonSchema[Any] = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def stop_strings(self) -> Sequence[str]:
        return self.stop_sequences + self.stop


class MessagesBody(CountBody):
    """A conversation to answer."""

    max_tokens: int = Field(ge=0, description="Lowered to what the context has room for")
