"""Each tensor-parallel rank attends for its own heads only."""

import pytest
import torch

from arriero.backends.torch.attention.interface import Layer, dense
from arriero.backends.torch.attention.splitting import among_all_heads, own_heads
from tests.support.attention_kinds import make_kind
from tests.support.checkpoints import TOKENS
from tests.support.numerics import errors
from tests.support.oracle import Oracle
from tests.support.torch_backend import load_torch


def test_sinks_are_split_and_a_lone_kv_head_of_two_sizes_is_copied(tmp_path):
    folder = make_kind(tmp_path, "mimo_v2_flash")
    backend = load_torch(folder, ranks=2)
    try:
        tokens = backend.capacity.total_tokens + backend.capacity.page_tokens
        assert backend.cache_bytes.kv == tokens * 2 * (24 + 8) * 4
        by_case = errors(backend, Oracle(folder), TOKENS[:60])
        assert max(by_case.values()) < 1e-3, by_case
    finally:
        backend.close()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_that_are_passed_all_heads_each_attend_for_a_share(ranks):
    heads = torch.randn(5, 16, 8, generator=torch.Generator().manual_seed(0)).split([8, 4, 4], 1)
    causal = torch.ones(1, 5, 5).tril().bool()

    def attend(queries, keys, values):
        layer = Layer(queries.shape[1], keys.shape[1], 8, 0.3)
        return dense(layer, queries[None], keys[None], values[None], causal)[0]

    parts = [(rank, ranks) for rank in range(ranks)]
    outputs = [among_all_heads(attend(*(own_heads(x, p) for x in heads)), p) for p in parts]
    torch.testing.assert_close(sum(outputs), attend(*heads))
