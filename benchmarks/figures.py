"""Formats measurements as Markdown."""

import statistics
from collections.abc import Iterable, Sequence


def spread(values: Sequence[float], digits: int | None = None) -> str:
    """The median and the range."""
    if digits is None:
        digits = 1 if max(values) >= 2 else 2
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (heads, *rows))
    return "\n".join([first, "|---" * len(heads) + "|", *rest])
