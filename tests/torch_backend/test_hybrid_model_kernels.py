"""Whole hybrid models on the Triton kernels. On a GPU the steps are CUDA graphs."""

import pytest
import torch

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Span, lay_out, step_packing
from arriero.backends.paged.pages import Pages
from arriero.backends.torch.attention.probe import probe_attention
from arriero.backends.torch.model.rank_model import RankModel
from tests.support.recurrent import HYBRIDS, hybrid_config, tiny_hybrid
from tests.support.triton_device import DEVICE, ON_GPU, triton_device


@pytest.mark.parametrize("family", HYBRIDS if ON_GPU else ["qwen3_5_text", "nemotron_h"])
@torch.no_grad()
def test_a_padded_prefill_and_a_decode_from_its_shared_state(family, monkeypatch, caplog):
    model, device = tiny_hybrid(hybrid_config(family)).to(DEVICE), triton_device(monkeypatch)
    probe = probe_attention(model, 32, device.target, length=19)
    device.use_kernels(model)
    shapes, pages = device.shapes(Capacity(2, 32, 32, 20, 20, 32, recurrent=True)), Pages(1, 1, 32)
    rank_model = RankModel(model, probe.layers, shapes, device, cached=probe.cached)
    if ON_GPU:
        rank_model.compile()
        assert "no CUDA graphs" not in caplog.text

    pages.extend(0, len(probe.tokens))
    logprobs = []
    for span, source, target in ((range(17), 0, 1), (range(17, 18), 1, 2)):
        own = probe.tokens[span.start : span.stop]
        bucket, step = lay_out([Span(0, span.start, own, span)], pages, shapes)
        parts = step_packing(shapes, bucket).parts(step)
        parts["state_sources"][0], parts["state_targets"][0] = source, target
        rows = rank_model(bucket, step, len(span)).log_softmax(-1)
        logprobs += [float(row[probe.tokens[at + 1]]) for at, row in zip(span, rows, strict=False)]
    assert logprobs == pytest.approx(probe.logprobs, abs=1e-4)
