"""Finds tool calls in a reply as it streams: JSON at its start, or inside <tool_call> tags."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import pydantic_core

OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"

_SEPARATORS = "; \t\r\n"

Form = Literal["bare", "tagged", "any"]

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallPiece:
    index: int
    name: str | None
    """Only in a call's first piece."""
    arguments: str


class _Candidate:
    """A JSON object that may be a call, read a character at a time."""

    def __init__(self, lead: str) -> None:
        self.lead = lead
        """What came before it, and is content after all if this is no call."""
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
    """The result does not depend on how the text is cut into pushes."""

    def __init__(
        self, names: Collection[str], parallel: bool = True, form: Form = "any", stream: bool = True
    ) -> None:
        """With `stream`, arguments are given out before they are known to be valid JSON."""
        self.calls = 0
        self._names = names
        self._parallel = parallel
        self._form = form
        self._stream = stream
        self._held: list[str] = []
        self._expects_call = True  # At the start, and after a call.
        self._between_calls = False  # All that is held only separates calls.
        self._candidate: _Candidate | None = None
        self._content: list[str] = []
        self._pieces: list[tuple[int, str | None, list[str]]] = []

    def push(self, text: str, final: bool = False) -> tuple[str, list[CallPiece]]:
        """Returns the content that is now certain, and at most one piece for each call."""
        self._content, self._pieces = [], []
        for character in text:
            if self._candidate:
                self._read_candidate(self._candidate, character)
            else:
                self._read_text(character)
        if final and self._candidate and not self._candidate.is_call:
            # A stream has given out a call that lacks only its last brace, so this does too.
            text = self._candidate.text
            if self._stream or not (_HEAD.match(text) and self._emit_whole(text + "}")):
                self._content.append(self._candidate.lead + text)
        elif final and not self._candidate:
            after_call = self.calls and self._expects_call
            self._content.append("" if after_call else "".join(self._held))
        pieces = [CallPiece(index, name, "".join(parts)) for index, name, parts in self._pieces]
        return "".join(self._content), pieces

    def _read_text(self, character: str) -> None:
        # Only these runs can be held without end, and their length decides nothing.
        if (self._between_calls and character in _SEPARATORS) or (
            character.isspace() and self._held and self._held[-1][-1:].isspace()
        ):
            self._held.append(character)
            return
        lead, self._between_calls = "".join(self._held), False
        if character == "{" and (
            (self._form != "bare" and lead.rstrip().endswith(OPEN_TAG))
            or (self._form != "tagged" and self._expects_call and not self._beyond_filler(lead))
        ):
            self._held, self._candidate = [], _Candidate(lead)
            self._candidate.push(character)
            return
        held = lead + character
        if self._expects_call:
            rest = self._beyond_filler(held)
            closing = self.calls and CLOSE_TAG.startswith(rest)
            if closing or OPEN_TAG.startswith(rest.rstrip()):
                self._held, self._between_calls = [held], bool(self.calls) and not rest
                return
            self._expects_call = False
            if self.calls:
                held = rest
        # Space before a tag belongs to the call, so it is held back with the tag.
        visible = held.rstrip()
        if visible.endswith(OPEN_TAG):
            cut = len(visible) - len(OPEN_TAG)
        else:
            cut = _start_of_partial_tag(held)
        cut = len(held[:cut].rstrip())
        self._content.append(held[:cut])
        self._held = [held[cut:]]

    def _beyond_filler(self, text: str) -> str:
        """Drops what only separates calls."""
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
            head = _HEAD.fullmatch(candidate.text)
            if head and head[1] in self._names:
                candidate.is_call = candidate.in_arguments = True
                self._emit(head[1], character)
        elif candidate.depth == 0:
            self._candidate = None
            self._expects_call = candidate.is_call or self._emit_whole(candidate.text)
            if not self._expects_call:
                self._content.append(candidate.lead + candidate.text)

    def _emit_whole(self, text: str) -> bool:
        try:
            call = pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError:
            return False
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        if not isinstance(name, str) or name not in self._names or arguments is None:
            return False
        if head := _HEAD.match(text):  # As the model wrote them, and as a stream has them.
            start = head.end() - 1
            arguments = text[start : json.JSONDecoder().raw_decode(text, start)[1]]
        encoded = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self._emit(name, encoded)
        return True

    def _emit(self, name: str | None, arguments: str) -> None:
        self.calls += name is not None
        if self.calls > 1 and not self._parallel:
            return
        if name is None and self._pieces:
            self._pieces[-1][2].append(arguments)
        else:
            self._pieces.append((self.calls - 1, name, [arguments]))


def _start_of_partial_tag(text: str) -> int:
    """`len(text)` if its end cannot begin a tag."""
    start = text.rfind("<", -len(OPEN_TAG))
    return start if start >= 0 and OPEN_TAG.startswith(text[start:]) else len(text)
