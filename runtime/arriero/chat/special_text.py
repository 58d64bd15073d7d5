"""Keeps users' text from becoming special tokens, such as one that opens a system turn.

A random mark goes into each such token's text before rendering. The prompt is then cut at the
marks, and its pieces are tokenized apart. That works through any template and any tokenizer.
"""

import dataclasses
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from arriero.chat.markup import TAG
from arriero.chat.messages import Conversation, Message
from arriero.chat.tools import Tool
from arriero.errors import ChatTemplateError, RequestError
from arriero.model.tokenizer.base import Tokenizer

MAX_SPECIAL_TEXTS = 65_536  # In one request.
_MAX_LENGTH = 128  # Characters. A longer token is found by its start.
_DELETED_START = re.compile(r"""\b(?:replace|split)\(\s*["'](.)""")

T = TypeVar("T")


def single_token(tokenizer: Tokenizer, text: str) -> int | None:
    """The token that stands for all of `text` where it is written, if there is one."""
    tokens = tokenizer.vocabulary.encode(text)
    return next((token for token in tokens if tokenizer.piece(token) == text.encode()), None)


class SpecialText:
    def __init__(self, tokenizer: Tokenizer, template_sources: Iterable[str]) -> None:
        sources = list(template_sources)
        # Some models do not flag even the tokens that open their turns, so the template's count.
        tags = {tag for source in sources for tag in TAG.findall(source)}
        texts = {tag for tag in tags if single_token(tokenizer, tag) is not None}
        texts.update(tokenizer.decode([token]).strip() for token in tokenizer.special_ids)
        texts = {text[:_MAX_LENGTH] for text in texts if len(text) > 1}
        self._token = _start_of_any(texts)
        # A template that deletes "/think" would join "<|im_/thinkend|>" into a token.
        deleted = {first for source in sources for first in _DELETED_START.findall(source)}
        starts = {text[:end] for text in texts for end in range(1, len(text))} if deleted else ()
        broken = {start + first for start in starts for first in deleted}
        self._suspect = _start_of_any(texts | broken) if broken else self._token

    def as_text(self, text: str) -> list[str]:
        """Pieces that spell `text`, none of which holds a special token."""
        marker = _Marker(self._token)
        return marker.marked(text).split(marker.mark)

    def render(
        self,
        render: Callable[[Conversation, Sequence[Tool]], str],
        conversation: Conversation,
        tools: Sequence[Tool],
        assistant_may_write: tuple[str, ...],
    ) -> list[str]:
        """The prompt, in pieces whose special tokens are all the template's own."""
        marker = _Marker(self._suspect)

        def protected(message: Message) -> Message:
            if message.role != "assistant":
                return marker.marked(message)
            rest = marker.marked(dataclasses.replace(message, content=""))
            content = marker.marked(message.content, assistant_may_write)
            return dataclasses.replace(rest, content=content)

        conversation = dataclasses.replace(
            conversation,
            messages=[protected(message) for message in conversation.messages],
            template_variables=marker.marked(conversation.template_variables),
        )
        try:
            pieces = render(conversation, marker.marked(list(tools))).split(marker.mark)
        except ChatTemplateError as error:  # It may quote a message.
            raise ChatTemplateError(str(error).replace(marker.mark, ""), error.param) from None
        # A cut changes how text is tokenized, so there is one only where a token has come about.
        prompt, marks = "".join(pieces), itertools.accumulate(map(len, pieces[:-1]))
        cuts = [at for at in marks if self._token.match(prompt, at - 1)]
        return [prompt[start:end] for start, end in itertools.pairwise([0, *cuts, len(prompt)])]


class _Marker:
    def __init__(self, pattern: re.Pattern[str]) -> None:
        # Digits, which no filter of a template escapes or changes.
        self.mark = f"1{secrets.randbelow(10**20):020}2"
        self._pattern = pattern
        self._count = 0

    def marked(self, value: T, kept: tuple[str, ...] = ()) -> T:
        """Any JSON value or dataclass with its strings marked. It is copied only if one changes."""
        return cast(T, self._marked(value, kept))

    def _marked(self, value: Any, kept: tuple[str, ...]) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._after(found, kept), value)
        if isinstance(value, dict):
            old = [*value, *value.values()]
        elif isinstance(value, list | tuple):
            old = list(value)
        elif dataclasses.is_dataclass(value):
            old = [getattr(value, name) for name in value.__dataclass_fields__]
        else:
            return value
        new = [self._marked(item, kept) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(new[: len(value)], new[len(value) :], strict=True))
        return new if isinstance(value, list | tuple) else type(value)(*new)

    def _after(self, found: re.Match[str], kept: tuple[str, ...]) -> str:
        if found.string.startswith(kept, found.start()):
            return found[0]
        self._count += 1
        if self._count > MAX_SPECIAL_TEXTS:
            raise RequestError(
                f"The text spells special tokens over {MAX_SPECIAL_TEXTS} times; shorten it."
            )
        return found[0] + self.mark


def _start_of_any(texts: set[str]) -> re.Pattern[str]:
    return re.compile(f"(?={_any_of(sorted(texts))})." if texts else "(?!)")


def _any_of(texts: list[str]) -> str:
    """A pattern for any of the sorted texts. It is a trie, as a vocabulary may have thousands."""
    if "" in texts:
        return ""
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group])
        for first, group in itertools.groupby(texts, lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
