"""Splits a step into calls of llama_decode: by adapter, and to spare a CPU needless attention.

If a call's chunks are equally long, each attends to its own sequence's cells. If not, and the call
is large enough for ggml's tiled kernel, every token is multiplied with the cells of all of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

_TILE_TOKENS = 64
_CALL_TOKENS = 8  # One more pass over the weights costs about as much as this many tokens.


def turns(adapters: Sequence[int], active: int) -> list[tuple[int, list[int]]]:
    """Each adapter, with the indices of its chunks. The active one is first, to save a switch."""
    chunks = defaultdict(list)
    for number, adapter in enumerate(adapters):
        chunks[adapter].append(number)
    return sorted(chunks.items(), key=lambda turn: turn[0] != active)


def split_step(
    sizes: Sequence[int], cells: Sequence[int], cells_per_token: float
) -> list[list[int]]:
    """Returns the indices of the chunks in each call.

    Chunk i has `sizes[i]` tokens, and its sequence has `cells[i]` KV cells. Attending to
    `cells_per_token` cells costs as much as one token's projections.
    """
    whole, tokens = [list(range(len(sizes)))], sum(sizes)
    if tokens < _TILE_TOKENS:
        return whole
    by_size = of_equal_size(range(len(sizes)), sizes)
    calls: list[list[int]] = []
    free_tokens: list[int] = []
    for size, numbers in sorted(by_size.items(), reverse=True):
        needed = size * len(numbers)
        call = next((at for at, left in enumerate(free_tokens) if needed <= left), len(free_tokens))
        if call == len(free_tokens):
            calls.append([])
            free_tokens.append(_TILE_TOKENS - 1)
        calls[call] += numbers
        free_tokens[call] -= needed
    wasted = sum((tokens - size) * own for size, own in zip(sizes, cells, strict=True))
    return calls if wasted / cells_per_token > _CALL_TOKENS * (len(calls) - 1) else whole


def of_equal_size(numbers: Iterable[int], sizes: Sequence[int]) -> dict[int, list[int]]:
    """The indices of the chunks that have each size."""
    by_size = defaultdict(list)
    for number in numbers:
        by_size[sizes[number]].append(number)
    return by_size


def pack_inputs(lengths: Sequence[int], most_tokens: int, most_inputs: int) -> list[list[int]]:
    """The indices of a pooling model's inputs in each call. A longer input has one to itself."""
    calls: list[list[int]] = []
    tokens = 0
    for number, length in enumerate(lengths):
        tokens += length
        if not calls or tokens > most_tokens or len(calls[-1]) == most_inputs:
            calls.append([])
            tokens = length
        calls[-1].append(number)
    return calls
