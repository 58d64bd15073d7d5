"""Tokenizes texts and pairs for a pooling model.

The special tokens and the truncation are applied here. In the tokenizers library truncation is a
setting of the whole tokenizer, which requests on several threads could not share.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import tokenizers

from arriero.errors import ModelError
from arriero.model.pooling.config import Encoding, Pair
from arriero.model.pooling.splitters import FastSplitter, Splitter


@dataclass(frozen=True)
class Frame:
    """The special tokens around a text, or around and between a pair."""

    start: list[int] = field(default_factory=list)
    middle: list[int] = field(default_factory=list)
    end: list[int] = field(default_factory=list)
    second_type_from: int | None = None
    """Where in `middle` token type 1 starts. None if the model is given no types."""

    def __len__(self) -> int:
        return len(self.start) + len(self.middle) + len(self.end)


@dataclass(frozen=True)
class FramingTokenizer:
    """A `PoolingTokenizer`."""

    size: int
    splitter: Splitter
    single: Frame
    pair: Frame
    include_prompt: bool = True
    padding: int | None = None
    """A token that is dropped from the end of a pair, as a decoder scores the last other one."""

    def encode(
        self,
        inputs: Sequence[str] | Sequence[Pair],
        prompt: str = "",
        truncate_to: int | None = None,
        keep: Literal["start", "end"] = "start",
    ) -> list[Encoding]:
        texts = [prompt + each for each in inputs if isinstance(each, str)]
        if pairs := [each for each in inputs if not isinstance(each, str)]:
            return self._pairs(pairs, prompt, truncate_to, keep)
        start, end = self.single.start, self.single.end
        room = _room(truncate_to, self.single)
        prompt_end = self._prompt_end(prompt) if prompt and not self.include_prompt else 0
        encodings = []
        for tokens in self.splitter.split(texts):
            kept = tokens if room is None else _cut(tokens, room, keep)
            lost = len(tokens) - len(kept) if keep == "end" else 0
            unpooled = prompt_end and max(len(start), prompt_end - lost)
            encodings.append(Encoding([*start, *kept, *end], None, unpooled))
        return encodings

    def split(self, text: str) -> list[int]:
        return self.splitter.split([text])[0]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        start, end = ([(0, 0)] * len(each) for each in (self.single.start, self.single.end))
        return [*start, *self.splitter.offsets(text), *end]

    def decode(self, tokens: list[int]) -> str:
        return self.splitter.decode(tokens)

    def spelling(self, token: int) -> str:
        return self.splitter.spelling(token)

    def _pairs(
        self, pairs: list[Pair], prompt: str, limit: int | None, keep: Literal["start", "end"]
    ) -> list[Encoding]:
        frame, room = self.pair, _room(limit, self.pair)
        documents = self.splitter.split([document for _, document in pairs])
        encodings = []
        for (query, _), second in zip(pairs, documents, strict=True):
            first = self.split(prompt + query) if isinstance(query, str) else query
            if room is not None and len(first) + len(second) > room:
                share = _first_share(len(first), len(second), room)
                first, second = _cut(first, share, keep), _cut(second, room - share, keep)
            tokens = [*frame.start, *first, *frame.middle, *second, *frame.end]
            while len(tokens) > 1 and tokens[-1] == self.padding:
                tokens.pop()
            boundary = frame.second_type_from
            segment = None if boundary is None else len(frame.start) + len(first) + boundary
            encodings.append(Encoding(tokens, segment))
        return encodings

    def _prompt_end(self, prompt: str) -> int:
        """As sentence-transformers counts: the prompt alone, less one special token at its end."""
        tokens = [*self.single.start, *self.split(prompt), *self.single.end]
        return len(tokens) - any(token in self.splitter.special_ids for token in tokens[-1:])


def _room(limit: int | None, frame: Frame) -> int | None:
    return None if limit is None else max(0, limit - len(frame))


def _cut(tokens: list[int], count: int, keep: Literal["start", "end"]) -> list[int]:
    return tokens[:count] if keep == "start" else tokens[max(0, len(tokens) - count) :]


def _first_share(first: int, second: int, room: int) -> int:
    """The tokenizers library's longest_first. The longer side gets an odd token, or the second."""
    shorter = min(first, second, room // 2)
    return shorter if first <= second else room - shorter


def from_fast(fast: tokenizers.Tokenizer, size: int, token_types: bool) -> FramingTokenizer:
    """Learns the frames from the tokenizer's post-processor, whatever its kind."""
    splitter = FastSplitter(fast)
    single, pair = _frame(fast.encode("a"), False), _frame(fast.encode("a", "a"), token_types)
    return FramingTokenizer(size, splitter, single, pair)


def _frame(sample: tokenizers.Encoding, token_types: bool) -> Frame:
    ids, types = sample.ids, sample.type_ids
    places = [[at for at, each in enumerate(sample.sequence_ids) if each == n] for n in (0, 1)]
    first, second = places[0], places[1] or places[0]
    if not first or second[0] < first[0]:
        raise ModelError("The model's tokenizer drops or reorders its inputs; replace it.")
    start, middle, end = ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :]
    if not (token_types and any(types)):
        return Frame(start, middle, end)
    zeros = types.count(0)
    if types != [0] * zeros + [1] * (len(types) - zeros) or not first[-1] < zeros <= second[0]:
        raise ModelError(
            "The model's tokenizer gives a pair token types other than 0 and then 1, which is "
            "not supported; use another model."
        )
    return Frame(start, middle, end, zeros - first[-1] - 1)
