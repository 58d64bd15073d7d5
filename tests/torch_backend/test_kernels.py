"""The Triton kernels: in the interpreter or on a GPU, and through the compiler."""

import json
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Shapes, Span, lay_out, step_packing
from arriero.backends.paged.pages import Pages
from arriero.backends.torch.attention import kernels
from arriero.backends.torch.attention.interface import Layer
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.jax_backend import PROGRAMS
from tests.support.numerics import errors
from tests.support.oracle import Oracle
from tests.support.process import arriero
from tests.support.ragged import plain_attention
from tests.support.torch_backend import load_torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = st.builds(
    lambda kv_heads, group, *rest: Layer(kv_heads * group, kv_heads, *rest),
    *map(st.sampled_from, ([1, 2], [1, 3, 4, 20], [8, 24, 64], [0.2], [None, 5, 70], [None, 2.0])),
)
# For each sequence: its cached tokens, and its tokens in this step.
LENGTHS = st.lists(
    st.tuples(st.integers(0, 150), st.sampled_from([1, 1, 1, 2, 7, 33, 40])), min_size=1, max_size=3
)


@settings(max_examples=20)
@given(LAYERS, LENGTHS, st.sampled_from([1, 8]), st.sampled_from([torch.float32, torch.float16]))
@example(Layer(6, 2, 24, 0.2, 70, 2.0), [(150, 1), (90, 40), (0, 1)], 8, torch.float32)
@example(Layer(4, 1, 64, 0.2), [(140, 1), (3, 7)], 1, torch.float16)
def test_ragged_steps_equal_plain_attention(layer, lengths, programs, dtype):
    with pytest.MonkeyPatch.context() as patch:  # With one, no keys are split.
        patch.setattr(kernels, "_BUSY_PROGRAMS", programs * programs)
        patch.setattr(kernels, "_MAX_SPLITS", 4)
        assert_equals_plain_attention(layer, lengths, dtype, context=192)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("layer", [Layer(32, 8, 128, 0.088), Layer(8, 4, 256, 0.06, 1024, 50.0)])
@pytest.mark.parametrize("lengths", [[(4000, 1)], [(3000, 1), (1500, 100), (0, 7)]])
def test_real_models_sizes_in_the_gpus_own_type(layer, lengths):
    dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    assert_equals_plain_attention(layer, lengths, dtype, context=4096)


def assert_equals_plain_attention(layer, lengths, dtype, context):
    shapes = Shapes(Capacity(3, context, 3 * context, 128, 4, 16))
    pages = Pages(3, 3 * context // 16, 16)
    spans = [Span(2 - n, start, [1] * count, []) for n, (start, count) in enumerate(lengths)]
    for length in range(1, context, 8):  # In turns, so that the sequences' pages interleave.
        for span in spans:
            pages.extend(span.slot, min(length, span.start + len(span.tokens)))
    bucket, buffer = lay_out(spans, pages, shapes)
    step = step_packing(shapes, bucket).parts(torch.tensor(buffer, device=DEVICE))
    cache, inputs, expected = plain_attention(layer, spans, pages, bucket, dtype)
    # As the model passes them: slices of one projection.
    sizes = [layer.heads, layer.kv_heads, layer.kv_heads]
    inputs = torch.cat(inputs, dim=1).to(DEVICE).split(sizes, dim=1)

    output = kernels.paged_attention(step, layer, cache.to(DEVICE), *inputs).cpu()
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}[dtype]
    torch.testing.assert_close(output[: len(expected)].double(), expected, atol=tolerance, rtol=0)
    assert not output[len(expected) :].any()


@pytest.mark.skipif(DEVICE == "cuda", reason="there, test_on_accelerator.py runs the real thing")
def test_a_model_on_the_kernels_in_fixed_shapes(tmp_path, monkeypatch):
    """Covers all of the CUDA path except its graphs and transfers."""
    monkeypatch.setattr(kernels, "_MAX_SPLITS", 1)
    folder = make_tiny(tmp_path, "mistral", num_key_value_heads=1, sliding_window=19)

    def attention(step, shapes):
        return lambda *arguments: kernels.paged_attention(step, *arguments)

    backend = load_torch(folder, fixed_shapes=True, attention=attention)
    assert max((by_case := errors(backend, Oracle(folder), TOKENS[:34])).values()) < 1e-3, by_case


def test_every_kernel_compiles_for_ampere_and_hopper():
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": PROGRAMS / "triton"}
    done = arriero("-m", "tests.torch_backend.compile_kernels", program=sys.executable, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    compiled = {(report["kernel"], report["sm"]) for report in reports}
    assert compiled == {(name, sm) for name in ("store", "attend", "merge") for sm in (80, 90)}
    assert all(report["cubin_bytes"] for report in reports)
    assert max(report["shared_bytes"] for report in reports) <= 99 << 10  # An A10G's or an L4's.
