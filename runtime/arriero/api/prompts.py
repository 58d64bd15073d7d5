"""Tokenizes requests' texts, at a cost that follows the token limit and not the size of a body."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from arriero.errors import PromptTooLongError, RequestError
from arriero.model.text.tokenizer import Tokenizer

MAX_WORD_CHARACTERS = 256 * 1024  # Where `truncate` must cut.

_INLINE_CHARACTERS = 2000  # Tokenizing this much is quicker than handing it to a thread.
_SLICE_CHARACTERS = 32 * 1024
_COUNTED_EXCESS = 32 * 1024  # A text within this many tokens of its limit is counted exactly.
_TOKENS_PER_CUT = 64  # Far more than a cut in mid-word adds.
_TO_LAST_BREAK = re.compile(r".*(?:\w(?=\W)|\S(?=\s))", re.DOTALL)

T = TypeVar("T")


class FarTooLongError(PromptTooLongError):
    """Counting stopped early, so `tokens` is a lower bound."""

    def __str__(self) -> str:
        return (
            f"The prompt has at least {self.tokens} tokens and this server takes at most "
            f"{self.limit}; shorten it."
        )


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # One long text at a time: tokenizing takes some 250 times the text's size in memory.
        self._long_texts = ThreadPoolExecutor(1, "tokenizer")

    async def run(self, text: str, work: Callable[[], T]) -> T:
        """Does `work`, which tokenizes `text`, on the thread that suits its length."""
        if len(text) <= _INLINE_CHARACTERS:
            return work()
        executor = self._long_texts if len(text) > _SLICE_CHARACTERS else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    def encode(self, text: str, limit: int, add_bos: bool = True, keep_last: int = 0) -> list[int]:
        """The ids that `Tokenizer.encode` gives, unless there are more than `limit`."""
        if 0 < keep_last <= limit:
            tokens = self._ends(text, keep_last)
        else:
            self._refuse_early(text, limit)
            tokens = self._tokenizer.vocabulary.encode(text)
        tokens = self._tokenizer.as_prompt(tokens, add_bos=add_bos, keep_last=keep_last)
        if len(tokens) > limit:
            raise PromptTooLongError(len(tokens), limit)
        return tokens

    def _refuse_early(self, text: str, limit: int) -> None:
        encode, count = self._tokenizer.vocabulary.encode, 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            count += len(encode(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_PER_CUT
            if count > limit + _COUNTED_EXCESS:
                raise FarTooLongError(count, limit)

    def _ends(self, text: str, count: int) -> list[int]:
        """The text's tokens, less any number between the first and the last `count`."""
        encode = self._tokenizer.vocabulary.encode
        size = max(_SLICE_CHARACTERS, 6 * count)
        previous: list[int] = []
        # A cut changes the tokens after it, so a tail is trusted once a longer one ends alike.
        while len(text) > 2 * size and (start := _break_before(text, len(text) - size)):
            tail = encode(text[start:])[-count:]
            if len(tail) == count and tail == previous:
                return encode(text[:_INLINE_CHARACTERS])[:1] + tail  # The first may be a BOS.
            previous, size = tail, (len(text) - start) * 3 // 2
        return encode(text)


def _break_before(text: str, position: int) -> int:
    """Where a word ends, or 0. In a run such as 000000, every token depends on where it began."""
    earliest = max(0, position - MAX_WORD_CHARACTERS)
    if found := _TO_LAST_BREAK.match(text, earliest, position):
        return found.end()
    if earliest:
        raise RequestError(
            f"The prompt cannot be truncated, as over {MAX_WORD_CHARACTERS} characters in a row "
            "have no word break; shorten it.",
            "truncate",
        )
    return 0
