"""A step's tokens as arrays of a fixed shape."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from arriero.backends.contract import Capacity
from arriero.backends.paged.packing import Int32Buffer, Packing
from arriero.backends.paged.pages import Pages

TILE_TOKENS = 32  # Query tokens of one sequence that attention handles as a block.
ALL_SINGLE_TOKENS = 16  # In a bucket up to this size, attention uses no tiles.


class Span(NamedTuple):
    """One sequence's tokens in a step."""

    slot: int
    start: int
    tokens: Sequence[int]
    """Token ids. -1 - n is a placeholder for the token that the previous step sampled in row n."""
    outputs: Sequence[int]
    """The positions whose logits are needed."""


@dataclass(frozen=True, eq=False)  # Hashed by identity, as every step uses it as a cache key.
class Shapes:
    """Every size that a program is compiled for."""

    capacity: Capacity
    least_bucket: int = 1
    growth: int = 2
    """The ratio of each bucket's size to the one before."""

    @property
    def page_tokens(self) -> int:
        return self.capacity.page_tokens

    @property
    def pages(self) -> int:
        """The number of pages in each layer, including the scratch page."""
        return self.capacity.total_tokens // self.page_tokens + 1

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.capacity.sequence_tokens // self.capacity.page_tokens)

    @property
    def token_buckets(self) -> list[int]:
        return _buckets(self.least_bucket, self.growth, self.capacity.step_tokens)

    @property
    def output_buckets(self) -> list[int]:
        return _buckets(self.least_bucket, self.growth, self.capacity.step_outputs)


@cache
def _buckets(least: int, growth: int, most: int) -> list[int]:
    sizes = [least]
    while sizes[-1] * growth < most:
        sizes.append(sizes[-1] * growth)
    return sorted({*sizes, most + -most % least})


def bucket_for(count: int, buckets: list[int]) -> int:
    return buckets[bisect.bisect_left(buckets, count)]


@cache
def step_packing(shapes: Shapes, tokens: int) -> Packing:
    sequences = min(tokens, shapes.capacity.slots)
    return Packing(
        tokens=(tokens,),
        positions=(tokens,),
        pages=(tokens,),  # Where each token's keys and values go.
        sequences=(tokens,),  # Each token's row in `page_table`.
        page_table=(sequences, shapes.pages_per_sequence),
        lengths=(sequences,),  # Including this step's tokens.
        starts=(sequences + 1,),  # Each sequence's offset in `tokens`, and then the total.
        sequence_count=(1,),
        outputs=(shapes.capacity.step_outputs,),  # The tokens whose logits are wanted.
        # For attention without a ragged kernel: single tokens, and tiles as [first, count].
        singles=(tokens,),
        single_count=(),
        tiles=(tokens // TILE_TOKENS + sequences, 2),
        tile_count=(),
    )


def lay_out(spans: Sequence[Span], pages: Pages, shapes: Shapes) -> tuple[int, Int32Buffer]:
    """Returns the bucket, and a buffer as `step_packing` describes it."""
    bucket = bucket_for(sum(len(span.tokens) for span in spans), shapes.token_buckets)
    buffer, part = step_packing(shapes, bucket).new()
    tokens: list[int] = []
    positions: list[int] = []
    targets: list[int] = []
    sequences: list[int] = []
    outputs: list[int] = []
    singles: list[int] = []
    tiles: list[tuple[int, int]] = []
    starts, size = [0], pages.page_tokens
    for row, (slot, start, own, wanted) in enumerate(spans):
        first, count, table = len(tokens), len(own), pages.of_slot[slot]
        span_positions = range(start, start + count)
        tokens += own
        positions += span_positions
        targets += [table[position // size] for position in span_positions]
        sequences += [row] * count
        outputs += [first + position - start for position in wanted]
        starts.append(first + count)
        part["page_table"][row, : len(table)] = table
        if count == 1 or bucket <= ALL_SINGLE_TOKENS:
            singles += range(first, first + count)
        else:
            offsets = range(0, count, TILE_TOKENS)
            tiles += [(first + offset, min(TILE_TOKENS, count - offset)) for offset in offsets]
    singles.sort(key=positions.__getitem__)  # They run in groups, each as slow as its longest.

    part["starts"][:] = len(tokens)
    for name, values in (
        ("tokens", tokens),
        ("positions", positions),
        ("pages", targets),
        ("sequences", sequences),
        ("lengths", [span.start + len(span.tokens) for span in spans]),
        ("starts", starts),
        ("outputs", outputs),
        ("singles", singles),
        ("tiles", tiles),
    ):
        if values:
            part[name][: len(values)] = values
    for name, count in (("sequence", len(spans)), ("single", len(singles)), ("tile", len(tiles))):
        part[f"{name}_count"][...] = count
    return bucket, buffer


def advance_step(
    step: Int32Buffer, shapes: Shapes, bucket: int, count: int, tables: Mapping[int, list[int]]
) -> Int32Buffer:
    """Derives the next decode step from `step`, in which `count` sequences had one token each.

    Its tokens are placeholders for those that `step` samples. `tables` has the page table of each
    row that starts a new page.
    """
    change, tokens = _step_change(shapes, bucket, count)
    step = step + change
    step[:count] = tokens
    if tables:
        part = step_packing(shapes, bucket).parts(step)
        for row, table in tables.items():
            part["pages"][row] = part["page_table"][row, len(table) - 1] = table[-1]
    return step


@lru_cache(maxsize=16)
def _step_change(shapes: Shapes, bucket: int, count: int) -> tuple[Int32Buffer, Int32Buffer]:
    change, part = step_packing(shapes, bucket).new()
    part["positions"][:count] = part["lengths"][:count] = 1
    return change, -1 - np.arange(count, dtype=np.int32)
