"""Groups a step's inputs by length, as most of transformers' models cannot take them packed."""

from collections.abc import Sequence

_LONGEST_PADDED = 2048  # Padding takes a mask, whose size is the square of the length.


def group_by_length(lengths: Sequence[int], step_tokens: int, call_tokens: int) -> list[list[int]]:
    """The indices in each call of the model, longest first. Padded, each fits `step_tokens`.

    A call costs as much as `call_tokens` tokens, so a group ends before its padding costs more.
    """
    groups: list[list[int]] = []
    width = padding = 0
    for number in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        padding += width - lengths[number]
        fits = groups and (len(groups[-1]) + 1) * width <= step_tokens
        if not fits or padding > call_tokens or width > _LONGEST_PADDED:
            groups.append([])
            width, padding = lengths[number], 0
        groups[-1].append(number)
    return groups
