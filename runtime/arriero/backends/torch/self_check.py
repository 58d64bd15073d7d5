"""A start-up check: the paged backend's logprobs must match those of the model with no cache.

That catches an architecture that mixes tokens outside attention or ignores their positions, and a
kernel that is wrong on this very device.
"""

import itertools
import logging
import math
import statistics

import torch

from arriero.backends.contract import NO_TOKEN, Backend, Chunk, Sampling
from arriero.backends.torch.attention.probe import AttentionProbe
from arriero.errors import ModelError

log = logging.getLogger(__name__)

_MIN_TOLERANCE = 0.01
_TOLERANCE_IN_EPS = 4
_WINDOW = 24  # Tokens over which one median error is taken.


def self_check(backend: Backend, probe: AttentionProbe, dtype: torch.dtype, family: str) -> None:
    capacity = backend.capacity
    tokens = probe.tokens[: capacity.sequence_tokens]
    step_tokens = min(capacity.step_tokens, capacity.step_outputs)
    pages = -(-len(tokens) // capacity.page_tokens) * capacity.page_tokens
    # If two sequences fit, put another first in each step, to catch leaks between them.
    fits_two = capacity.slots > 1 and step_tokens > 1 and capacity.total_tokens >= 2 * pages
    histories = [tokens[::-1], tokens] if fits_two else [tokens]
    logprobs: list[float] = []
    for number in itertools.count():
        start = len(logprobs)
        # Short chunks and single tokens at both ends, and the longest chunks between them.
        middle = len(tokens) - _WINDOW - start if start >= _WINDOW else 0
        stride = max(middle, (9, 1, 1, 2, 2, 2)[number % 6])
        span = range(
            start, min(start + min(stride, step_tokens // len(histories)), len(tokens) - 1)
        )
        if not span:
            break
        chunks = [
            Chunk(slot, history, start, span.stop, len(history), Sampling(), scored=span)
            for slot, history in enumerate(histories)
        ]
        if (result := backend.step(chunks)[-1]).error:
            raise ModelError(NO_TOKEN)
        logprobs += [choice.logprob or 0.0 for choice in result.scored]
    for slot in range(len(histories)):
        backend.release(slot)

    errors = [abs(a - b) for a, b in zip(logprobs, probe.logprobs, strict=False)]
    # Medians, as rounding may send a token to another expert.
    ends = range(len(errors), 0, -_WINDOW)
    error = max(statistics.median(errors[max(0, end - _WINDOW) :][:_WINDOW]) for end in ends)
    tolerance = max(
        _MIN_TOLERANCE, _TOLERANCE_IN_EPS * torch.finfo(dtype).eps * probe.largest_logit
    )
    log.debug("Paged and plain logprobs differ by %.2g, and may by %.2g", error, tolerance)
    if any(map(math.isnan, errors)) or error > tolerance:
        raise ModelError(
            f"The architecture {family!r} cannot be served correctly here, as its logprobs are "
            f"{error:.2g} off with a paged cache; use another backend or model."
        )
