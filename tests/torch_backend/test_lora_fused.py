"""LoRA inside the fused layers. It needs no PEFT, so that it runs on the cuda image's torch too."""

from arriero.backends.torch import loader
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import make_tiny
from tests.support.jax_backend import PROGRAMS
from tests.support.paged_lora import RANKS, MergedOracle, lora_errors
from tests.support.plans import cpu_plan
from tests.support.triton_device import triton_device

SIZES = RequestedLimits(context_tokens=256, kv_cache_tokens=256, slots=4, step_tokens=16)


def test_adapters_share_steps_on_the_triton_kernels(tmp_path, monkeypatch):
    """On a GPU the steps are CUDA graphs, which were captured before any adapter was loaded."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    base, cache = make_tiny(tmp_path, "qwen3", head_dim=16, **sizes), Cache(PROGRAMS)
    checkpoint, oracle = open_checkpoint(str(base), cache), MergedOracle(base)
    plan = cpu_plan(checkpoint, "torch", "F32", SIZES, max_total_lora_rank=RANKS)
    device = triton_device(monkeypatch)
    backend = loader.load(checkpoint, cache, plan, device, loader.TorchSettings())
    errors = lora_errors(backend, oracle.adapters, oracle, length=1, decodes=1)
    assert max(errors.values()) < 1e-3, errors
