"""Turns a reply's parts into content blocks, and into the events that stream them."""

from collections.abc import Iterator
from typing import Any

import pydantic_core

from arriero.api.anthropic.blocks import signature_carrying
from arriero.api.anthropic.schema import Thinking
from arriero.api.chat import Reply
from arriero.chat.parts import Part, Thought, ToolCallDelta, joined
from arriero.engine.request import Update

Json = dict[str, Any]


class ContentWriter:
    """A whole reply is `blocks` after the last update, so it cannot differ from a streamed one."""

    def __init__(self, reply: Reply, thinking: Thinking | None) -> None:
        self.blocks: list[Json] = []
        """Those that are complete."""
        self._reply = reply
        self._drops_thoughts = thinking is not None and thinking.type == "disabled"
        self._hides_thoughts = thinking is not None and thinking.display == "omitted"
        self._first: Part | None = None  # Of the open block.
        self._texts: list[str] = []

    def write(self, update: Update) -> list[Json]:
        events: list[Json] = []
        for part in joined(self._reply.read(update)):
            events += self._add(part)
        if update.finish:
            events += self._close()
        return events

    def _add(self, part: Part) -> Iterator[Json]:
        if isinstance(part, ToolCallDelta):
            text, opens = part.arguments, part.name is not None
        elif not part.text or (isinstance(part, Thought) and self._drops_thoughts):
            return
        else:
            text, opens = part.text, type(part) is not type(self._first)
        if opens:
            yield from self._close()
            self._first = part
            yield self._event("content_block_start", content_block=self._empty_block(part))
        self._texts.append(text)
        if isinstance(part, Thought):
            if not self._hides_thoughts:
                yield self._delta("thinking_delta", thinking=text)
        elif not isinstance(part, ToolCallDelta):
            yield self._delta("text_delta", text=text)

    def _close(self) -> Iterator[Json]:
        if not (first := self._first):
            return
        block, text = self._empty_block(first), "".join(self._texts)
        if isinstance(first, ToolCallDelta):
            # Arguments are held until here, as the SDKs crash on a delta that is not valid JSON.
            block["input"] = _tool_input(text)
            encoded = pydantic_core.to_json(block["input"], inf_nan_mode="null").decode()
            yield self._delta("input_json_delta", partial_json=encoded)
        elif isinstance(first, Thought):
            if self._hides_thoughts:
                block["signature"] = signature_carrying(text)
            else:  # Nothing checks it, but clients replay only the thoughts that have one.
                block |= {"thinking": text, "signature": self._reply.item_id("", len(self.blocks))}
            yield self._delta("signature_delta", signature=block["signature"])
        else:
            block["text"] = text
        yield self._event("content_block_stop")
        self.blocks.append(block)
        self._first, self._texts = None, []

    def _empty_block(self, part: Part) -> Json:
        if isinstance(part, ToolCallDelta):
            call_id = self._reply.item_id("toolu_", part.index)
            return {"type": "tool_use", "id": call_id, "name": part.name, "input": {}}
        if isinstance(part, Thought):
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("content_block_delta", delta={"type": kind, **fields})

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": kind, "index": len(self.blocks), **fields}


def _tool_input(arguments: str) -> Json:
    """Broken arguments are wrapped and not repaired, so that no tool runs on a part of them."""
    try:
        value = pydantic_core.from_json(arguments.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}
