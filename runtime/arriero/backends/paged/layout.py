"""A step's tokens as arrays of a fixed shape."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from arriero.backends.contract import Capacity
from arriero.backends.paged.packing import Int32Buffer, Packing
from arriero.backends.paged.pages import Pages, PageTable
from arriero.backends.paged.window_pages import most_pinned_pages

TILE_TOKENS = 32  # Query tokens of one sequence that attention handles as a block.
ALL_SINGLE_TOKENS = 16  # In a bucket up to this size, attention uses no tiles.
_LEAST_BUCKET_GAP = 16  # Fewer tokens than this cost a GPU almost nothing.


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
    subdivisions: int = 1
    """Into how many equal gaps further token buckets divide the gap between two of those."""
    packed_tables: bool = False
    """Whether page tables lie end to end, with no padding. A step then ends with its last page."""

    @property
    def page_tokens(self) -> int:
        return self.capacity.page_tokens

    @property
    def pages(self) -> int:
        """The number of pages in each layer, including the scratch page."""
        return self.capacity.total_tokens // self.page_tokens + 1

    @property
    def window_pages(self) -> int:
        """The same for each layer with a window. Its pages are those that `windowed` gives."""
        capacity = self.capacity
        if not capacity.window_tokens:
            return self.pages
        planned = capacity.window_cache_tokens // self.page_tokens
        return min(self.pages, max(planned, most_pinned_pages(capacity)) + 1)

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.capacity.sequence_tokens // self.capacity.page_tokens)

    @property
    def token_buckets(self) -> list[int]:
        most = self.capacity.step_tokens
        return _buckets(self.least_bucket, self.growth, most, self.subdivisions)

    @property
    def output_buckets(self) -> list[int]:
        return _buckets(self.least_bucket, self.growth, self.capacity.step_outputs)


@cache
def _buckets(least: int, growth: int, most: int, subdivisions: int = 1) -> list[int]:
    sizes, size = [least], least
    while size < most:
        gap = max(_LEAST_BUCKET_GAP, size * (growth - 1) // subdivisions)
        sizes += range(size, min(size * growth, most), gap)
        size *= growth
    return sorted({*sizes, most + -most % least})


def bucket_for(count: int, buckets: list[int]) -> int:
    return buckets[bisect.bisect_left(buckets, count)]


@cache
def step_packing(shapes: Shapes, tokens: int) -> Packing:
    sequences = min(tokens, shapes.capacity.slots)
    tables: dict[str, tuple[int, ...]] = {"page_table": (sequences, shapes.pages_per_sequence)}
    windows: dict[str, tuple[int, ...]] = {}
    if shapes.capacity.window_tokens:  # See `windowed`.
        windows = {"window_pages": (tokens,)}
        if shapes.packed_tables:  # Those tables follow the others in `page_table`.
            windows["window_table_starts"] = (sequences + 1,)
        else:
            windows["window_page_table"] = tables["page_table"]
    if shapes.packed_tables:  # Each row's offset and then the total, and room for the most pages.
        tables = {
            "table_starts": (sequences + 1,),
            "page_table": (math.prod(tables["page_table"]) * (2 if windows else 1),),
        }
    states: dict[str, tuple[int, ...]] = {}
    if shapes.capacity.recurrent:
        # Rows of a pool of `all_slots + 1` states. No target is another sequence's source or
        # target. Padding has row 0. At position 0 the state is zeros, whatever the source holds.
        states = {"state_sources": (sequences,), "state_targets": (sequences,)}
    lora: dict[str, tuple[int, ...]] = {}
    if ranks := shapes.capacity.lora_ranks:  # Each token's adapter, and that of each pool row.
        lora = {"adapters": (tokens,), "owners": (ranks,)}
    return Packing(
        tokens=(tokens,),
        positions=(tokens,),
        pages=(tokens,),  # Where each token's keys and values go.
        sequences=(tokens,),  # Each token's row in `page_table`.
        lengths=(sequences,),  # Including this step's tokens.
        starts=(sequences + 1,),  # Each sequence's offset in `tokens`, and then the total.
        sequence_count=(1,),
        outputs=(shapes.capacity.step_outputs,),  # The tokens whose logits are wanted.
        # For attention without a ragged kernel: single tokens, and tiles as [first, count].
        singles=(tokens,),  # In the order of their positions.
        single_count=(),
        tiles=(tokens // TILE_TOKENS + sequences, 2),
        tile_count=(),
        **lora,
        **states,
        **windows,
        **tables,
    )


def windowed(parts: dict[str, Any]) -> dict[str, Any]:
    """A step's parts for the layers with a window: pages are in a pool of `Shapes.window_pages`.

    A page that none of the step's tokens can see may be the scratch page.
    """
    names = ("pages", "page_table", "table_starts")
    return parts | {name: parts[f"window_{name}"] for name in names if f"window_{name}" in parts}


def with_window_pages(
    step: Int32Buffer, shapes: Shapes, bucket: int, twin_of: Int32Buffer
) -> Int32Buffer:
    """A copy of a step, with the parts that `windowed` gives. `twin_of` maps pages to that pool."""
    packing = step_packing(shapes, bucket)
    twins = twin_of[packing.parts(step)["page_table"]]
    step = np.concatenate([step, twins]) if shapes.packed_tables else step.copy()
    part = packing.parts(step)
    part["window_pages"][:] = twin_of[part["pages"]]
    if shapes.packed_tables:
        part["window_table_starts"][:] = part["table_starts"] + len(twins)
    else:
        part["window_page_table"][:] = twins
    return step


def lay_out(spans: Sequence[Span], pages: Pages, shapes: Shapes) -> tuple[int, Int32Buffer]:
    """Returns the bucket, and a buffer as `step_packing` describes it."""
    bucket = bucket_for(sum([len(span.tokens) for span in spans]), shapes.token_buckets)
    buffer, part = _new_step(shapes, bucket, [pages.of_slot[span.slot] for span in spans])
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
        tokens += own
        starts.append(first + count)
        if count == 1 == len(wanted):  # Most spans are decodes, which need no ranges.
            positions.append(start)
            targets.append(table[start // size])
            sequences.append(row)
            outputs.append(first)
            singles.append(first)
            continue
        span_positions = range(start, start + count)
        positions += span_positions
        targets += [table[position // size] for position in span_positions]
        sequences += [row] * count
        outputs += [first + position - start for position in wanted]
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


def _new_step(
    shapes: Shapes, bucket: int, tables: list[PageTable]
) -> tuple[Int32Buffer, dict[str, Int32Buffer]]:
    """A buffer that holds only the page tables, and its parts."""
    packing = step_packing(shapes, bucket)
    if not shapes.packed_tables:
        buffer, part = packing.new()
        for row, table in enumerate(tables):
            part["page_table"][row, : len(table)] = table
        return buffer, part
    ends = list(accumulate(map(len, tables), initial=0))
    buffer = np.zeros(packing.offset("page_table") + ends[-1], np.int32)
    part = packing.parts(buffer)
    part["table_starts"][:] = ends[-1]
    part["table_starts"][: len(ends)] = ends
    part["page_table"][:] = np.frombuffer(b"".join(tables), np.int32)
    return buffer, part


def advance_step(
    step: Int32Buffer, shapes: Shapes, bucket: int, count: int, tables: Mapping[int, PageTable]
) -> Int32Buffer:
    """Derives the next decode step from `step`, in which `count` sequences had one token each.

    Its tokens are placeholders for those that `step` samples. `tables` has the page table of each
    row that starts a new page.
    """
    if shapes.packed_tables:
        return _advance_packed(step.copy(), step_packing(shapes, bucket), count, tables)
    change, tokens = _step_change(shapes, bucket, count)
    step = step + change
    step[:count] = tokens
    if tables:
        part = step_packing(shapes, bucket).parts(step)
        for row, table in tables.items():
            part["pages"][row] = part["page_table"][row, len(table) - 1] = table[-1]
    return step


def _advance_packed(
    step: Int32Buffer, packing: Packing, count: int, tables: Mapping[int, PageTable]
) -> Int32Buffer:
    part = packing.parts(step)
    part["tokens"][:count] = -1 - np.arange(count)
    part["positions"][:count] += 1
    part["lengths"][:count] += 1
    if not tables:
        return step
    rows = sorted(tables)
    part["pages"][rows] = new_pages = [tables[row][-1] for row in rows]
    starts = part["table_starts"]
    ends = len(step) - len(part["page_table"]) + starts[1:][rows]
    starts += np.searchsorted(rows, np.arange(len(starts)))  # The new pages before each row.
    return np.insert(step, ends, new_pages)


@lru_cache(maxsize=16)
def _step_change(shapes: Shapes, bucket: int, count: int) -> tuple[Int32Buffer, Int32Buffer]:
    change, part = step_packing(shapes, bucket).new()
    part["positions"][:count] = part["lengths"][:count] = 1
    return change, -1 - np.arange(count, dtype=np.int32)
