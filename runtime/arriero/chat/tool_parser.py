"""Finds tool calls in a reply as it streams: JSON at its start, or inside <tool_call> tags."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import pydantic_core

from arriero.chat.tools import CLOSE_TAG, OPEN_TAG, ToolConfig, ToolStyle

_SEPARATORS = "; \t\r\n"

CallFormat = Literal["bare", "tagged", "any"]
"""Which calls are recognized: JSON at the reply's start, JSON in tags, or both."""

_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class ToolCallDelta:
    """The next part of a call."""

    index: int
    """The call's position in the reply."""
    name: str | None
    """Set only in a call's first delta."""
    arguments: str
    """JSON text, to append to that of the earlier deltas."""


class _Candidate:
    """A JSON object that may be a call, read a character at a time."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        """The text before it, which becomes content if this is not a call."""
        self.characters: list[str] = []
        self.depth = 0
        self.is_call = False
        self.in_arguments = False
        self.opened_value = False
        self._quoted = self._escaped = False

    def push(self, character: str) -> None:
        self.characters.append(character)
        if self._escaped:
            self._escaped = False
        elif self._quoted:
            self._quoted, self._escaped = character != '"', character == "\\"
        else:
            self._quoted = character == '"'
            self.depth += (character in "{[") - (character in "}]")

    @property
    def text(self) -> str:
        return "".join(self.characters)


class ToolCallParser:
    """Splits a reply into content and calls. The result does not depend on how it is chunked."""

    def __init__(
        self,
        names: Collection[str],
        parallel: bool = True,
        call_format: CallFormat = "any",
        stream: bool = True,
    ) -> None:
        """With `stream`, arguments are emitted before they are known to be valid JSON."""
        self.calls = 0
        self._names = names
        self._parallel = parallel
        self._format = call_format
        self._stream = stream
        self._pending: list[str] = []  # Text that may turn out to belong to a call.
        self._expects_call = True  # At the start, and after a call.
        self._between_calls = False  # The pending text has only separators.
        self._candidate: _Candidate | None = None
        self._content: list[str] = []
        self._deltas: list[tuple[int, str | None, list[str]]] = []

    def push(self, text: str, final: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """Returns the content that is now certain, and at most one delta for each call."""
        self._content, self._deltas = [], []
        for character in text:
            if self._candidate:
                self._read_candidate(self._candidate, character)
            else:
                self._read_text(character)
        if final and self._candidate and not self._candidate.is_call:
            # Streaming emits a call that lacks only its last brace, so a whole reply does too.
            text = self._candidate.text
            if self._stream or not (_CALL_HEAD.match(text) and self._emit_whole(text + "}")):
                self._content.append(self._candidate.prefix + text)
        elif final and not self._candidate:
            after_call = self.calls and self._expects_call
            self._content.append("" if after_call else "".join(self._pending))
        deltas = [ToolCallDelta(index, name, "".join(parts)) for index, name, parts in self._deltas]
        return "".join(self._content), deltas

    def _read_text(self, character: str) -> None:
        # Runs of spaces or separators are unbounded, so they are appended without a rescan.
        if (self._between_calls and character in _SEPARATORS) or (
            character.isspace() and self._pending and self._pending[-1][-1:].isspace()
        ):
            self._pending.append(character)
            return
        prefix, self._between_calls = "".join(self._pending), False
        if character == "{" and (
            (self._format != "bare" and prefix.rstrip().endswith(OPEN_TAG))
            or (
                self._format != "tagged"
                and self._expects_call
                and not self._strip_separators(prefix)
            )
        ):
            self._pending, self._candidate = [], _Candidate(prefix)
            self._candidate.push(character)
            return
        pending = prefix + character
        if self._expects_call:
            rest = self._strip_separators(pending)
            closing = self.calls and CLOSE_TAG.startswith(rest)
            if closing or OPEN_TAG.startswith(rest.rstrip()):
                self._pending, self._between_calls = [pending], bool(self.calls) and not rest
                return
            self._expects_call = False
            if self.calls:
                pending = rest
        # Space before a tag belongs to the call, so it is held back with the tag.
        visible = pending.rstrip()
        if visible.endswith(OPEN_TAG):
            cut = len(visible) - len(OPEN_TAG)
        else:
            cut = _start_of_partial_tag(pending)
        cut = len(pending[:cut].rstrip())
        self._content.append(pending[:cut])
        self._pending = [pending[cut:]]

    def _strip_separators(self, text: str) -> str:
        """Strips leading space and, after a call, its closing tag and any separators."""
        text = text.lstrip()
        return text.removeprefix(CLOSE_TAG).lstrip(_SEPARATORS) if self.calls else text

    def _read_candidate(self, candidate: _Candidate, character: str) -> None:
        candidate.push(character)
        if candidate.in_arguments:
            self._emit(None, character)
            candidate.in_arguments = candidate.depth > 1
        elif self._stream and candidate.depth == 2 and not candidate.opened_value:
            # With the name first, as it nearly always is, the arguments can stream.
            candidate.opened_value = True
            head = _CALL_HEAD.fullmatch(candidate.text)
            if head and head[1] in self._names:
                candidate.is_call = candidate.in_arguments = True
                self._emit(head[1], character)
        elif candidate.depth == 0:
            self._candidate = None
            self._expects_call = candidate.is_call or self._emit_whole(candidate.text)
            if not self._expects_call:
                self._content.append(candidate.prefix + candidate.text)

    def _emit_whole(self, text: str) -> bool:
        try:
            call = pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError:
            return False
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        if not isinstance(name, str) or name not in self._names or arguments is None:
            return False
        if head := _CALL_HEAD.match(text):  # As the model wrote them, and as a stream has them.
            start = head.end() - 1
            arguments = text[start : json.JSONDecoder().raw_decode(text, start)[1]]
        encoded = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self._emit(name, encoded)
        return True

    def _emit(self, name: str | None, arguments: str) -> None:
        self.calls += name is not None
        if self.calls > 1 and not self._parallel:
            return
        if name is None and self._deltas:
            self._deltas[-1][2].append(arguments)
        else:
            self._deltas.append((self.calls - 1, name, [arguments]))


def create_parser(
    config: ToolConfig, style: ToolStyle, *, constrained: bool, stream: bool
) -> ToolCallParser | None:
    """Returns a parser for one reply, or None if no tool is offered.

    `constrained` says that `build_grammar` gave a grammar. That checks only calls in the style's
    own format, so a call in the other format is unchecked, and must stay content.
    """
    if not config.offered:
        return None
    own_format: CallFormat = "bare" if style == "llama" else "tagged"
    names = {tool.name for tool in config.offered}
    return ToolCallParser(
        names, config.parallel_calls, own_format if constrained else "any", stream
    )


def _start_of_partial_tag(text: str) -> int:
    """Where an incomplete opening tag starts at the end of `text`, or else `len(text)`."""
    start = text.rfind("<", -len(OPEN_TAG))
    return start if start >= 0 and OPEN_TAG.startswith(text[start:]) else len(text)
