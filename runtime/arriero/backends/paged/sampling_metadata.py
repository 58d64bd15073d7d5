"""A step's sampling options as arrays of a fixed shape, for a sampler that runs on the device."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arriero.backends.contract import MAX_LOGIT_BIASES, Sampling
from arriero.backends.paged.layout import Shapes, bucket_for
from arriero.backends.paged.packing import Int32Buffer, Packing
from arriero.backends.paged.pages import Pages
from arriero.backends.watermark import red_list

# The columns of the `integers` and `floats` parts.
INTEGERS = (
    *("length", "prompt_length", "given", "top_k", "seed_low", "seed_high"),
    *("logprobs", "top_logprobs", "penalized", "masked"),
)
FLOATS = (
    *("temperature", "top_p", "min_p", "typical_p", "watermark_delta", "repetition_penalty"),
    *("relative_frequency_penalty", "frequency_penalty", "presence_penalty"),
)
LOGPROBS = {"none": 0, "raw": 1, "processed": 2}

_NEUTRAL = Sampling()
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class SampleRow(NamedTuple):
    """One position at which a token is sampled or scored."""

    slot: int
    length: int
    """The number of tokens up to and including that position."""
    prompt_length: int
    sampling: Sampling
    last_token: int = 0
    given: int = -1
    """The token to score, or -1 to sample one."""
    allowed: bytes | None = None


class SamplingMetadata(NamedTuple):
    rows: int
    bucket: int
    options: Int32Buffer
    """Laid out by `sampling_packing`."""
    biases: Int32Buffer | None = None
    """[row, 2, MAX_LOGIT_BIASES]: tokens, and the bits of their float32 biases."""
    masks: NDArray[np.uint8] | None = None
    """[row, 2, vocabulary / 8]: bits for the allowed tokens, and for the watermark's green ones."""
    wants_top: bool = False


@cache
def sampling_packing(shapes: Shapes, rows: int) -> Packing:
    return Packing(
        integers=(rows, len(INTEGERS)),
        floats=(rows, len(FLOATS)),
        page_table=(rows, shapes.pages_per_sequence),  # Penalties read the history through it.
    )


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 8)


def lay_out_sampling(
    rows: Sequence[SampleRow], pages: Pages, shapes: Shapes, vocab_size: int
) -> SamplingMetadata:
    bucket = bucket_for(len(rows), shapes.output_buckets)
    options, part = sampling_packing(shapes, bucket).new()
    biases = masks = None
    integers, floats = [], []
    for number, row in enumerate(rows):
        s = row.sampling if row.given < 0 else _NEUTRAL
        penalties = (s.relative_frequency_penalty, s.frequency_penalty, s.presence_penalty)
        penalized = s.repetition_penalty != 1 or any(penalties)
        logprobs = LOGPROBS[s.logprobs if row.given < 0 else "raw"]
        integers.append(
            (
                *(row.length, row.prompt_length, row.given, min(max(s.top_k, 0), vocab_size)),
                *(s.seed & 0xFFFFFFFF, s.seed >> 32 & 0xFFFFFFFF),
                *(logprobs, row.sampling.top_logprobs * bool(logprobs)),
                *(penalized, row.allowed is not None),
            )
        )
        delta = s.watermark.delta if s.watermark else 0.0
        filters = (s.top_p, s.min_p, s.typical_p)
        floats.append((s.temperature, *filters, delta, s.repetition_penalty, *penalties))
        if penalized:
            part["page_table"][number, : len(pages.of_slot[row.slot])] = pages.of_slot[row.slot]
        if s.logit_bias:
            biases = np.zeros((bucket, 2, MAX_LOGIT_BIASES), np.int32) if biases is None else biases
            biases[number, 0, : len(s.logit_bias)] = list(s.logit_bias)
            biases[number, 1].view(np.float32)[: len(s.logit_bias)] = list(s.logit_bias.values())
        if row.allowed is not None or s.watermark:
            masks = (
                np.zeros((bucket, 2, mask_bytes(vocab_size)), np.uint8) if masks is None else masks
            )
            _fill_masks(masks[number], row, s, vocab_size)
    part["integers"][: len(rows)] = np.array(integers, np.int64).astype(np.int32)
    part["floats"].view(np.float32)[: len(rows)] = np.clip(floats, -_FLOAT32_MAX, _FLOAT32_MAX)
    wants_top = any(row.sampling.top_logprobs for row in rows)
    return SamplingMetadata(len(rows), bucket, options, biases, masks, wants_top)


def advance_sampling(
    metadata: SamplingMetadata, shapes: Shapes, tables: Mapping[int, list[int]]
) -> SamplingMetadata:
    """The metadata for the step that `advance_step` returns."""
    options = metadata.options.copy()
    options[: metadata.rows * len(INTEGERS) : len(INTEGERS)] += 1  # The lengths.
    if tables:
        page_table = sampling_packing(shapes, metadata.bucket).parts(options)["page_table"]
        for row, table in tables.items():
            page_table[row, len(table) - 1] = table[-1]
    return SamplingMetadata(metadata.rows, metadata.bucket, options, *metadata[3:])


def _fill_masks(
    masks: NDArray[np.uint8], row: SampleRow, sampling: Sampling, vocab_size: int
) -> None:
    if row.allowed is not None:
        bits = np.frombuffer(row.allowed, np.uint8)[: masks.shape[1]]
        masks[0, : len(bits)] = bits
    if sampling.watermark:  # On the host, as it must match TGI's sequential generator.
        green = np.ones(vocab_size, np.bool_)
        green[red_list(row.last_token, vocab_size, sampling.watermark.gamma)] = False
        masks[1] = np.packbits(green, bitorder="little")
