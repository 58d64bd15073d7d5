"""Latent attention and its indexer against their definitions: in Triton, and in blocks on a CPU."""

import pytest
import torch

from arriero.backends.torch.attention import work
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.layers.latent import cpu, gpu
from arriero.backends.torch.layers.latent.dense import latent_step
from arriero.backends.torch.layers.registry import cached_layers
from tests.support.latent import Steps, attention_error, tiny_model
from tests.support.triton_device import DEVICE, DTYPES, needs_gpu, triton_device

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


@pytest.fixture(params=["triton", "cpu"])
def device(request, monkeypatch):
    """With limits so small that each loop runs several times."""
    for module, limits in {
        cpu: {"_BLOCK_KEYS": 16, "_BLOCK_VALUES": 1500},
        gpu: {"_BUSY_PROGRAMS": 4, "_MERGED_AT_ONCE": 2, "_LEAST_SPLIT_KEYS": 8},
        work: {"_LEAST_SPLIT_KEYS": 16},
    }.items():
        for name, value in limits.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(gpu, "_CHOSEN_AT_ONCE", 64)
    monkeypatch.setattr(gpu, "_SCORE_BYTES", 4 * 144 * 3)
    return triton_device(monkeypatch) if request.param == "triton" else Device()


class Case:
    """A step, whose caches are NaN wherever its sequences have no token."""

    def __init__(self, device, ranges, dtype, context=144, step_tokens=64):
        steps = Steps(device, context, step_tokens)
        step, page = steps(*ranges), steps.shapes.page_tokens
        self.paged, self.dtype, self.target = latent_step(step), dtype, device.target
        self.bucket, self._size = len(step.parts["tokens"]), steps.shapes.pages * page
        self._chance = torch.Generator().manual_seed(0)
        self.entries = []
        """For each of the step's tokens, those of all its keys."""
        for table, own in zip(steps.pages.of_slot, ranges, strict=False):
            entries = (torch.tensor(table)[:, None] * page + torch.arange(page)).flatten()
            self.entries += [entries[: position + 1].to(self.target) for position in own]

    def normal(self, *shape):
        return torch.randn(*shape, generator=self._chance).to(self.target, self.dtype)

    def cache(self, size):
        cache, held = self.normal(self._size, size) * torch.nan, torch.cat(self.entries).unique()
        return cache.index_copy_(0, held, self.normal(len(held), size))

    def assert_attends(self, heads, size, rope, keys, chosen=None):
        cache, scale = self.cache(size + rope), (size + rope) ** -0.5
        queries = self.normal(heads, self.bucket, size + rope).transpose(0, 1)
        output = self.paged.attend(cache, *queries.split([size, rope], dim=2), scale, chosen)
        for token, entries in enumerate(keys):
            held = cache[entries].double()
            expected = (scale * queries[token].double() @ held.T).softmax(1) @ held[:, :size]
            assert (output[token] - expected).abs().max() < TOLERANCES[self.dtype], token
        assert not output[len(keys) :].any()

    def assert_attends_sparsely(self, most, index_heads, index_size, *sizes):
        cache = self.cache(index_size)
        queries = self.normal(self.bucket, index_heads + 1, index_size)[:, :-1]
        weights = self.normal(self.bucket, index_heads).float()
        chosen, keys = self.paged.choose(cache, queries, weights, most), list(self.entries)
        for token, entries in enumerate(self.entries):
            if len(entries) <= most:
                continue
            scores = weights[token].double() @ (queries[token].double() @ cache.double().T).relu()
            keys[token] = own = chosen[token].long()
            assert len({*own.tolist()} & {*entries.tolist()}) == most
            best = scores[entries].topk(most).values  # Scores, as tied keys are as good.
            torch.testing.assert_close(scores[own].topk(most).values, best, atol=1e-3, rtol=1e-4)
        self.assert_attends(*sizes, keys, chosen)


@pytest.mark.parametrize(
    ("heads", "dtype", "ranges"),
    [
        (3, DTYPES[0], [range(140, 141), range(27, 45), range(1)]),
        (40, DTYPES[1], [range(130, 131), range(5, 7)]),
        (7, DTYPES[1], [range(19), range(70, 71)]),
    ],
    ids=["a chunk between split tokens", "heads in several programs", "a prompt"],
)
def test_ragged_steps_equal_plain_attention(device, heads, dtype, ranges):
    case = Case(device, ranges, dtype)
    case.assert_attends(heads, 24, 6, case.entries)


@pytest.mark.parametrize(
    ("index_heads", "dtype", "ranges"),
    [
        (5, DTYPES[1], [range(137, 138), range(37, 42), range(1)]),
        (1, DTYPES[0], [range(100, 101)]),
    ],
    ids=["around the limit, in turns", "split, with half of the scores tied"],
)
def test_a_token_attends_to_the_keys_that_score_highest(device, index_heads, dtype, ranges):
    most = 40 if index_heads > 1 else 70
    Case(device, ranges, dtype).assert_attends_sparsely(most, index_heads, 24, 3, 24, 6)


@pytest.mark.parametrize(("variant", "count"), [("deepseek_v3", 1), ("glm_moe_dsa", 2)])
def test_layers_on_the_kernels_equal_their_modules(variant, count, monkeypatch):
    """The second of GLM's layers has no indexer of its own."""
    monkeypatch.setattr(gpu, "_BUSY_PROGRAMS", 1)
    monkeypatch.setattr(gpu, "_CHOSEN_AT_ONCE", 64)
    model, device = tiny_model(variant).to(DEVICE), triton_device(monkeypatch)
    assert attention_error(model, cached_layers(model)[:count], device, [(12, 5), (13, 6)]) < 1e-4


@needs_gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    "ranges", [[range(8999, 9000)], [range(8000, 8001), range(2000, 2100), range(7)]]
)
def test_deepseeks_sizes_in_the_gpus_own_type(heads, ranges, monkeypatch):
    dense, sparse = (
        Case(triton_device(monkeypatch), ranges, torch.bfloat16, 9000, 128) for _ in range(2)
    )
    dense.assert_attends(heads, 512, 64, dense.entries)
    sparse.assert_attends_sparsely(2048, 64, 128, heads, 512, 64)
