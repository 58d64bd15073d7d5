"""Steps that are run only to compile and to measure. They touch only scratch pages and rows."""

from dataclasses import replace

import numpy as np

from arriero.backends.contract import MAX_TOP_LOGPROBS, Sampling, Watermark
from arriero.backends.paged.layout import Shapes, Span, lay_out, step_packing, with_window_pages
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.pages import SCRATCH_PAGE, Pages
from arriero.backends.paged.sampling_metadata import (
    SampleRow,
    SamplingMetadata,
    lay_out_sampling,
    mask_bytes,
)

_EVERY_STAGE = Sampling(
    logit_bias={0: 1.0},
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    temperature=1.0,
    top_p=0.9,
    min_p=0.01,
    typical_p=0.9,
    logprobs="processed",
    top_logprobs=MAX_TOP_LOGPROBS,
)


def warm_up_step(shapes: Shapes, bucket: int) -> Int32Buffer:
    """One token of one sequence, in a buffer of the bucket's full size.

    A step must never have no sequence. The TPU's kernel starts a copy that it waits for only
    inside its loop over sequences, and a copy that is left open halts the core.
    """
    buffer, part = step_packing(shapes, bucket).new()
    part["sequence_count"][0] = part["lengths"][0] = part["single_count"][...] = 1
    part["starts"][1:] = 1
    for name in {"table_starts", "window_table_starts"} & part.keys():
        part[name][1:] = 1
    return buffer


def largest_step(
    shapes: Shapes, vocab_size: int, most_tokens: int | None = None
) -> tuple[int, Int32Buffer, SamplingMetadata]:
    """The arguments of `Runner.launch` for the most tokens, sequences and outputs at once.

    Every output has every sampling option, and a whole context for its penalties to read.
    """
    capacity = shapes.capacity
    context = capacity.sequence_tokens
    tokens = min(most_tokens or capacity.step_tokens, capacity.step_tokens)
    sequences = min(capacity.slots, tokens)
    left = min(tokens, sequences * context)
    outputs = wanted = min(capacity.step_outputs, left)
    pages, spans = Pages(sequences + 1, 0, shapes.page_tokens), []
    for slot in range(sequences):
        count = min(context, left - (sequences - 1 - slot))
        spans.append(Span(slot, 0, [0] * count, range(min(count, wanted))))
        pages.of_slot[slot].extend([SCRATCH_PAGE] * pages.pages_needed(slot, count))
        left, wanted = left - count, max(0, wanted - count)
    bucket, step = lay_out(spans, pages, shapes)
    if capacity.window_tokens:
        step = with_window_pages(step, shapes, bucket, np.array([SCRATCH_PAGE], np.int32))

    pages.of_slot[sequences].extend([SCRATCH_PAGE] * shapes.pages_per_sequence)
    row = SampleRow(sequences, context, 1, _EVERY_STAGE, allowed=b"\xff" * mask_bytes(vocab_size))
    # One row is enough to turn these on, and a watermark takes the host milliseconds for each.
    first = row._replace(
        sampling=replace(_EVERY_STAGE, watermark=Watermark(), top_k=vocab_size - 1)
    )
    rows = [first, *[row] * (outputs - 1)]
    return bucket, step, lay_out_sampling(rows, pages, shapes, vocab_size)
