"""Finds a model's call syntax: it is what stands between the known parts of rendered calls."""

import re
from dataclasses import replace

from arriero.chat.learning import probe as p
from arriero.chat.learning.probe import Probe
from arriero.chat.markup import SLOT, common_prefix, pieces, words
from arriero.chat.messages import Message
from arriero.chat.shape import template_messages
from arriero.chat.syntax import (
    CallSyntax,
    Envelope,
    JsonArguments,
    LiteralArguments,
    ReplySyntax,
    TaggedArguments,
)

_CALL = re.compile(
    rf"(?:{p.FIRST_NAME}|{p.SECOND_NAME})(.*?){p.TEXT_KEY}(.*?){p.TEXT}(.*?){p.NUMBER_KEY}(.*?)"
    rf"{p.NUMBER}",
    re.DOTALL,
)
_ENVELOPE_HEAD = re.compile(r'\{\s*(?:"\w+"\s*:\s*"[^"]*"\s*,\s*)?"(\w+)"\s*:\s*"$')
_ENVELOPE_MIDDLE = re.compile(r'"\s*,\s*"(\w+)"\s*:\s*\{\s*"')
_JSON_START = re.compile(r'\{\s*"$')


def learn_calls(probe: Probe, syntax: ReplySyntax) -> tuple[CallSyntax, ...]:
    """The syntax of a turn's first call, and that of a call after text if it differs."""
    shape = probe.renderer.shape
    calls = [p.FIRST_CALL, p.SECOND_CALL] if shape.parallel_calls else [p.FIRST_CALL]
    reply = Message("assistant", tool_calls=calls)
    first = _syntax_in(_rendered(probe, reply, syntax), syntax)
    if first is None:
        return ()
    after_text = _rendered(probe, replace(reply, content=p.ANSWER), syntax).partition(p.ANSWER)[2]
    later = _syntax_in(after_text.lstrip(), syntax)
    if later is None or words(later.opening) == words(first.opening) or later.leads:
        return (first,)
    return first, later


def _rendered(probe: Probe, reply: Message, syntax: ReplySyntax) -> str:
    text = probe.past_thoughts(reply, syntax.thoughts)
    given = template_messages([reply], probe.renderer.shape, probe.renderer.calls)[-1]
    for call in given["tool_calls"]:
        if not call["id"].startswith("functions."):  # Kimi's id is where the name stands.
            text = text.replace(call["id"], SLOT)
    return text


def _syntax_in(text: str, reply: ReplySyntax) -> CallSyntax | None:
    calls = list(_CALL.finditer(text))
    if not calls:
        return None
    opening, rest = text[: calls[0].start()], text[calls[-1].end() :]
    between = text[calls[0].end() : calls[1].start()] if len(calls) > 1 else None
    after_name, before_string, after_string, before_value = calls[0].groups()

    body: Envelope | JsonArguments | TaggedArguments | LiteralArguments
    head, middle = _ENVELOPE_HEAD.search(opening), _ENVELOPE_MIDDLE.fullmatch(after_name)
    if head and middle:
        body, opening, after_name = Envelope(head[1], middle[1]), opening[: head.start()], ""
        between = between and _ENVELOPE_HEAD.sub("", between)
        end = r"[^}]*\}[^}]*\}"
    elif _JSON_START.search(after_name):
        body, after_name, end = JsonArguments(), _JSON_START.sub("", after_name), r"\s*\}"
    elif after_name[-1:] in ("(", "{") and before_string.startswith(before_value):
        brackets, quote = (
            "()" if after_name[-1] == "(" else "{}",
            before_string[len(before_value) :],
        )
        comma = after_string.removeprefix(quote)
        body = LiteralArguments(brackets, before_value, comma, quote if len(quote) > 1 else None)
        after_name, end = after_name[:-1], re.escape(brackets[1])
    else:
        after_value = _before_last_opening(common_prefix(after_string, rest))
        before_key = after_string.removeprefix(after_value)
        if not all(map(words, (before_key, before_string, before_value, after_value))):
            return None
        body = TaggedArguments(before_key, before_string, before_value, after_value)
        after_name, end = after_name.removesuffix(before_key), re.escape(after_value)

    def past_arguments(markup: str) -> str:
        return re.sub(f"^{end}", "", markup)

    closing = past_arguments(rest)
    for ending in reply.endings:
        closing = closing.partition(ending)[0]
    return CallSyntax(
        opening,
        body,
        closing,
        between and past_arguments(between),
        "".join(SLOT if piece.isdigit() else piece for piece in pieces(after_name)),
        leads=not words(opening) or words(opening) == ["["],
    )


def _before_last_opening(markup: str) -> str:
    """Two tags with attributes share their first character, which belongs to neither value."""
    return markup.removesuffix("<")
