"""A prompt that several sequences continue, kept once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import overload

from arriero.engine.prefix_index import PrefixKey

_WORTH_SHARING_TOKENS = 1024  # A shorter prompt is copied, as a plain list is quicker to read.


class SharedPromptTokens(Sequence[int]):
    """A borrowed prompt, and one sequence's output. It reads as the list of both."""

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        self._output: list[int] = []

    def append(self, token: int) -> None:
        self._output.append(token)

    def __len__(self) -> int:
        return len(self._prompt) + len(self._output)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(self._prompt, self._output)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        place, split = range(len(self))[index], len(self._prompt)
        if isinstance(place, int):
            return self._prompt[place] if place < split else self._output[place - split]
        if place.step != 1:
            return list(self)[index]
        start, stop = place.start, place.stop
        return self._prompt[start:stop] + self._output[max(0, start - split) : max(0, stop - split)]


class Prompt:
    def __init__(self, tokens: list[int], namespace: str = "", sequences: int = 1) -> None:
        self.key = PrefixKey(namespace).plus(tokens)
        self._tokens = tokens
        self._shared = sequences > 1 and len(tokens) >= _WORTH_SHARING_TOKENS

    def history(self) -> list[int] | SharedPromptTokens:
        """For one sequence to append to."""
        return SharedPromptTokens(self._tokens) if self._shared else list(self._tokens)
