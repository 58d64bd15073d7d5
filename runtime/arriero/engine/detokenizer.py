"""Turns tokens into text as they come, and stops at stop strings."""

import codecs
from collections.abc import Sequence

from arriero.model.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Works on each token's bytes, so it needs no context and never splits a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = _Utf8Decoder(errors="replace")

    def push(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        if token in self._tokenizer.special_ids:
            return piece.decode(errors="replace")
        return self._decoder.decode(piece)


class StopMatcher:
    """Passes text through, holding back whatever may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The one that is complete first wins, however the text was cut into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min(partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def push_special(self, text: str) -> None:
        """A special token is never shown, but clients do name them as stop strings."""
        self.stopped = self.stopped or text in self._stops

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_match(text: str, marker: str) -> int:
    """Where the longest end of `text` that begins `marker` starts; `len(text)` if none does."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
