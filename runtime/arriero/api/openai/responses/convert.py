"""Converts a request's items and options to the protocol-neutral types of `arriero.chat`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from arriero.api.openai.convert import allowed_tools
from arriero.api.openai.responses import schema
from arriero.api.openai.responses.items import (
    CallItem,
    CallOutputItem,
    Item,
    MessageItem,
    ReasoningItem,
)
from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.request import ChatRequest
from arriero.chat.tools import NamedTool, Tool, ToolChoice, ToolConfig
from arriero.engine.grammar import Grammar
from arriero.errors import RequestError


def to_chat_request(body: schema.ResponseBody, items: Sequence[Item]) -> ChatRequest:
    """`items` is the whole conversation, with what the body refers to."""
    messages = [Message("system", body.instructions)] if body.instructions else []
    messages += _messages(items)
    if not messages:
        raise RequestError("input is empty; give a text or at least one message.", "input")
    if body.reasoning.context == "current_turn":
        turn = max((at for at, m in enumerate(messages) if m.role == "user"), default=0)
        messages[:turn] = [dataclasses.replace(m, reasoning="") for m in messages[:turn]]
    conversation = Conversation(
        messages,
        template_variables=body.chat_template_kwargs,
        reasoning_effort=body.reasoning.effort,
    )
    format = body.text.format
    plain = format.type == "text" and format.json_schema is None
    return ChatRequest(
        conversation, _tool_config(body), None if plain else partial(_answer, format)
    )


def _is_assistants(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, CallOutputItem)


def _messages(items: Sequence[Item]) -> Iterator[Message]:
    # Thoughts that the client has not kept must not make an empty turn.
    kept = (item for item in items if not isinstance(item, ReasoningItem) or item.content)
    for assistants, run in itertools.groupby(kept, _is_assistants):
        if assistants:
            yield _turn(list(run))
            continue
        for item in run:
            if isinstance(item, CallOutputItem):
                yield Message("tool", item.output, extra={"tool_call_id": item.call_id})
            elif isinstance(item, MessageItem):
                yield Message("system" if item.role == "developer" else item.role, item.content)


def _turn(items: Sequence[Item]) -> Message:
    texts = [item.content for item in items if isinstance(item, MessageItem) and item.content]
    thoughts = [item.content for item in items if isinstance(item, ReasoningItem)]
    calls = tuple(
        ToolCall.decoded(item.name, item.arguments, item.call_id)
        for item in items
        if isinstance(item, CallItem)
    )
    return Message("assistant", "\n".join(texts), calls, reasoning="\n".join(thoughts))


def _tool_config(body: schema.ResponseBody) -> ToolConfig:
    tools = [Tool(t.name, t.description, t.parameters, t.strict) for t in body.tools]
    given = body.tool_choice
    choice: ToolChoice
    if isinstance(given, schema.AllowedFunctions):
        tools = allowed_tools(tools, {tool.name for tool in given.tools})
        choice = given.mode
    else:
        choice = NamedTool(given.name) if isinstance(given, schema.NamedFunction) else given
    return ToolConfig(tools, choice, body.parallel_tool_calls)


def _answer(format: schema.TextFormat) -> Grammar:
    param = "text.format"
    if format.type == "json_schema":
        if format.json_schema is None:
            raise RequestError(f"{param}.schema is missing; put the schema there.", param)
        return Grammar.from_schema(format.json_schema, param, bool(format.strict))
    if format.json_schema is not None:
        raise RequestError(
            f"{param}.schema has no effect with type {format.type}; use type json_schema.", param
        )
    return Grammar.from_schema({"type": "object"}, param)
