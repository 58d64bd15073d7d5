"""Finds which messages a template refuses or silently drops."""

import itertools
from dataclasses import replace
from typing import Any

from arriero.chat.learning import probe as p
from arriero.chat.learning.probe import Probe
from arriero.chat.markup import TAG
from arriero.chat.messages import Message
from arriero.chat.render import Renderer
from arriero.chat.shape import MessageShape
from arriero.model.tokenizer.chat_template import ChatTemplate

_SYSTEM, _MORE_SYSTEM = Message("system", "zqSystem"), Message("system", "zqRules")
_MORE, _LATE_SYSTEM = Message("user", "zqMore"), Message("system", "zqLate")
_CONTENT_STYLES = ("given", "empty", "null")
_ID_STYLES = ("given", "short", "named")
_THOUGHT_CARRIERS = ("reasoning_content", "reasoning", "thinking", "thought", "parts", "blocks")


def learn_shape(template: ChatTemplate) -> MessageShape:
    shape = MessageShape(lists_tools=False)

    def probe(**changes: Any) -> Probe:
        return Probe(Renderer(template, replace(shape, **changes)))

    for as_parts in (False, True):
        listed = p.SECOND_NAME in probe(content_as_parts=as_parts, lists_tools=True).prompt(p.ASK)
        if probe(content_as_parts=as_parts, lists_tools=listed).shows(p.ASK):
            shape = replace(shape, content_as_parts=as_parts, lists_tools=listed)
            break
    else:  # It refuses all that we can ask, so requests get its own errors.
        return replace(shape, writes_calls=False, writes_results=False)

    # A model may have one template for requests with tools, and another for those without.
    modes = [mode for mode in (probe(), probe(lists_tools=False)) if mode.shows(p.ASK)]

    def shows(*messages: Message) -> bool:
        return all(mode.shows(*messages) for mode in modes)

    if not shows(_SYSTEM, p.ASK):
        shape = replace(shape, system="nowhere")
    elif not shows(_SYSTEM, _MORE_SYSTEM, p.ASK, p.ANSWERS, _LATE_SYSTEM, _MORE):
        shape = replace(shape, system="first")
    shape = replace(
        shape, alternates=not shows(p.ASK, _MORE), user_first=not shows(p.ANSWERS, p.ASK)
    )

    for as_text, content, ids in itertools.product((False, True), _CONTENT_STYLES, _ID_STYLES):
        changes = {"arguments_as_text": as_text, "content_with_calls": content, "call_ids": ids}
        if _writes_calls(probe(**changes)):
            shape = probe(**changes).renderer.shape
            break
    else:
        shape = replace(shape, writes_calls=False)
    knows_tools = shape.lists_tools or shape.writes_calls
    shape = replace(shape, writes_results=knows_tools and probe().shows(p.ASK, p.CALLS, p.RETURNS))
    two_calls = probe().turn(replace(p.CALLS, tool_calls=[p.FIRST_CALL, p.SECOND_CALL]))
    shape = replace(
        shape,
        parallel_calls=p.SECOND_NAME in two_calls,
        user_after_result=probe().shows(p.ASK, p.CALLS, p.RETURNS, _MORE),
        system_with_results=probe().shows(_SYSTEM, p.ASK, p.CALLS, p.RETURNS),
    )

    carriers = (name for name in _THOUGHT_CARRIERS if turn_with_thoughts(probe(thoughts_in=name)))
    shape = replace(shape, thoughts_in=next(carriers, shape.thoughts_in))
    both = replace(p.CALLS, content=p.ANSWER, reasoning=p.THOUGHT)
    return replace(shape, thoughts_beside_content=bool(probe().prompt(p.ASK, both)))


def _writes_calls(probe: Probe) -> bool:
    turn = probe.turn(replace(p.CALLS, content=p.ANSWER))
    # A template that expects JSON text prints a dict as Python does.
    return p.FIRST_NAME in turn and p.TEXT in turn and f"{{'{p.TEXT_KEY}': " not in turn


def turn_with_thoughts(probe: Probe) -> str:
    """A turn in which a tag closes the thoughts, or "". Some templates keep them only for calls."""
    for reply in (p.ANSWERS, p.CALLS):
        turn = probe.turn(replace(reply, reasoning=p.THOUGHT), thinking=True)
        if TAG.match(turn.partition(p.THOUGHT)[2].lstrip()):
            return turn
    return ""
