"""Turns the parts of a reply into output items, and into the events that build them."""

from collections.abc import Iterator, Sequence

import pydantic_core

from arriero.api.chat import Reply
from arriero.api.openai.common import Json, logprob_entry
from arriero.api.openai.responses.items import sealed
from arriero.api.openai.responses.schema import ResponseBody
from arriero.chat.parts import Content, Part, Thought, ToolCallDelta
from arriero.engine.request import Token, Update
from arriero.model.tokenizer.base import Tokenizer

Event = tuple[str, Json]
"""A type without its "response.", and the fields."""


class _Draft:
    """An item that is being written."""

    def __init__(self, id: str, index: int) -> None:
        self._id = id
        self._place: Json = {"item_id": id, "output_index": index}
        self.pieces: list[str] = []

    def start(self) -> tuple[Json, list[Event]]:
        """The empty item, and the events that follow its announcement."""
        raise NotImplementedError

    def delta(self, text: str, tokens: Sequence[Token]) -> Event:
        raise NotImplementedError

    def end(self, text: str, status: str) -> tuple[Json, list[Event]]:
        """The finished item, and the events that come before it."""
        raise NotImplementedError


class _Reasoning(_Draft):
    """Most clients show and replay only the summary, and the rest read the finished content.

    Only the summary is streamed, as a client that knows both kinds of delta would double the text.
    """

    def __init__(self, id: str, index: int, seal: bool) -> None:
        super().__init__(id, index)
        self._place["summary_index"] = 0
        self._seal = seal

    def start(self) -> tuple[Json, list[Event]]:
        part = self._place | {"part": {"type": "summary_text", "text": ""}}
        item = {"id": self._id, "type": "reasoning", "summary": []}
        return item, [("reasoning_summary_part.added", part)]

    def delta(self, text: str, tokens: Sequence[Token]) -> Event:
        return "reasoning_summary_text.delta", self._place | {"delta": text}

    def end(self, text: str, status: str) -> tuple[Json, list[Event]]:
        part = {"type": "summary_text", "text": text}
        item: Json = {"id": self._id, "type": "reasoning", "status": status, "summary": [part]}
        item["content"] = [{"type": "reasoning_text", "text": text}]
        if self._seal:
            item["encrypted_content"] = sealed(text)
        return item, [
            ("reasoning_summary_text.done", self._place | {"text": text}),
            ("reasoning_summary_part.done", self._place | {"part": part}),
        ]


class _Message(_Draft):
    def __init__(self, id: str, index: int, tokenizer: Tokenizer) -> None:
        super().__init__(id, index)
        self._place["content_index"] = 0
        self._tokenizer = tokenizer
        self._tokens: list[Token] = []  # They are far smaller than their entries.

    def start(self) -> tuple[Json, list[Event]]:
        part = self._place | {"part": self._part("")}
        return self._item("in_progress", []), [("content_part.added", part)]

    def delta(self, text: str, tokens: Sequence[Token]) -> Event:
        self._tokens += tokens
        return "output_text.delta", self._place | {"delta": text, "logprobs": self._scores(tokens)}

    def end(self, text: str, status: str) -> tuple[Json, list[Event]]:
        part = self._part(text)
        return self._item(status, [part]), [
            ("output_text.done", self._place | {"text": text, "logprobs": part["logprobs"]}),
            ("content_part.done", self._place | {"part": part}),
        ]

    def _part(self, text: str) -> Json:
        logprobs = self._scores(self._tokens)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _scores(self, tokens: Sequence[Token]) -> list[Json]:
        """Empty if some tokens were replayed, and so not scored: a partial list would mislead."""
        if any(token.logprob is None for token in tokens):
            return []
        return [logprob_entry(self._tokenizer, token) for token in tokens]

    def _item(self, status: str, content: list[Json]) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant"}
        return head | {"status": status, "content": content}


