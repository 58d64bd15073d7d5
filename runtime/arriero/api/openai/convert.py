"""Converts a chat request's body to the protocol-neutral types of `arriero.chat`."""

from collections.abc import Collection, Sequence
from typing import Any

from arriero.api.openai import schema
from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.request import ChatRequest
from arriero.chat.tools import NamedTool, Tool, ToolChoice, ToolConfig
from arriero.errors import RequestError

_NO_KEYS: dict[str, Any] = {}  # Shared, as a request may have thousands of messages.


def to_chat_request(body: schema.ChatInput) -> ChatRequest:
    conversation = Conversation(
        [_message(message) for message in body.messages],
        body.add_generation_prompt,
        body.continue_final_message,
        body.chat_template_kwargs,
        body.reasoning_effort,
    )
    answer = body.answer_builder() if isinstance(body, schema.ChatBody) else None
    return ChatRequest(conversation, _tool_config(body), answer, body.thinking_token_budget)


def allowed_tools(tools: Sequence[Tool], names: Collection[str]) -> list[Tool]:
    """The tools that a `tool_choice` of the type allowed_tools leaves."""
    if missing := set(names).difference(tool.name for tool in tools):
        raise RequestError(
            f"tool_choice allows {min(missing)}, which is not in tools.", "tool_choice"
        )
    return [tool for tool in tools if tool.name in names]


def _tool_config(body: schema.ChatInput) -> ToolConfig:
    functions = (tool.function for tool in body.tools)
    tools = [Tool(f.name, f.description, f.parameters, f.strict) for f in functions]
    given = body.tool_choice
    choice: ToolChoice
    if isinstance(given, schema.AllowedToolsChoice):
        tools = allowed_tools(tools, {tool.function.name for tool in given.allowed_tools.tools})
        choice = given.allowed_tools.mode
    else:
        choice = NamedTool(given.function.name) if isinstance(given, schema.Tool) else given
    return ToolConfig(tools, choice, body.parallel_tool_calls)


def _message(message: schema.Message) -> Message:
    calls = tuple(
        ToolCall.decoded(call.function.name, call.function.arguments, call.id)
        for call in message.tool_calls
    )
    role = "system" if message.role == "developer" else message.role
    extra = message.model_extra or _NO_KEYS
    thoughts = (extra.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
    reasoning = next((text for text in thoughts if text and isinstance(text, str)), "")
    return Message(role, message.content, calls, extra, reasoning)
