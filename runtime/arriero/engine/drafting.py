"""Guesses the next tokens from the request's own text. A step verifies the guess."""

_NGRAM = 3


class Drafter:
    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # N-gram -> where it last went on.
        self._indexed = _NGRAM

    def draft(self, tokens: list[int], most: int) -> list[int]:
        """What followed the last time that the text ended as it does now."""
        for position in range(self._indexed, len(tokens)):
            self._follower[tuple(tokens[position - _NGRAM : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        start = self._follower.get(tuple(tokens[-_NGRAM:]))
        return [] if start is None else tokens[start : start + most]
