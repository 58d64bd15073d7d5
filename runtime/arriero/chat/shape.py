"""Rewrites a conversation into the messages that a template accepts."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from arriero.chat.messages import Message, ToolCall
from arriero.chat.syntax import CallSyntax

Json = dict[str, Any]

_RESULT_ROLES = ("tool", "ipython")


@dataclass(frozen=True)
class MessageShape:
    """What a template accepts. With the defaults, messages reach it as they are."""

    content_as_parts: bool = False
    system: Literal["anywhere", "first", "nowhere"] = "anywhere"
    alternates: bool = False
    """Whether it refuses two user or two assistant messages in a row."""
    user_first: bool = False
    """Whether it refuses a conversation that the assistant opens."""
    lists_tools: bool = True
    writes_calls: bool = True
    writes_results: bool = True
    arguments_as_text: bool = False
    content_with_calls: Literal["given", "empty", "null"] = "given"
    """Some write a message's calls only if it has no content."""
    call_ids: Literal["given", "short", "named"] = "given"
    parallel_calls: bool = True
    user_after_result: bool = True
    system_with_results: bool = True
    """Mistral Nemo writes the system message only before a user's message that is the last."""
    thoughts_in: str = "reasoning_content"
    """A message's key, or "parts" or "blocks" of its content."""
    thoughts_beside_content: bool = True
    """Whether a message with calls may have both."""


def template_messages(
    messages: Sequence[Message], shape: MessageShape, calls: CallSyntax
) -> list[Json]:
    """`calls` is how to write a call in a message's text, if the template does not."""
    if not shape.writes_calls:
        messages = [_with_calls_as_text(message, calls) for message in messages]
    elif not shape.parallel_calls:
        messages = list(_one_call_per_turn(messages))
    if not shape.writes_results:
        messages = [_result_as_user(message) for message in messages]
    elif shape.alternates and not shape.user_after_result:
        messages = list(_with_calls_answered(messages))
    if shape.call_ids != "given":
        messages = list(_with_other_ids(messages, shape.call_ids))
    in_blocks = shape.thoughts_in == "blocks" and any(message.reasoning for message in messages)
    turns = list(_merged(messages, shape))
    first = next((at for at, turn in enumerate(turns) if turn.role != "system"), 0)
    if shape.user_first and turns[first].role == "assistant":
        turns.insert(first, Message("user"))
    if first and not shape.system_with_results and turns[-1].role in _RESULT_ROLES:
        turns = _with_system_in_last_question(turns)
    return [_as_json(message, shape, in_blocks) for message in turns]


def _arguments(call: ToolCall) -> Json:
    """Templates iterate over arguments, and a call that was cut short has none to give."""
    return call.arguments if isinstance(call.arguments, dict) else {"invalid_json": call.arguments}


def _join(first: str, second: str, between: str = "\n\n") -> str:
    return first + between + second if first and second else first or second


def _with_calls_as_text(message: Message, syntax: CallSyntax) -> Message:
    if not message.tool_calls:
        return message
    written = syntax.write([(call.name, _arguments(call)) for call in message.tool_calls])
    content = _join(message.content, written, "\n")
    return dataclasses.replace(message, content=content, tool_calls=())


def _result_as_user(message: Message) -> Message:
    if message.role not in _RESULT_ROLES:
        return message
    return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")


def _with_calls_answered(messages: Sequence[Message]) -> Iterator[Message]:
    """What a user writes in place of a result becomes the result."""
    calls: Sequence[ToolCall] = ()
    for message in messages:
        if calls and message.role == "user":
            yield Message("tool", message.content, extra={"tool_call_id": calls[0].id})
        else:
            yield message
        calls = message.tool_calls


def _with_system_in_last_question(turns: list[Message]) -> list[Message]:
    system, *rest = turns
    for at in reversed(range(len(rest))):
        if rest[at].role == "user":
            rest[at] = dataclasses.replace(
                rest[at], content=_join(system.content, rest[at].content)
            )
            return rest
    return turns


