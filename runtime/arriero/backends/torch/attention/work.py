"""Deals a step's attention out to programs, on the device, once for all layers of a kind.

A grid has room for the most pieces that its bucket can hold. Only which are real depends on data.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from arriero.backends.paged.layout import ALL_SINGLE_TOKENS
from arriero.backends.torch.attention.interface import Step

_LEAST_SPLIT_KEYS = 128  # A piece with fewer would cost more to start and to merge than it saves.


class Work(NamedTuple):
    """Items, each cut into pieces. An item is a single token, or a sequence's chunk of tokens."""

    items: Tensor
    """[pieces]: each piece's item. Past the last piece, it is the number of items."""
    firsts: Tensor
    """[items]: the item's first token in the step."""
    counts: Tensor
    """[items]: how many pieces it has."""
    ends: Tensor
    """[items]: the running total of `counts`."""


def split_singles(step: Step, window: int | None, shares: int, chunked: bool = False) -> Work:
    """Cuts each single token's keys into pieces of at most one of `shares` equal shares of all.

    So a long sequence is split beside any number of short ones. The longest come first: those that
    are split are fewer than `shares`, and their pieces are among the first `2 * shares`.
    """
    tokens = len(step["tokens"])
    most = tokens if tokens <= ALL_SINGLE_TOKENS else len(step["lengths"])
    firsts = step["singles"][:most].flip(0)
    real = torch.arange(most - 1, -1, -1, device=firsts.device) < step["single_count"]
    positions = step["positions"].index_select(0, firsts)
    if window and chunked:  # A later position may then have fewer keys than an earlier one.
        keys, order = ((positions % window + 1) * real).sort(descending=True)
        firsts = firsts[order]
    else:
        keys = (positions + 1) * real
    if window:
        keys = keys.clamp(max=window)
    share = (keys.sum() // shares + 1).clamp(min=_LEAST_SPLIT_KEYS)
    return deal(firsts, (keys - 1) // share + 1, most + shares)


def tile_chunks(step: Step, group: int, rows: int) -> Work:
    """Cuts each chunk of several tokens into tiles of `rows` (token, query head) pairs."""
    tokens, lengths = len(step["tokens"]), step["starts"].diff()
    counts = (lengths * group + (rows - 1)) // rows * (lengths > 1)
    return deal(step["starts"], counts, tokens * group // rows + min(len(lengths), tokens // 2))


def deal(firsts: Tensor, counts: Tensor, most_pieces: int) -> Work:
    ends = counts.cumsum(0, dtype=torch.int32)
    pieces = torch.arange(most_pieces, dtype=torch.int32, device=ends.device)
    return Work(torch.searchsorted(ends, pieces, right=True, out_int32=True), firsts, counts, ends)
