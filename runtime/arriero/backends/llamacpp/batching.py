"""Splits a step into calls of llama_decode, where one call would waste a CPU's time on attention.

If a call's chunks are equally long, each attends to its own sequence's cells. If not, and the call
is large enough for ggml's tiled kernel, every token is multiplied with the cells of all of them.
"""

from collections import defaultdict
from collections.abc import Sequence

_TILE_TOKENS = 64
_CALL_TOKENS = 8  # One more pass over the weights costs about as much as so many tokens.


def split_step(
    sizes: Sequence[int], cells: Sequence[int], cells_per_token: float
) -> list[list[int]]:
    """The chunks of each call, by their numbers.

    A chunk has `sizes` tokens, and `cells` that are its own. Attending to `cells_per_token` costs
    as much as a token's projections do.
    """
    whole, tokens = [list(range(len(sizes)))], sum(sizes)
    if tokens < _TILE_TOKENS:
        return whole
    alike = defaultdict(list)
    for number, size in enumerate(sizes):
        alike[size].append(number)
    calls: list[list[int]] = []
    room: list[int] = []
    for size, numbers in sorted(alike.items(), reverse=True):
        needed = size * len(numbers)
        place = next((at for at, left in enumerate(room) if needed <= left), len(room))
        if place == len(room):
            calls.append([])
            room.append(_TILE_TOKENS - 1)
        calls[place] += numbers
        room[place] -= needed
    wasted = sum((tokens - size) * own for size, own in zip(sizes, cells, strict=True))
    return calls if wasted / cells_per_token > _CALL_TOKENS * (len(calls) - 1) else whole
