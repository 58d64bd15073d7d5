"""Turns a request's texts or ids into inputs, at a cost that follows the token limit."""

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from arriero.api.limits import MAX_POOLED_INPUTS
from arriero.api.pooling.errors import (
    InputTooLongError,
    NoInputsError,
    PoolingRequestError,
    TooManyInputsError,
)
from arriero.api.prompts import (
    CHARACTERS_PER_CALL,
    MAX_WORD_CHARACTERS,
    SLICE_CHARACTERS,
    TOKENS_PER_CUT,
    TextExecutor,
)
from arriero.api.request_memory import RequestMemory
from arriero.model.pooling.config import Encoding, PoolingTokenizer

Keep = Literal["start", "end"]

_LANGCHAIN_ADVICE = "LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False for that"
_MOST_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class InputOptions:
    field: str
    """The request's name for its inputs."""
    how_to_truncate: str
    """The remedy for a long input, in the request's terms."""
    prompt: str = ""
    truncate_to: int | None = None
    keep: Keep = "start"
    names_prompt: bool = False
    """False if `prompt` is the model's default."""


@dataclass(frozen=True)
class Frame:
    """The tokens that go around any text: special ones, and in a pair the query's."""

    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, empty: Encoding, filled: Encoding) -> "Frame":
        """From the same input with no text and with some."""
        pairs = enumerate(zip(empty.tokens, filled.tokens, strict=False))
        split = next((at for at, (one, other) in pairs if one != other), len(empty.tokens))
        return cls(empty.tokens[:split], empty.tokens[split:])

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)

    def surrounds(self, tokens: list[int]) -> bool:
        return len(tokens) >= self.size and self.around(self.inside(tokens)) == tokens

    def inside(self, tokens: list[int]) -> list[int]:
        return tokens[len(self.before) : len(tokens) - len(self.after)]

    def around(self, tokens: list[int]) -> list[int]:
        return self.before + tokens + self.after


