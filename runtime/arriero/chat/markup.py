"""Cuts a template's markup into pieces, so that comparing and matching never split a tag."""

import itertools
import re

SPACE = " \t\r\n"
SLOT = "\0"
"""Stands in markup for a call's id or number, which the model chooses."""

TAG = re.compile(r"<[^<>\s\0]{1,64}>|\[/?[A-Z][A-Z_ ]{2,62}\]")
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def pieces(markup: str) -> list[str]:
    """Tags, words and single characters."""
    return _PIECE.findall(markup)


def words(markup: str) -> list[str]:
    """The pieces that count: a model may put more or less space between them."""
    return [piece for piece in pieces(markup) if piece not in SPACE]


def common_prefix(first: str, second: str) -> str:
    return "".join(_shared(pieces(first), pieces(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared(pieces(first)[::-1], pieces(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
