"""The vocabulary split of TGI's watermark (Kirchenbauer et al., 2023).

It equals the one that `torch.randperm` gives on a CPU, so detectors written for TGI work.
"""

import numpy as np
from numpy.typing import NDArray

_HASH_KEY = 15485863


def red_list(previous_token: int, vocab_size: int, gamma: float) -> NDArray[np.int64]:
    """The tokens that are not favoured: the shuffled vocabulary, past its first `gamma` share."""
    green = int(gamma * vocab_size)
    steps = np.arange(green)
    twister = np.random.RandomState(_HASH_KEY * previous_token % (1 << 32))
    # Step i of the shuffle swaps indices i and targets[i].
    targets = steps + twister.randint(0, 1 << 32, green, np.uint32) % (vocab_size - steps)
    last_step_into = np.full(vocab_size, -1)
    moved = targets != steps
    np.maximum.at(last_step_into, targets[moved], steps[moved])

    # An index holds what its last swap brought in, so follow swaps back to an untouched index.
    origin = np.arange(green, vocab_size)
    while (swapped := (earlier := last_step_into[origin]) >= 0).any():
        origin = np.where(swapped, earlier, origin)
    return origin
