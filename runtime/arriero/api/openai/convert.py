"""Converts a chat request's body to the protocol-neutral types of `arriero.chat`."""

import pydantic_core

from arriero.api.openai import schema
from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.tools import NamedTool, Tool, ToolConfig


def to_conversation(body: schema.ChatBody) -> Conversation:
    return Conversation(
        [_message(message) for message in body.messages],
        body.add_generation_prompt,
        body.continue_final_message,
        body.chat_template_kwargs,
    )


def to_tool_config(body: schema.ChatBody) -> ToolConfig:
    functions, choice = (tool.function for tool in body.tools), body.tool_choice
    return ToolConfig(
        [Tool(f.name, f.description, f.parameters, f.strict) for f in functions],
        NamedTool(choice.function.name) if isinstance(choice, schema.Tool) else choice,
        body.parallel_tool_calls,
    )


def _message(message: schema.Message) -> Message:
    calls = tuple(
        ToolCall(call.function.name, _decode_arguments(call.function.arguments), call.id)
        for call in message.tool_calls
    )
    role = "system" if message.role == "developer" else message.role
    return Message(role, message.content, calls, message.model_extra or {})


def _decode_arguments(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        # Unlike json.loads, this rejects half a surrogate pair, which no tokenizer accepts.
        return pydantic_core.from_json(arguments or "{}")
    except ValueError:
        return arguments  # The model itself may have written invalid JSON.
