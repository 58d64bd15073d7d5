"""The convolution and the scan, in Triton and in plain torch, against their definitions."""

import pytest
import torch
from torch.nn.functional import conv1d, normalize, silu

from arriero.backends.torch.layers.recurrent.cpu import CpuRecurrentOps
from arriero.backends.torch.layers.recurrent.interface import Recurrence
from arriero.backends.torch.layers.recurrent.kernels.ops import TritonRecurrentOps
from tests.support.recurrent import step_of
from tests.support.triton_device import DEVICE, DTYPES, ON_GPU, needs_gpu, normal

# A decode in place, a new sequence, a long chunk and a short one that share a source, and a
# sequence whose whole prompt is one token. Rows 2 and 6 are stale.
CHUNKS = [(1, 1, 9, 10), (2, 2, 0, 17), (3, 4, 5, 72), (3, 5, 5, 7), (6, 6, 0, 1)]
PADDING, ROWS = 3, 8
WAYS = [pytest.param(CpuRecurrentOps, "cpu", torch.float32, id="cpu")]
WAYS += [pytest.param(TritonRecurrentOps, DEVICE, dtype, id=str(dtype)) for dtype in DTYPES]


def pool_of(*shape, device):
    pool = normal(ROWS, *shape, dtype=torch.float32, seed=1).to(device)
    pool[[0, 2, 6]] = torch.nan
    return pool


def check(run, define, pool, inputs, chunks, tolerance):
    """`define` takes a state and a chunk's inputs in float64, and gives its outputs and state."""
    after, outputs, first = pool.double(), [], 0
    for source, target, start, end in chunks:
        state = pool[source].double() if start else torch.zeros_like(after[0])
        own = [each[first : first + end - start].double() for each in inputs]
        output, after[target] = define(state, *own)
        outputs.append(output)
        first += end - start
    for each in inputs:
        each[first:] = torch.nan
    expected = torch.cat([*outputs, outputs[0].new_zeros(PADDING, *outputs[0].shape[1:])])
    for actual, wanted in ((run(), expected), (pool, after)):
        largest = float(wanted.nan_to_num().abs().max())
        torch.testing.assert_close(
            actual.double(), wanted, atol=tolerance * largest, rtol=0, equal_nan=True
        )


def token_count(chunks):
    return sum(end - start for *_, start, end in chunks) + PADDING


@pytest.mark.parametrize(("width", "biased"), [(4, True), (3, False)])
@pytest.mark.parametrize(("ops", "device", "dtype"), WAYS)
def test_a_convolution_continues_each_sequence(ops, device, dtype, width, biased):
    channels = 130 if biased else 6
    inputs = normal(token_count(CHUNKS), channels + 3, dtype=dtype).to(device)[:, 3:]
    weight = normal(channels, width, dtype=dtype, seed=2).to(device)
    bias = normal(channels, dtype=dtype, seed=3).to(device) if biased else None
    pool = pool_of(width - 1, channels, device=device)

    def define(state, new):
        line = torch.cat([state, new])
        output = conv1d(line.T, weight.double()[:, None], groups=channels).T
        return silu(output + bias) if biased else output, line[1 - width :]

    def run():
        return ops(step_of(CHUNKS, PADDING, device)).convolve(pool, inputs, weight, bias, biased)

    check(run, define, pool, [inputs], CHUNKS, max(1e-6, torch.finfo(dtype).eps))


def check_scan(ops, device, dtype, delta_rule, sizes, chunks=CHUNKS, change=lambda *inputs: None):
    key_heads, heads, key_size, value_size = sizes
    tokens, widths = token_count(chunks), [key_heads * key_size] * 2 + [heads * value_size]
    parts = normal(tokens, sum(widths), dtype=dtype).to(device).split(widths, dim=1)
    inputs = [
        p.unflatten(1, (n, -1)) for p, n in zip(parts, [key_heads] * 2 + [heads], strict=True)
    ]
    gates = normal(2, tokens, heads, dtype=torch.float32, seed=2).to(device)
    inputs += [-0.03 * gates[0].exp(), gates[1].sigmoid()]
    change(*inputs)
    pool = pool_of(heads, key_size, value_size, device=device)

    def define(state, queries, keys, values, log_decays, rates):
        if delta_rule:
            queries, keys = normalize(queries, dim=2) * key_size**-0.5, normalize(keys, dim=2)
        queries, keys = (x.repeat_interleave(heads // key_heads, 1) for x in (queries, keys))
        outputs = []
        for token, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
            state = state * log_decays[token, :, None, None].exp()
            value = value - delta_rule * torch.einsum("hk,hkv->hv", key, state)
            state = state + torch.einsum("h,hk,hv->hkv", rates[token], key, value)
            outputs.append(torch.einsum("hk,hkv->hv", query, state))
        return torch.stack(outputs), state

    def run():
        return ops(step_of(chunks, PADDING, device)).scan(pool, Recurrence(*inputs, delta_rule))

    in_tf32 = ON_GPU and dtype != torch.float32
    check(run, define, pool, inputs, chunks, 1e-2 if in_tf32 else 3e-5)


@pytest.mark.parametrize("delta_rule", [True, False], ids=["delta rule", "mamba"])
@pytest.mark.parametrize(("ops", "device", "dtype"), WAYS)
def test_a_scan_continues_each_sequence(ops, device, dtype, delta_rule):
    """Sizes that are no powers of two, with several key heads or several blocks of columns."""
    sizes = (2, 4, 12, 6) if dtype == torch.float32 else (1, 1, 20, 40)
    check_scan(ops, device, dtype, delta_rule, sizes)


@pytest.mark.parametrize(("ops", "device", "dtype"), WAYS[:2])
def test_the_delta_rule_is_stable_for_a_repeated_token_and_a_sudden_decay(ops, device, dtype):
    def repeat(queries, keys, values, log_decays, rates):
        keys[1:], rates[:], log_decays[:] = keys[0], 1.9, 0.0
        log_decays[60] = -200.0

    check_scan(ops, device, dtype, True, (1, 1, 16, 8), [(1, 1, 3, 73)], repeat)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("delta_rule", "sizes"),
    [(True, (16, 48, 128, 128)), (False, (8, 64, 128, 64)), (False, (8, 256, 256, 64))],
    ids=["Qwen3.5-27B", "Nemotron 3 Nano", "Nemotron-H-56B"],
)
def test_a_scan_at_real_sizes(delta_rule, sizes, dtype):
    chunks = [*CHUNKS, (7, 7, 40, 1041)]
    check_scan(TritonRecurrentOps, DEVICE, dtype, delta_rule, sizes, chunks)
