"""Tests that apply only to torch-xla."""

import dataclasses

import pytest
import torch

from arriero.backends.contract import Capacity, Chunk, Sampling, Watermark
from arriero.backends.paged.layout import Shapes, Span, lay_out, step_packing
from arriero.backends.paged.pages import Pages
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions
from arriero.planning.plan import make_plan
from tests.support.attention_kinds import make_kind
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.latent import tiny_config
from tests.support.libtpu import NO_CLOUD, TRIPPED, trips, tripwire
from tests.support.oracle import Oracle
from tests.support.process import Serving
from tests.support.ragged import plain_attention
from tests.support.torch_backend import device, load_torch

OPTIONS = [
    Sampling(),
    Sampling(temperature=0.7, top_k=40, top_p=0.9, min_p=0.02, seed=2**63),
    Sampling(temperature=1, typical_p=0.5, logprobs="processed", top_logprobs=20),
    Sampling(repetition_penalty=1.3, frequency_penalty=1, logit_bias={5: 3}),
    Sampling(watermark=Watermark()),
]


def test_latent_attention_with_keys_and_values_of_one_size_runs_as_plain_attention(tmp_path):
    folder = make_tiny(tmp_path, **tiny_config("glm4_moe_lite"))
    backend, tokens = load_torch(folder), TOKENS[:7]
    [result] = backend.step([Chunk(0, tokens, 0, 6, 7, Sampling(), scored=range(6))])
    wanted = Oracle(folder).token_logprobs(tokens)
    assert [choice.logprob for choice in result.scored] == pytest.approx(wanted, abs=1e-3)
    facts = read_facts(open_checkpoint(str(folder), Cache()))
    needs = make_plan(facts, Hardware("cpu"), PlanOptions("torch-xla")).needs
    assert needs.per_token == 2 * 4 * (20 + 20) * 4  # Layers, heads, a key and a value, float32.


def test_after_ready_nothing_compiles_and_nothing_falls_back_to_the_host(tmp_path):
    folder = make_tiny(tmp_path, "mixtral", num_local_experts=2, sliding_window=19)
    backend = load_torch(folder, least_bucket=16, run_ahead=True)
    from torch_xla.debug import metrics

    compiled = metrics.counter_value("UncachedCompile")
    assert compiled
    metrics.clear_all()
    backend.runner.run_largest_step()  # As a TPU's start ends.
    for number in range(15):
        sampling = dataclasses.replace(OPTIONS[number % 5], seed=number)
        histories = [TOKENS[slot : slot + 2 + number] for slot in range(1 + number % 4)]
        backend.step([Chunk(n, h, 0, 1, len(h), sampling) for n, h in enumerate(histories)])
        chunks = [Chunk(n, h, 1, len(h), len(h), sampling, True) for n, h in enumerate(histories)]
        chunks[0].allowed = b"\xff" * 9 if number % 7 == 6 else None
        for _ in range(3):
            for chunk, result in zip(chunks, backend.step(chunks), strict=True):
                chunk.history.append(result.drawn[0].token)
                chunk.start, chunk.end = chunk.end, chunk.end + 1
        for slot in range(4):
            backend.release(slot)
    assert metrics.counter_value("CachedCompile")
    assert not metrics.counter_value("UncachedCompile")
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (5, 2.0)])
def test_the_tpu_kernels_inputs_give_torch_xlas_reference_plain_attention(window, softcap):
    device()
    from arriero.backends.torch.attention.interface import Layer
    from arriero.backends.torch.devices import xla

    layer = Layer(9, 3, 24, 0.2, window, softcap)  # The kernel takes neither size as it is.
    shapes, pages = Shapes(Capacity(4, 64, 256, 64, 4, 8), least_bucket=16), Pages(4, 32, 8)
    spans = [Span(2, 17, [1], []), Span(0, 0, [1] * 40, []), Span(1, 8, [1] * 3, [])]
    for span in spans:
        pages.extend(span.slot, span.start + len(span.tokens))
    bucket, buffer = lay_out(spans, pages, shapes)
    step = step_packing(shapes, bucket).parts(torch.tensor(buffer))
    plain, inputs, expected = plain_attention(
        layer, spans, pages, bucket, torch.float32, keeps_all=True
    )
    cache = torch.zeros(33, 8, *xla.kernel_cache_shape(layer))
    assert cache.shape[2:] == (8, 128)
    cache[:, :, :6, :24] = plain.view(33, 8, 6, 24)

    output = xla.ragged_kernel(step, layer, cache, *inputs, use_kernel=False)
    torch.testing.assert_close(output.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "feature"), [("gpt_oss", "attention sinks"), ("llama4_text", "chunked attention")]
)
def test_what_the_tpus_kernel_lacks_is_refused_whatever_the_facts_say(family, feature, tmp_path):
    started = device()
    from arriero.backends.torch.serving import prepare

    with pytest.raises(ModelError, match=f"has {feature}, which torch-xla lacks"):
        prepare(Oracle(make_kind(tmp_path, family)).model, started, 256, lora_ranks=0)


def test_a_server_answers_and_never_loads_the_tpus_library(tmp_path):
    folder = make_tiny(tmp_path / "model", "phi3")
    expected, lead = Oracle(folder).greedy(TOKENS[:30], 8)
    assert lead > 0.01
    flags = ["--backend=torch-xla", "--max-batch-prefill-tokens=16", f"--cache-dir={tmp_path}"]
    watch = tripwire(tmp_path) | NO_CLOUD | {"PJRT_DEVICE": "TPU"}
    assert trips("import torch_xla; torch_xla.device()", watch)
    with Serving(folder, *flags, "--max-batch-size=4", env=watch) as server:
        assert server.http.get("/info").json()["backend"] == "torch-xla"
        body = {"prompt": TOKENS[:30], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        assert text == Oracle(folder).tokenizer.decode(expected, skip_special_tokens=True)
        assert TRIPPED not in server.log