class _Call(_Draft):
    def __init__(self, id: str, index: int, call_id: str, name: str) -> None:
        super().__init__(id, index)
        self._head: Json = {"id": id, "type": "function_call", "call_id": call_id, "name": name}

    def start(self) -> tuple[Json, list[Event]]:
        return self._head | {"arguments": "", "status": "in_progress"}, []

    def delta(self, text: str, tokens: Sequence[Token]) -> Event:
        return "function_call_arguments.delta", self._place | {"delta": text}

    def end(self, text: str, status: str) -> tuple[Json, list[Event]]:
        if status == "incomplete" and _is_json(text):  # The limit has cut what followed it.
            status = "completed"
        done = self._place | {"name": self._head["name"], "arguments": text}
        item = self._head | {"arguments": text, "status": status}
        return item, [("function_call_arguments.done", done)]


def _is_json(text: str) -> bool:
    try:
        pydantic_core.from_json(text)
    except ValueError:
        return False
    return True


class Output:
    """There is one delta for each part, so a resumed stream counts its events alike."""

    def __init__(self, tokenizer: Tokenizer, body: ResponseBody, reply: Reply) -> None:
        self.items: list[Json] = []
        """The finished items."""
        self.status = "in_progress"
        self._tokenizer = tokenizer
        self._body = body
        self._reply = reply
        self._draft: _Draft | None = None
        self._unreported: list[Token] = []  # Those since the last part, if logprobs are wanted.

    def write(self, update: Update) -> Iterator[Event]:
        for piece in _by_token(update) if self._body.logprobs else [update]:
            if self._body.logprobs:
                self._unreported += [token for token in piece.tokens if not token.special]
            for part in self._reply.read(piece):
                yield from self._add(part)
        if update.finish is None:
            return
        self.status = "incomplete" if update.finish.reason == "length" else "completed"
        yield from self._close("incomplete" if self._reply.has_cut_call else self.status)
        if self.status == "completed" and all(item["type"] == "reasoning" for item in self.items):
            yield from self._open(Content(""))  # Clients expect an answer, if only an empty one.
            yield from self._close(self.status)

    def _add(self, part: Part) -> Iterator[Event]:
        text = part.arguments if isinstance(part, ToolCallDelta) else part.text
        tokens, self._unreported = self._unreported, []
        if isinstance(part, ToolCallDelta):
            continues = part.name is None
        else:
            continues = isinstance(self._draft, _Message if type(part) is Content else _Reasoning)
        if not continues:
            yield from self._close("completed")
            yield from self._open(part)
            tokens = _without_markup(tokens, text)
        if text and self._draft:
            self._draft.pieces.append(text)
            yield self._draft.delta(text, tokens)

    def _open(self, part: Part) -> Iterator[Event]:
        index, item_id = len(self.items), self._reply.item_id
        if isinstance(part, Thought):
            self._draft = _Reasoning(item_id("rs_", index), index, self._body.seals_thoughts)
        elif isinstance(part, Content):
            self._draft = _Message(item_id("msg_", index), index, self._tokenizer)
        else:
            call_id = item_id("call_", part.index)
            self._draft = _Call(item_id("fc_", index), index, call_id, part.name or "")
        item, events = self._draft.start()
        yield "output_item.added", {"output_index": index, "item": item}
        yield from events

    def _close(self, status: str) -> Iterator[Event]:
        if draft := self._draft:
            item, events = draft.end("".join(draft.pieces), status)
            yield from events
            yield "output_item.done", {"output_index": len(self.items), "item": item}
            self.items.append(item)
            self._draft = None


def _by_token(update: Update) -> Iterator[Update]:
    """Splits an update, to learn which tokens each part comes from."""
    earlier = update.tokens[:-1]
    for token in earlier:
        yield Update(update.index, [token], token.released)
    released = sum(len(token.released) for token in earlier)
    yield Update(update.index, update.tokens[-1:], update.text[released:], finish=update.finish)


def _without_markup(tokens: list[Token], text: str) -> list[Token]:
    """Drops the tokens that come before an item's first `text`, such as the end of thoughts."""
    tail = ""
    for start in reversed(range(len(tokens))):
        tail = tokens[start].text + tail
        # A token without text is the start of the next one's character.
        if text in tail and (start == 0 or tokens[start - 1].text):
            return tokens[start:]
    return tokens