class InputEncoder:
    """Each method charges the request's memory for the tokens that it returns."""

    def __init__(self, tokenizer: PoolingTokenizer, max_input_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._limit = max_input_tokens
        self.executor = TextExecutor()
        self.frame = Frame.of(*tokenizer.encode(["", "a"]))

    async def texts(
        self,
        texts: Sequence[str],
        options: InputOptions,
        memory: RequestMemory,
        query: str | None = None,
    ) -> list[Encoding]:
        """With a query, each input is a pair."""
        limit, inputs = options.truncate_to or self._limit, list[Encoding]()
        first, is_query_cut = (None, False) if query is None else await self._query(query, options)
        async for encoding, is_cut in self._encoded(texts, first, limit, options):
            _check_length(encoding, len(inputs), limit, options, is_cut or is_query_cut)
            memory.reserve_tokens(len(encoding.tokens))
            inputs.append(encoding)
        return inputs

    async def passages(
        self,
        texts: Sequence[str],
        options: InputOptions,
        memory: RequestMemory,
        query: str,
        most_tokens: int | None,
        most_chunks: int,
    ) -> list[list[Encoding]]:
        """For each text, pairs of the whole query and successive chunks of the text's start."""
        limit = options.truncate_to or self._limit
        first, _ = await self._query(query, options)
        frame = Frame.of(*self._tokenizer.encode([(first, ""), (first, "a")]))
        if (room := limit - frame.size) < 1:
            raise InputTooLongError(
                f"The query is too long: at least {frame.size} tokens leave no room for a document "
                f"within the {limit} maximum; shorten it.",
                "query",
            )
        most = min(room * most_chunks, most_tokens or room * most_chunks)
        uncut, documents = replace(options, truncate_to=None, keep="start"), []
        async for encoding, _ in self._encoded(texts, first, most, uncut):
            tokens = frame.inside(encoding.tokens)[:most]
            starts = range(0, len(tokens) or 1, room)
            memory.reserve_tokens(len(tokens) + frame.size * len(starts))
            chunks = [frame.around(tokens[start : start + room]) for start in starts]
            documents.append([replace(encoding, tokens=chunk) for chunk in chunks])
        return documents

    def ids(
        self, lists: Sequence[list[int]], options: InputOptions, add_special: bool | None
    ) -> list[Encoding]:
        """The body's estimate covers these. If `add_special` is None, none may be missing."""
        limit, frame, size = options.truncate_to or self._limit, self.frame, self._tokenizer.size
        inputs = []
        for index, tokens in enumerate(lists):
            name = f"{options.field}.{index}"
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                raise PoolingRequestError(
                    f"Input {index} has ids outside this model's, 0 to {size - 1}, so they are "
                    f"another tokenizer's; send texts ({_LANGCHAIN_ADVICE}).",
                    name,
                )
            if add_special and not frame.surrounds(tokens):
                tokens = frame.around(tokens)
            is_framed = frame.surrounds(tokens)
            if options.truncate_to:
                tokens = _cut(tokens, limit, options.keep, frame if is_framed else Frame([], []))
            _check_length(Encoding(tokens), index, limit, options)
            # Another tokenizer's ids may well be in range, and would be embedded as nonsense.
            if add_special is None and not is_framed:
                raise PoolingRequestError(
                    f"Input {index} lacks this model's special tokens, so its ids may be another "
                    f"tokenizer's; send texts ({_LANGCHAIN_ADVICE}), or set add_special_tokens to "
                    "true or false if the ids are right.",
                    name,
                )
            inputs.append(Encoding(tokens))
        return inputs

    async def clip(self, text: str, tokens: int, keep: Keep, name: str) -> str:
        """The text, or a part of it with more than `tokens` tokens.

        Tokenizing takes up to 500 times a text's size in memory, so a long one is not read whole.
        """
        size = SLICE_CHARACTERS
        most = max(MAX_WORD_CHARACTERS, _MOST_CHARACTERS_PER_TOKEN * self._limit)
        while len(text) > size:
            part = text[:size] if keep == "start" else text[-size:]
            [encoding] = await self.executor.run(size, partial(self._tokenizer.encode, [part]))
            if len(encoding.tokens) > tokens + TOKENS_PER_CUT:
                return part
            if size == most:
                message = f"The text of {name} is too long: over {most} characters; shorten it."
                raise InputTooLongError(message, name)
            size = min(2 * size, most)
        return text

    async def _query(self, query: str, options: InputOptions) -> tuple[list[int], bool]:
        """Its tokens, found once for all its pairs, and whether only a part of it was read."""
        part = await self.clip(query, options.truncate_to or self._limit, options.keep, "query")
        split = partial(self._tokenizer.split, options.prompt + part)
        return await self.executor.run(len(part), split), len(part) < len(query)

    async def _encoded(
        self, texts: Sequence[str], query: list[int] | None, needed: int, options: InputOptions
    ) -> AsyncIterator[tuple[Encoding, bool]]:
        """Each input, and whether its text was read only as far as its `needed` tokens."""
        parts = [
            await self.clip(text, needed, options.keep, f"{options.field}.{index}")
            for index, text in enumerate(texts)
        ]
        extra = len(query or ()) + len(options.prompt) + CHARACTERS_PER_CALL
        for start, end, characters in _batches([len(part) + extra for part in parts]):
            some = parts[start:end]
            batch = some if query is None else [(query, part) for part in some]
            encode = partial(
                self._tokenizer.encode, batch, options.prompt, options.truncate_to, options.keep
            )
            for index, encoding in enumerate(await self.executor.run(characters, encode), start):
                yield encoding, len(parts[index]) < len(texts[index])


def check_count(inputs: Sequence[object], field: str) -> None:
    if not inputs:
        raise NoInputsError(f"{field} is empty; give at least one.", field)
    if len(inputs) > MAX_POOLED_INPUTS:
        raise TooManyInputsError(
            f"{field} has {len(inputs)} items; send at most {MAX_POOLED_INPUTS} at a time.", field
        )


def _batches(sizes: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each batch's start, end and size. Other requests are tokenized between two batches."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > SLICE_CHARACTERS:
            yield start, index, total
            start, total = index, 0
        total += size
    yield start, len(sizes), total


def _cut(tokens: list[int], limit: int, keep: Keep, frame: Frame) -> list[int]:
    inside, room = frame.inside(tokens), max(1, limit - frame.size)
    return frame.around(inside[:room] if keep == "start" else inside[-room:])


def _check_length(
    encoding: Encoding, index: int, limit: int, options: InputOptions, is_part: bool = False
) -> None:
    length, name = len(encoding.tokens), f"{options.field}.{index}"
    if not length:
        raise NoInputsError(f"Input {index} has no tokens; give it some text.", name)
    if length > limit:
        remedy = "allow more tokens" if options.truncate_to else options.how_to_truncate
        raise InputTooLongError(
            f"Input {index} is too long: {'at least ' * is_part}{length} tokens > {limit} "
            f"maximum; shorten it, or {remedy}.",
            name,
        )
