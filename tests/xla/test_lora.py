"""LoRA on torch-xla, against merged weights in transformers."""

from tests.support.checkpoints import make_tiny
from tests.support.paged_lora import RANKS, MergedOracle, lora_errors
from tests.support.torch_backend import load_torch


def test_adapters_share_steps_and_loading_one_compiles_nothing(tmp_path):
    base = make_tiny(tmp_path, num_hidden_layers=1)
    backend, oracle = load_torch(base, lora_ranks=RANKS, run_ahead=True), MergedOracle(base)
    from torch_xla.debug import metrics

    metrics.clear_all()
    assert max((errors := lora_errors(backend, oracle.adapters, oracle)).values()) < 1e-3, errors
    assert metrics.counter_value("CachedCompile")
    assert not metrics.counter_value("UncachedCompile")
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]
