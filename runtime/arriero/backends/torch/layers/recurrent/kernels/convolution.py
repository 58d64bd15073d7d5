"""A causal convolution over a flat step, in two launches: the outputs, and then the new states."""

import triton
import triton.language as tl
from torch import Tensor

from arriero.backends.torch.attention.interface import Step

_TOKENS, _COLUMNS = 8, 128

# These vary with the bucket, and Triton would compile again for each size and alignment.
OF_THE_STEP = ["token_count", "sequences", "starts", "lengths", "sources", "targets"]


@triton.jit(do_not_specialize=OF_THE_STEP)
def convolve_tokens(
    output, inputs, weight, bias, pool, token_count, sequences, starts, lengths, sources, stride,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sequence = tl.load(sequences + token, token < token_count, 0)
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    real = (token < end) & (column < CHANNELS)  # Padding has sequence 0, and lies past its end.
    has_state = tl.load(lengths + sequence) > end - first
    kept_end = (tl.load(sources + sequence).to(tl.int64) + 1) * (WIDTH - 1)
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < CHANNELS, 0.0).to(tl.float32)
    for tap in tl.static_range(WIDTH):
        place = token - (WIDTH - 1 - tap)
        x = tl.load(inputs + place.to(tl.int64) * stride + column, real & (place >= first), 0.0)
        kept = pool + (kept_end + place - first) * CHANNELS + column
        wide = x.to(tl.float32) + tl.load(kept, real & (place < first) & has_state, 0.0)
        total += wide * tl.load(weight + column * WIDTH + tap, column < CHANNELS, 0.0)
    if SILU:
        total *= tl.sigmoid(total)
    inside = (token < token_count) & (column < CHANNELS)
    tl.store(output + token.to(tl.int64) * CHANNELS + column, tl.where(real, total, 0.0), inside)


@triton.jit(do_not_specialize=OF_THE_STEP)
def keep_inputs(
    pool, inputs, starts, lengths, sources, targets, stride,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Stores a sequence's last inputs. After a short chunk, some come from its old state."""
    sequence = tl.program_id(0)
    first = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first
    if count == 0:
        return
    row = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, offset = (row < KEPT) & (column < CHANNELS), count - KEPT + row
    x = tl.load(inputs + (first + offset).to(tl.int64) * stride + column, real & (offset >= 0), 0.0)
    old = pool + (tl.load(sources + sequence).to(tl.int64) * KEPT + count + row) * CHANNELS + column
    position = tl.load(lengths + sequence) - KEPT + row
    wide = x.to(tl.float32) + tl.load(old, real & (offset < 0) & (position >= 0), 0.0)
    tl.debug_barrier()  # The source is usually the target, and one thread's row is another's next.
    new = pool + (tl.load(targets + sequence).to(tl.int64) * KEPT + row) * CHANNELS + column
    tl.store(new, wide, real)


def convolve(
    step: Step, pool: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> Tensor:
    inputs = inputs if inputs.stride(1) == 1 else inputs.contiguous()
    (tokens, channels), width = inputs.shape, weight.shape[1]
    output, blocks = inputs.new_empty(tokens, channels), triton.cdiv(channels, _COLUMNS)
    sequences = step["starts"], step["lengths"], step["state_sources"]
    convolve_tokens[(triton.cdiv(tokens, _TOKENS), blocks)](
        output, inputs, weight.contiguous(), bias, pool, tokens, step["sequences"], *sequences,
        inputs.stride(0),
        CHANNELS=channels, WIDTH=width, SILU=silu, TOKENS=_TOKENS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    keep_inputs[(len(step["lengths"]), blocks)](
        pool, inputs, *sequences, step["state_targets"], inputs.stride(0),
        CHANNELS=channels, KEPT=width - 1, ROWS=triton.next_power_of_2(width), COLUMNS=_COLUMNS,
    )  # fmt: skip
    return output
