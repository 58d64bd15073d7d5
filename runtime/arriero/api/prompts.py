"""Tokenizes requests' texts, at a cost that follows the token limit and not the size of a body."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from arriero.api.executor import SerialExecutor
from arriero.api.request_memory import current_request_memory
from arriero.errors import PromptTooLongError, RequestError
from arriero.model.tokenizer.base import Tokenizer

MAX_WORD_CHARACTERS = 256 * 1024  # A run with no word break must be tokenized whole.

_INLINE_CHARACTERS = 2000  # Tokenizing this much is quicker than handing it to a thread.
CHARACTERS_PER_CALL = 32  # A call of the tokenizer costs as much as this many.
SLICE_CHARACTERS = 32 * 1024
_COUNTED_EXCESS = 32 * 1024  # A text within this many tokens of its limit is counted exactly.
TOKENS_PER_CUT = 64  # Far more than a cut in mid-word adds.
_CONTEXT_CHARACTERS = 256  # Around a cut, so that the tokenizer sees no start or end there.
_BREAK = re.compile(r"\w(?=\W)|\S(?=\s)")
_TO_LAST_BREAK = re.compile(r".*(?:\w(?=\W)|\S(?=\s))", re.DOTALL)

T = TypeVar("T")


class PromptOverflowError(PromptTooLongError):
    """Counting stopped early, so `tokens` is a lower bound."""

    def __str__(self) -> str:
        return self.wording.format(f"at least {self.tokens}", self.limit)


class TextExecutor:
    """Runs a tokenizer's work where its size suits: a short text never waits for a long one."""

    def __init__(self) -> None:
        self._medium_texts = SerialExecutor("short-tokenizer")
        self._long_texts = SerialExecutor("tokenizer")

    async def run(self, characters: int, work: Callable[[], T]) -> T:
        if characters <= _INLINE_CHARACTERS:
            return work()
        executor = self._long_texts if characters > SLICE_CHARACTERS else self._medium_texts
        return await executor.run(work)


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_input_tokens: int) -> None:
        self._max_input_tokens = max_input_tokens
        self._tokenizer = tokenizer
        self._executor = TextExecutor()

    async def encode_prompt(self, text: str, add_bos: bool = True, keep_last: int = 0) -> list[int]:
        """Tokenizes without blocking the event loop, and charges the request's memory for it."""
        work = partial(self.encode, text, self._max_input_tokens, add_bos, keep_last)
        return _charged(await self.run(text, work))

    async def encode_pieces(
        self, pieces: Sequence[str], limit: int | None = None, add_bos: bool = True
    ) -> list[int]:
        """Like `encode_prompt` for the joined pieces, except that no token spans two of them."""
        work = partial(self._encode_pieces, pieces, limit or self._max_input_tokens, add_bos)
        size = sum(map(len, pieces)) + CHARACTERS_PER_CALL * len(pieces)
        return _charged(await self._executor.run(size, work))

    async def run(self, text: str, work: Callable[[], T]) -> T:
        """Runs `work`, which tokenizes `text`, on the thread that suits its length."""
        return await self._executor.run(len(text), work)

    def _encode_pieces(self, pieces: Sequence[str], limit: int, add_bos: bool) -> list[int]:
        if len(pieces) == 1:
            return self.encode(pieces[0], limit, add_bos)
        # SentencePiece puts a space before a text, but not after a line break.
        line_break = len(self._tokenizer.vocabulary.encode("\n"))
        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            if len(tokens) > limit + _COUNTED_EXCESS:
                raise PromptOverflowError(len(tokens), limit)
            self._reject_early(piece, limit)
            tokens += (
                self._encode_all(f"\n{piece}")[line_break:] if index else self._encode_all(piece)
            )
        return self._as_prompt(tokens, limit, add_bos, 0)

    def encode(self, text: str, limit: int, add_bos: bool = True, keep_last: int = 0) -> list[int]:
        """Returns the same ids as `Tokenizer.encode`, or raises if there are more than `limit`."""
        if 0 < keep_last <= limit:
            tokens = self._encode_tail(text, keep_last)
        else:
            self._reject_early(text, limit)
            tokens = self._encode_all(text)
        return self._as_prompt(tokens, limit, add_bos, keep_last)

    def _as_prompt(self, tokens: list[int], limit: int, add_bos: bool, keep_last: int) -> list[int]:
        tokens = self._tokenizer.as_prompt(tokens, add_bos=add_bos, keep_last=keep_last)
        if len(tokens) > limit:
            raise PromptTooLongError(len(tokens), limit)
        return tokens

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Returns each token's span in UTF-8 bytes, as `Vocabulary.offsets` does."""
        spans: list[tuple[int, int]] = []
        position = shift = 0
        for start, end, overlap in self._parts(text):
            position, shift = start, shift + len(text[position:start].encode())
            found = self._tokenizer.vocabulary.offsets(text[start:end])[overlap:]
            spans += [(first + shift, last + shift) for first, last in found]
        return spans

    def _encode_all(self, text: str) -> list[int]:
        tokens: list[int] = []
        for start, end, overlap in self._parts(text):
            tokens += self._tokenizer.vocabulary.encode(text[start:end])[overlap:]
        return tokens

    def _parts(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yields each part's start and end, and how many of its tokens overlap the previous part.

        Tokenizing takes up to 500 times a text's size in memory, so a long one goes in parts.
        """
        start = overlap = 0
        while cut := self._cut_after(text, start + SLICE_CHARACTERS):
            yield start, cut[0], overlap
            start, overlap = cut[0] - _CONTEXT_CHARACTERS, cut[1]
        yield start, len(text), overlap

    def _cut_after(self, text: str, position: int) -> tuple[int, int] | None:
        """Finds a word end that no token spans. Returns it and its left context's token count."""
        encode, furthest = self._tokenizer.vocabulary.encode, position + MAX_WORD_CHARACTERS
        for stride in itertools.count():  # A growing stride bounds the search when there is none.
            if not (found := _BREAK.search(text, position + stride, furthest + 1)):
                break
            position = found.end()
            start = position - _CONTEXT_CHARACTERS
            before = encode(text[start:position])
            if encode(text[start : position + _CONTEXT_CHARACTERS])[: len(before)] == before:
                return position, len(before)
        if len(text) > furthest:
            raise _no_word_break("prompt")
        return None

    def _reject_early(self, text: str, limit: int) -> None:
        encode, count = self._tokenizer.vocabulary.encode, 0
        for end in range(SLICE_CHARACTERS, len(text), SLICE_CHARACTERS):
            count += len(encode(text[end - SLICE_CHARACTERS : end])) - TOKENS_PER_CUT
            if count > limit + _COUNTED_EXCESS:
                raise PromptOverflowError(count, limit)

    def _encode_tail(self, text: str, count: int) -> list[int]:
        """Returns at least the first token and the last `count`, skipping the middle if it can."""
        encode = self._tokenizer.vocabulary.encode
        size = max(SLICE_CHARACTERS, 6 * count)
        previous: list[int] = []
        # A cut changes the tokens after it, so a tail is trusted once a longer one ends alike.
        while len(text) > 2 * size and (start := _break_before(text, len(text) - size)):
            tail = self._encode_all(text[start:])[-count:]
            if len(tail) == count and tail == previous:
                return encode(text[:_INLINE_CHARACTERS])[:1] + tail  # The first may be a BOS.
            previous, size = tail, (len(text) - start) * 3 // 2
        return self._encode_all(text)


def _charged(tokens: list[int]) -> list[int]:
    if memory := current_request_memory.get():
        memory.reserve_tokens(len(tokens))
    return tokens


def _break_before(text: str, position: int) -> int:
    """Finds the last word end, or 0. A cut inside a run such as 000000 would shift its tokens."""
    earliest = max(0, position - MAX_WORD_CHARACTERS)
    if found := _TO_LAST_BREAK.match(text, earliest, position):
        return found.end()
    if earliest:
        raise _no_word_break("truncate")
    return 0


def _no_word_break(param: str) -> RequestError:
    return RequestError(
        f"Over {MAX_WORD_CHARACTERS} characters in a row have no word break; shorten the prompt.",
        param,
    )
