"""Sinks, chunks, smaller values and shared caches, against the definition of attention."""

from dataclasses import replace

import pytest
import torch

from arriero.backends.contract import Capacity, Chunk, Description, Sampling
from arriero.backends.paged.layout import Shapes, lay_out, step_packing
from arriero.backends.torch.attention import interface, kernels, work
from arriero.backends.torch.attention.cpu import CpuPagedAttention
from arriero.backends.torch.attention.interface import Layer
from arriero.backends.torch.attention.probe import probe_attention
from arriero.backends.torch.model.rank_model import RankModel
from arriero.backends.torch.runner import TorchBackend, TorchRunner
from tests.support.ragged import plain_attention
from tests.support.triton_device import CAPABILITY, DEVICE, ON_GPU, needs_gpu, triton_device
from tests.torch_backend.test_kernels import laid_out
from tests.torch_backend.test_model_kernels import tiny

LAYERS = {
    "sinks": Layer(6, 2, 16, 0.2, has_sinks=True),
    "sinks, a window and smaller values": Layer(4, 1, 24, 0.2, 70, value_dim=8, has_sinks=True),
    "larger values": Layer(2, 2, 8, 0.2, value_dim=24),
    "chunks": Layer(5, 1, 16, 0.2, 100, chunked=True),
    "another layer's cache": Layer(2, 1, 16, 0.2, 70, reads=0),
}
# The longest sequence has the fewest keys in its chunk, and the prompt crosses into a new one.
LENGTHS = [(200, 1), (90, 20), (99, 1), (0, 1)]


def on_triton(step, spans, pages):
    return kernels.TritonAttention(step, CAPABILITY), DEVICE


def on_the_cpu(step, spans, pages):
    shapes = Shapes(Capacity(len(spans), 256, 0, 128, 4, 16))
    bucket, buffer = lay_out(spans, pages, shapes)
    attend = CpuPagedAttention(step_packing(shapes, bucket).parts(buffer), 16)
    count = sum(len(span.tokens) for span in spans)

    def unpadded(layer, cache, *heads, sinks):
        return attend(layer, cache, *(each[:count] for each in heads), sinks=sinks)

    return unpadded, "cpu"


def assert_equals_plain_attention(layer, attention, lengths, dtype, tolerance, **sizes):
    step, spans, pages = laid_out(lengths, **sizes)
    # From one that takes nothing to one that takes nearly all.
    sinks = torch.linspace(-2, 8, layer.heads).to(dtype) if layer.has_sinks else None
    if layer.has_sinks:
        sinks[0] = -torch.inf
    cache, inputs, expected = plain_attention(
        layer, spans, pages, len(step["tokens"]), dtype, sinks
    )
    attend, device = attention(step, spans, pages)
    cache, queries, keys, values = (each.to(device) for each in (cache, *inputs))
    sinks = sinks.to(device) if layer.has_sinks else None
    if layer.reads is not None:
        attend(replace(layer, reads=None), cache, -queries, keys, values, sinks=sinks)
        keys, values = 0 * keys, 0 * values
    output = attend(layer, cache, queries, keys, values, sinks=sinks)[: len(expected)]
    torch.testing.assert_close(output.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("attention", [on_triton, on_the_cpu])
@pytest.mark.parametrize("kind", LAYERS)
def test_split_tokens_and_a_prompt(kind, attention, monkeypatch):
    monkeypatch.setattr(kernels, "_BUSY_PROGRAMS", 6)
    monkeypatch.setattr(work, "_LEAST_SPLIT_KEYS", 16)
    monkeypatch.setattr(interface, "_MOST_SCORES", 2000)
    layer = LAYERS[kind]
    assert_equals_plain_attention(layer, attention, LENGTHS, torch.float32, 1e-4, context=256)


def test_tokens_in_chunks_are_split_by_the_keys_that_they_see():
    lengths = [(4096 + 5, 1)] * 9 + [(4000, 1)]
    singles = work.split_singles(laid_out(lengths, 8192)[0], 4096, shares=8, chunked=True)
    assert singles.firsts[singles.items[0]] == 9
    assert singles.counts[singles.counts > 0].tolist() == [8] + [1] * 9


def test_a_model_whose_window_outruns_its_pool(monkeypatch):
    sizes = {"num_hidden_layers": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
    model, device = tiny("gpt_oss", sliding_window=3, **sizes), triton_device(monkeypatch)
    tokens = list(range(17))
    ids = torch.tensor(tokens, device=DEVICE)
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    layers = probe_attention(model, 32, device.target, length=2).layers
    if ON_GPU:  # A graph cannot hold transformers' loop over experts.
        device.use_kernels(model)
    shapes = device.shapes(Capacity(1, 32, 32, 4, 4, 2, window_tokens=3))
    assert shapes.window_pages * shapes.page_tokens < 16
    rank_model = RankModel(model, layers, shapes, device)
    if ON_GPU:
        rank_model.compile()
    description = Description("torch", device.kind, "float32")
    backend, scored = TorchBackend(TorchRunner(rank_model), shapes, description, 32, False), []
    for start in range(0, 16, 4):
        chunk = Chunk(0, tokens, start, start + 4, 17, Sampling(), scored=range(start, start + 4))
        scored += [choice.logprob for choice in backend.step([chunk])[0].scored]
    assert scored == pytest.approx(expected.tolist(), abs=1e-4)


@needs_gpu
@pytest.mark.parametrize(
    "layer",
    [
        Layer(64, 8, 64, 0.125, 128, has_sinks=True),
        Layer(64, 8, 192, 0.07, 128, value_dim=128, has_sinks=True),
        Layer(40, 8, 128, 0.088, 1024, chunked=True),
        Layer(16, 2, 512, 0.044),
    ],
    ids=["gpt-oss", "MiMo-V2-Flash", "Llama 4", "Gemma 4"],
)
def test_real_models_sizes_in_the_gpus_own_type(layer):
    lengths, sizes = [(3000, 1), (1000, 100), (0, 7)], {"context": 4096, "step_tokens": 8192}
    assert_equals_plain_attention(layer, on_triton, lengths, torch.bfloat16, 4e-2, **sizes)
