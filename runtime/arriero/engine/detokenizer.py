"""Incremental detokenization, and the matching of stop strings."""

import codecs
from collections.abc import Sequence

from arriero.model.tokenizer.base import Tokenizer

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


class _Search:
    """Knuth-Morris-Pratt for one stop string, so that no character is read twice."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0
        # The failure function, by matched length. It is built lazily, as matches get longer.
        self._fallbacks = [0, 0]

    def push(self, text: str) -> int | None:
        """Returns the index in `text` just after the first complete match, if there is one."""
        stop, fallbacks = self.stop, self._fallbacks
        if not self.matched and stop[0] not in text:
            return None
        for end, character in enumerate(text, 1):
            self.matched = matched = self._after(self.matched, character)
            if matched == len(stop):
                return end
            if matched == len(fallbacks):
                fallbacks.append(self._after(fallbacks[-1], stop[matched - 1]))
        return None

    def _after(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._fallbacks[matched]
        return matched + (self.stop[matched] == character)


class StopMatcher:
    """Passes text through, holding back whatever may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._searches = [_Search(stop) for stop in self._stops]
        self._held = ""  # Shorter than the longest stop string.
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str) -> str:
        if not self._searches:
            return text
        found = [(end, -len(s.stop)) for s in self._searches if (end := s.push(text))]
        before, text = len(self._held), self._held + text
        if found:
            # The stop string that ends first wins, however the text was split into tokens.
            end, back = min(found)
            self.found = text[before + end + back : before + end]
            self.flush()
            return text[: before + end + back]
        safe = len(text) - max(search.matched for search in self._searches)
        self._held = text[safe:]
        return text[:safe]

    def push_special(self, text: str) -> None:
        """A special token is never shown, but clients do name them as stop strings."""
        if text in self._stops:
            self.found = text

    def flush(self) -> str:
        for search in self._searches:
            search.matched = 0
        held, self._held = self._held, ""
        return held
