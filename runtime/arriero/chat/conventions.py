"""Formats that a template cannot show, as it never renders them or renders only one variant."""

from arriero.chat.markup import SLOT
from arriero.chat.syntax import (
    CallSyntax,
    Envelope,
    JsonArguments,
    LiteralArguments,
    ReplySyntax,
    Thoughts,
)

HERMES = CallSyntax("<tool_call>\n", Envelope(), "\n</tool_call>", "\n</tool_call>\n<tool_call>\n")
"""What a model with no format of its own is taught."""
BARE_JSON = CallSyntax("", Envelope(arguments_key="parameters"), leads=True)
WIDESPREAD = (HERMES, BARE_JSON)
"""Many models slip into these, whatever their template says."""

_PYTHONIC = CallSyntax(
    "<|tool_call_start|>[", LiteralArguments("()", "=", ", "), "]<|tool_call_end|>", ", "
)
CALLS_BY_CLUE = {
    "<tool_call>": HERMES,
    "<|tool_call|>": CallSyntax("<|tool_call|>[", Envelope(), "]", ", "),
    "<|tool_call_start|>": _PYTHONIC,
    "<|tool_list_start|>": _PYTHONIC,
}
"""For a template that lists tools and renders no call: by a tag in its prompt or vocabulary."""

THINK = Thoughts("<think>", "</think>")
THOUGHTS_BY_CLUE = {
    "<response></response>": ReplySyntax(
        THINK, content_openings=("<response>",), endings=("</response>",)
    ),
    "<think>": ReplySyntax(THINK),
    "</think>": ReplySyntax(THINK),
    "[THINK]": ReplySyntax(Thoughts("[THINK]", "[/THINK]")),
    "[BEGIN FINAL RESPONSE]": ReplySyntax(
        Thoughts("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        endings=("[END FINAL RESPONSE]",),
    ),
}
"""For a template that renders no thoughts: by what its prompt asks for, or opens."""

# gpt-oss writes a message's header in several orders, and its template shows one of them.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_TO_BODY = (" <|constrain|>json<|message|>", f" {SLOT}<|message|>")
HARMONY_THOUGHTS = Thoughts("<|channel|>analysis<|message|>", _NEXT_MESSAGE)
HARMONY = ReplySyntax(
    HARMONY_THOUGHTS,
    tuple(
        CallSyntax(opening, JsonArguments(), "<|call|>", None, channel + rest, leads)
        for opening, channel, leads in (
            ("<|channel|>commentary to=functions.", "", False),
            ("<|channel|>analysis to=functions.", "", False),
            (" to=functions.", "<|channel|>commentary", True),
            (f"{_NEXT_MESSAGE} to=functions.", "<|channel|>commentary", False),
        )
        for rest in _TO_BODY
    ),
    content_openings=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    section_break=_NEXT_MESSAGE,
    endings=("<|end|>", "<|return|>"),
)
