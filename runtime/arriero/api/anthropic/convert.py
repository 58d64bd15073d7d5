"""Converts a request's body to the protocol-neutral types of `arriero.chat`."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from arriero.api.anthropic import schema
from arriero.api.anthropic.blocks import (
    TextBlock,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from arriero.api.http.bodies import note_ignored
from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.request import ChatRequest
from arriero.chat.tools import NamedTool, Tool, ToolChoice, ToolConfig
from arriero.engine.grammar import Grammar
from arriero.errors import RequestError
from arriero.net.error_formats import THREAD_UNSUPPORTED
from arriero.net.phrases import BILLING_PREFIX

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}


class ThreadError(RequestError):
    code = THREAD_UNSUPPORTED


def to_chat_request(body: schema.CountBody) -> ChatRequest:
    if body.thread is not None:  # If it were ignored, the next request would have no history.
        raise ThreadError("thread is not supported; send the whole conversation.", "thread")
    if body.context_management:
        note_ignored("context_management")
    messages = list(_messages(body))
    if len(messages) > 1 and messages[-1] == Message("assistant"):  # An empty prefill.
        messages.pop()
    prefill = messages[-1].role == "assistant"
    if prefill and messages[-1].tool_calls:
        raise RequestError(
            "The last message has a tool_use block; follow it with a tool_result.", "messages"
        )
    conversation = Conversation(
        messages,
        add_generation_prompt=not prefill,
        continue_final_message=prefill,
        template_variables=body.chat_template_kwargs,
        reasoning_effort=body.output_config.effort,
        thinking=body.thinking.type != "disabled" if body.thinking else None,
    )
    answer, budget = _answer(body), body.thinking.budget_tokens if body.thinking else None
    if prefill and answer:  # The schema would hold for the rest, and not for the whole message.
        raise RequestError(
            "An output format cannot continue an assistant's message; end with a user's.",
            "messages",
        )
    return ChatRequest(conversation, _tool_config(body), answer, budget)


def _messages(body: schema.CountBody) -> Iterator[Message]:
    if system := _text(block for block in body.system if not _is_billing(block.text)):
        yield Message("system", system)
    # In this API, consecutive messages of one role are one turn.
    for role, turn in itertools.groupby(body.messages, lambda message: message.role):
        blocks = [block for message in turn for block in message.content]
        if role == "assistant":
            yield _assistant_message(blocks)
            continue
        results = [_tool_message(b) for b in blocks if isinstance(b, ToolResultBlock)]
        yield from results
        if (text := _text(blocks)) or not results:
            yield Message(role, text)


def _is_billing(text: str) -> bool:
    return text.startswith(BILLING_PREFIX) and "\n" not in text.rstrip()


def _text(blocks: Iterable[object]) -> str:
    texts = (b.text for b in blocks if isinstance(b, TextBlock | ToolReferenceBlock))
    return "\n".join(filter(None, texts))


def _assistant_message(blocks: Sequence[object]) -> Message:
    calls = [ToolCall.decoded(b.name, b.input, b.id) for b in blocks if isinstance(b, ToolUseBlock)]
    thoughts = filter(None, (b.thoughts for b in blocks if isinstance(b, ThinkingBlock)))
    return Message("assistant", _text(blocks), tuple(calls), reasoning="\n".join(thoughts))


def _tool_message(result: ToolResultBlock) -> Message:
    text = _text(result.content)
    if (result.is_error or result.status == "failed") and text[:5].lower() != "error":
        text = f"Error: {text}"  # Chat templates have no flag for it.
    return Message("tool", text, extra={"tool_call_id": result.tool_use_id})


def _tool_config(body: schema.CountBody) -> ToolConfig:
    given = body.tool_choice
    tools = [Tool(t.name, _description(t), t.input_schema, t.strict) for t in body.tools]
    choice = _CHOICES[given.type] if given.name is None else NamedTool(given.name)
    return ToolConfig(tools, choice, not given.disable_parallel_tool_use)


def _description(tool: schema.Tool) -> str | None:
    examples = [f"Example input: {json.dumps(e, ensure_ascii=False)}" for e in tool.input_examples]
    return "\n".join(filter(None, [tool.description, *examples])) if examples else tool.description


def _answer(body: schema.CountBody) -> Callable[[], Grammar] | None:
    current, older = body.output_config.format, body.output_format
    if current and older and current != older:
        raise RequestError(
            "output_config.format and output_format differ; give only one.", "output_format"
        )
    if not (given := current or older):
        return None
    param = "output_config.format" if current else "output_format"
    return partial(Grammar.from_schema, given.json_schema, param)
