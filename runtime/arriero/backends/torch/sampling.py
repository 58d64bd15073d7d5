"""Token selection on the device. backends/sampler.py is the reference, and samples the same tokens.

The host knows the options, so it picks the stages without ever waiting for the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from arriero.backends.contract import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, MIN_TEMPERATURE
from arriero.backends.paged.layout import Shapes
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.sampling_metadata import (
    FLOATS,
    INTEGERS,
    LOGPROBS,
    SamplingMetadata,
    mask_bytes,
    sampling_packing,
)
from arriero.backends.sampler import GUMBEL_BLOCK, exponential_noise

Send = Callable[[NDArray[Any]], Tensor]
Options = dict[str, Tensor]  # Each is [rows, 1].

_LARGE = float(np.finfo(np.float32).max) / 2
_SAMPLED = frozenset({"draw", "top_k", "top_p", "min_p", "logprobs"})
_EVERY = _SAMPLED | {"bias", "watermark", "penalties", "grammar", "typical_p", "top_logprobs"}
FIXED_STAGES = (frozenset({"logprobs"}), _SAMPLED, _EVERY)
"""On XLA each set of stages is a compilation, so a step runs the first of these that covers it."""


@dataclass(frozen=True)
class Sampler:
    shapes: Shapes
    send: Send
    fixed: bool

    def __call__(
        self,
        raw: Tensor,
        metadata: SamplingMetadata,
        history: Tensor,
        forced: frozenset[str] = frozenset(),
    ) -> Tensor:
        """Returns `Runner.fetch`'s rows, as floats. `forced` stages run even if not needed."""
        rows, width = raw.shape
        raw = raw.float()
        part = sampling_packing(self.shapes, metadata.bucket).parts(metadata.options)
        integers, floats = part["integers"], part["floats"].view(np.float32)
        host = dict(zip(INTEGERS + FLOATS, (*integers.T, *floats.T), strict=True))
        stages = forced | _stages(host, metadata)
        if self.fixed:
            stages = next(enough for enough in FIXED_STAGES if stages <= enough)

        def send(array: NDArray[Any]) -> Tensor:
            fitted = np.zeros((rows, *array.shape[1:]), array.dtype)
            fitted[: metadata.rows] = array[: metadata.rows]
            return self.send(fitted)

        columns = (*send(integers).split(1, dim=1), *send(floats).split(1, dim=1))
        o = dict(zip(INTEGERS + FLOATS, columns, strict=True))
        x = raw
        if "bias" in stages:
            biases = _or_zeros(metadata.biases, (rows, 2, MAX_LOGIT_BIASES), np.int32)
            x = x.scatter_add(1, send(biases[:, 0]).long(), send(biases[:, 1].view(np.float32)))
        masks = _or_zeros(metadata.masks, (rows, 2, mask_bytes(width)), np.uint8)
        if "watermark" in stages:
            x = x + o["watermark_delta"] * _bits(send(masks[:, 1]), width)
        if "penalties" in stages:
            pages = None if self.fixed else -(-host["length"].max() // self.shapes.page_tokens)
            x = _penalize(x, o, history[send(part["page_table"][:, :pages]).long()].flatten(1))
        if "grammar" in stages:
            x = torch.where(_bits(send(masks[:, 0]), width) | (o["masked"] == 0), x, -torch.inf)

        peak, token = x.amax(dim=1, keepdim=True), x.argmax(dim=1, keepdim=True)
        if "draw" in stages:
            wanted = o["temperature"] >= MIN_TEMPERATURE
            x = (x - peak) / torch.where(wanted, o["temperature"], 1)
            x = _filter(x, o, wanted, stages, width if self.fixed else _sorted_width(host, width))
            token = torch.where(wanted, _gumbel_max(x.exp(), send(_noise(host, width))), token)
        token = torch.where(o["given"] >= 0, o["given"].long(), token)

        details = [torch.zeros_like(peak)]
        if "logprobs" in stages:
            logprobs = torch.where(o["logprobs"] == LOGPROBS["raw"], raw, x).log_softmax(dim=1)
            details = [logprobs.gather(1, token)]
            if "top_logprobs" in stages:
                count = min(width, MAX_TOP_LOGPROBS if self.fixed else host["top_logprobs"].max())
                values, best = logprobs.topk(count)
                rest = 0, MAX_TOP_LOGPROBS - count
                details += [pad(best.float(), rest), pad(values, rest, value=-torch.inf)]
        # XLA's max may drop a NaN, and never returns less than the lowest finite number.
        finite = (peak.abs() < 2 * _LARGE) & (raw == raw).all(dim=1, keepdim=True)
        return torch.cat([torch.where(finite, token, -1).float(), *details], dim=1)


def to_int32_buffer(result: NDArray[np.float32]) -> Int32Buffer:
    """Converts the sampler's rows: tokens by value, and logprobs by their bits."""
    buffer = result.view(np.int32).copy()
    for tokens in (slice(0, 1), slice(2, 2 + MAX_TOP_LOGPROBS)):
        buffer[:, tokens] = result[:, tokens]
    return buffer


def _or_zeros(array: NDArray[Any] | None, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    return np.broadcast_to(dtype(0), shape) if array is None else array


def _stages(o: dict[str, NDArray[Any]], metadata: SamplingMetadata) -> frozenset[str]:
    drawn = o["temperature"] >= MIN_TEMPERATURE
    wanted: dict[str, Any] = {
        "bias": np.bool_(metadata.biases is not None),
        "watermark": o["watermark_delta"],
        "penalties": o["penalized"],
        "grammar": o["masked"],
        "draw": drawn,
        "top_k": drawn & (o["top_k"] > 0),
        "top_p": drawn & (o["top_p"] < 1),
        "min_p": drawn & (o["min_p"] > 0),
        "typical_p": drawn & (o["typical_p"] < 1),
        "logprobs": o["logprobs"],
        "top_logprobs": o["top_logprobs"],
    }
    return frozenset(name for name, rows in wanted.items() if rows.any())


def _sorted_width(o: dict[str, NDArray[Any]], width: int) -> int:
    """How many of the likeliest tokens top-k and top-p need sorted."""
    drawn = o["temperature"] >= MIN_TEMPERATURE
    needed = np.where((o["top_k"] == 0) & (o["top_p"] < 1), width, o["top_k"])
    return int((needed * drawn).max())


def _noise(o: dict[str, NDArray[Any]], width: int) -> NDArray[np.float32]:
    """Each row's sampling noise. It depends only on (seed, position), so the host makes it."""
    blocks = -(-width // GUMBEL_BLOCK)
    noise = np.ones((len(o["length"]), GUMBEL_BLOCK + blocks), np.float32)
    for row in np.flatnonzero(o["temperature"] >= MIN_TEMPERATURE):
        low, high = (int(o[half][row]) & 0xFFFFFFFF for half in ("seed_low", "seed_high"))
        noise[row] = exponential_noise(high << 32 | low, int(o["length"][row]), blocks)
    return noise


def _bits(packed: Tensor, width: int) -> Tensor:
    values = 2 ** torch.arange(8, dtype=torch.int32, device=packed.device)
    return (packed.int()[:, :, None] & values).flatten(1)[:, :width] != 0


def _penalize(x: Tensor, o: Options, history: Tensor) -> Tensor:
    positions = torch.arange(history.shape[1], device=x.device)
    held = positions < o["length"] * o["penalized"]
    seen, output = (
        torch.zeros_like(x).scatter_add(1, history, counted.float())
        for counted in (held, held & (positions >= o["prompt_length"]))
    )
    penalty = o["repetition_penalty"].clamp(min=4 / _LARGE)  # Less would be flushed to zero.
    changed = torch.where(x < 0, x * penalty, x / penalty)
    changed = changed - o["relative_frequency_penalty"] * (seen / o["length"])
    x = torch.where(seen > 0, changed.clamp(-_LARGE, _LARGE), x)
    return x - o["frequency_penalty"] * output - o["presence_penalty"] * (output > 0)


def _filter(x: Tensor, o: Options, is_random: Tensor, stages: frozenset[str], width: int) -> Tensor:
    """Sets the logits that the filters drop to -inf, and keeps ties. `x` peaks at 0."""

    def keep(wanted: Tensor, kept: Tensor) -> Tensor:
        return torch.where(kept | ~(wanted & is_random), x, -torch.inf)

    def floor(ordered: Tensor, weights: Tensor, share: Tensor) -> Tensor:
        """The first of `ordered` at which their `weights` make up `share` of the whole."""
        short = weights.cumsum(dim=1) < share * x.exp().sum(dim=1, keepdim=True)
        return ordered.gather(1, short.sum(dim=1, keepdim=True).clamp(max=ordered.shape[1] - 1))

    if stages & {"top_k", "top_p"}:
        ordered = x.topk(width).values
        if "top_k" in stages:
            x = keep(
                o["top_k"] > 0, x >= ordered.gather(1, (o["top_k"].long() - 1).clamp(0, width - 1))
            )
        if "top_p" in stages:
            x = keep(o["top_p"] < 1, x >= floor(ordered, ordered.exp(), o["top_p"]))
    if "min_p" in stages:
        x = keep(o["min_p"] > 0, x.exp() >= o["min_p"])
    if "typical_p" in stages:
        surprisal = -x.log_softmax(dim=1)
        terms = torch.where(x > -torch.inf, (-surprisal).exp() * surprisal, 0)
        distance = (surprisal - terms.sum(dim=1, keepdim=True)).abs()
        nearest, order = distance.sort(dim=1)
        reach = floor(nearest, x.gather(1, order).exp(), o["typical_p"])
        x = keep(o["typical_p"] < 1, distance <= reach)
    return x


def _gumbel_max(weights: Tensor, noise: Tensor) -> Tensor:
    """Samples by Gumbel-max in two rounds, as backends/sampler.py does: a block, then a token."""
    blocks = pad(weights, (0, -weights.shape[1] % GUMBEL_BLOCK)).unflatten(1, (-1, GUMBEL_BLOCK))
    block: Tensor = (blocks.sum(dim=2) / noise[:, GUMBEL_BLOCK:]).argmax(dim=1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, GUMBEL_BLOCK))[:, 0]
    offset: Tensor = (inside / noise[:, :GUMBEL_BLOCK]).argmax(dim=1, keepdim=True)
    return block * GUMBEL_BLOCK + offset
