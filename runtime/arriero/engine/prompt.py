"""A request's prompt, which is stored once for all the sequences that continue it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import overload

from arriero.engine.prefix_index import PrefixKey

_MIN_SHARED_TOKENS = 1024  # A shorter prompt is copied, as a plain list is quicker to read.


class SharedPromptTokens(Sequence[int]):
    """A shared prompt followed by one sequence's own output, readable as a single list."""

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
        position, split = range(len(self))[index], len(self._prompt)
        if isinstance(position, int):
            return self._prompt[position] if position < split else self._output[position - split]
        if position.step != 1:
            return list(self)[index]
        start, stop = position.start, position.stop
        return self._prompt[start:stop] + self._output[max(0, start - split) : max(0, stop - split)]


class Prompt:
    def __init__(self, tokens: list[int], namespace: str = "", sequences: int = 1) -> None:
        self.key = PrefixKey(namespace).plus(tokens)
        self._tokens = tokens
        self._shared = sequences > 1 and len(tokens) >= _MIN_SHARED_TOKENS

    def new_token_list(self) -> list[int] | SharedPromptTokens:
        """The prompt's tokens, in a list that one sequence may append its output to."""
        return SharedPromptTokens(self._tokens) if self._shared else list(self._tokens)