def _one_call_per_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a turn of its own, followed by its result."""
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results = []
        while position < len(messages) and messages[position].role in _RESULT_ROLES:
            results.append(messages[position])
            position += 1
        ids = [call.id for call in message.tool_calls]
        # Results come in any order. Those that name no call are taken in the calls' order.
        for index, call in enumerate(message.tool_calls):
            first = dataclasses.replace(message, tool_calls=[call])
            yield Message("assistant", tool_calls=[call]) if index else first
            named = [r.extra.get("tool_call_id") for r in results]
            own = (at for at, name in enumerate(named) if name == call.id or name not in ids)
            if (at := next(own, None)) is not None:
                yield results.pop(at)
        yield from results


def _with_other_ids(messages: Sequence[Message], style: str) -> Iterator[Message]:
    """Mistral wants nine letters or digits. Kimi writes a call's id in place of its name."""
    ids: dict[str, str] = {}
    count = 0
    for message in messages:
        calls = []
        for call in message.tool_calls:
            named, count = f"functions.{call.name}:{count}", count + 1
            ids[call.id] = named if style == "named" else _short_id(call.id)
            calls.append(dataclasses.replace(call, id=ids[call.id]))
        extra = message.extra
        if message.role in _RESULT_ROLES:
            given = str(extra.get("tool_call_id", ""))
            extra = {**extra, "tool_call_id": ids.get(given) or _short_id(given)}
        yield dataclasses.replace(message, tool_calls=calls, extra=extra)


def _short_id(given: str) -> str:
    fits = len(given) == 9 and given.isalnum()
    return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]


def _merged(messages: Sequence[Message], shape: MessageShape) -> Iterator[Message]:
    run: list[Message] = []
    for message in messages:
        last = run[0].role if run else None
        if message.role == "system" and shape.system != "anywhere":
            if shape.system == "nowhere" or last not in (None, "system"):
                message = dataclasses.replace(message, role="user")
            joins = last == message.role
        else:
            repeats = shape.alternates and last == message.role and last in ("user", "assistant")
            joins = repeats and not run[-1].tool_calls
        if last in _RESULT_ROLES and message.role == "user":
            joins = not shape.user_after_result
        if run and not joins:
            yield _as_one(run)
            run = []
        run.append(message)
    yield _as_one(run)


def _as_one(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    return dataclasses.replace(
        run[0],
        content="\n\n".join(message.content for message in run if message.content),
        reasoning="\n\n".join(message.reasoning for message in run if message.reasoning),
        tool_calls=run[-1].tool_calls,
    )


def _as_json(message: Message, shape: MessageShape, in_blocks: bool) -> Json:
    text, thoughts = message.content, message.reasoning
    if thoughts and message.tool_calls and not shape.thoughts_beside_content:
        text, thoughts = "", _join(thoughts, text)
    result: Json = {"role": message.role, "content": text, **message.extra}
    parts = [{"type": "text", "text": text}]
    if in_blocks and message.role == "assistant":
        blocks = (("thoughts", thoughts), ("response", text))
        result["content"] = {"blocks": [{"type": kind, "text": t} for kind, t in blocks if t]}
    elif thoughts and shape.thoughts_in == "parts":
        result["content"] = [{"type": "thinking", "thinking": thoughts}, *parts]
    else:
        if thoughts:
            result[shape.thoughts_in] = thoughts
        if shape.content_as_parts:
            result["content"] = parts
    if message.tool_calls:  # Templates test for the key, so an empty list is left out.
        result["tool_calls"] = [_call_as_json(call, shape) for call in message.tool_calls]
        if shape.content_with_calls != "given":
            result["content"] = "" if shape.content_with_calls == "empty" else None
    return result


def _call_as_json(call: ToolCall, shape: MessageShape) -> Json:
    arguments = _arguments(call)
    given = json.dumps(arguments, ensure_ascii=False) if shape.arguments_as_text else arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": given}}
