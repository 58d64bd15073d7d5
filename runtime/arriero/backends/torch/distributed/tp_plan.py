"""How a model is split over ranks: transformers' plan, with rules for what that leaves whole."""

from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from transformers.distributed import tensor_parallel as styles
from transformers.distributed.configuration_utils import DistributedConfig

from arriero.backends.torch.layers.recurrent.tp_plans import complete_tp_plan

# gpt-oss has no plan for its attention. In the others, head sizes differ within the model.
_OUR_PLAN = {"gpt_oss", "gemma4_text", "mimo_v2_flash"}


class _NoteHeadSizes(styles.TensorParallelLayer):
    """For an attention module, which transformers visits before its projections."""

    def install_forward(self, module: Any, mesh: Any, **_more: Any) -> Any:
        sizes = module.head_dim, getattr(module, "v_head_dim", module.head_dim)
        for name, size in zip(("k_proj", "v_proj"), sizes, strict=True):
            if projection := getattr(module, name, None):
                projection.head_dim = size
        return module


class _WholeHeads(styles.UnitColwiseParallel):
    """Copies heads that are fewer than the ranks. Its base takes their size from the config."""

    def shard_param(self, module: Any, param: str, mesh: Any, **more: Any) -> None:
        more["config"] = SimpleNamespace(head_dim=module.head_dim)
        super().shard_param(module, param, mesh, **more)  # type: ignore[no-untyped-call]


class _PackedRowwise(styles.PackedRowwiseParallel):
    """Its base splits dimension -1, for which torch 2.9 silently drops the packing.

    Of Llama 4's experts, one rank would then get the gates and another the up projections.
    """

    def shard_param(self, module: Any, param: str, mesh: Any, **more: Any) -> None:
        meta = module._parameters.get(param)
        if meta is None or meta.ndim == 1:
            super().shard_param(module, param, mesh, **more)  # type: ignore[no-untyped-call]
            return
        placement = _StridedShard(dim=meta.ndim - 1, split_factor=self.split_factor)
        split = distribute_tensor(meta, mesh, [placement], src_data_rank=None)
        module._parameters[param] = nn.Parameter(split, meta.requires_grad)


_STYLES: Any = styles.ALL_PARALLEL_STYLES  # type: ignore[attr-defined]
_STYLES.register("arriero_attention", _NoteHeadSizes())
_STYLES.register("arriero_heads", _WholeHeads())
_STYLES.register("packed_rowwise", _PackedRowwise())


def distributed_config(config: Any, ranks: int) -> DistributedConfig:
    """Also completes the plans in `config`."""
    complete_tp_plan(config)
    if experts := getattr(config, "base_model_ep_plan", None):
        # Gemma 4 repeats its MLP's rules here. They would cancel the others, and then be applied
        # only in a model that has experts.
        repeated = config.base_model_tp_plan.items()
        experts = config.base_model_ep_plan = dict(r for r in experts.items() if r not in repeated)
    rules = _attention_rules(config, ranks)
    if config.model_type == "nemotron_h" and not config.tie_word_embeddings:
        rules["lm_head"] = "colwise_gather_output"
    if getattr(config, "hidden_size_per_layer_input", 0):  # Half of a small Gemma's weights.
        rules["model.embed_tokens_per_layer"] = "embedding_rowwise"
    ep_size = ranks if experts else 1
    return DistributedConfig(tp_size=ranks, tp_plan=rules or "auto", ep_size=ep_size)


def _attention_rules(config: Any, ranks: int) -> dict[str, str]:
    """The rules that replace those of the model's own plan."""
    if config.model_type in _OUR_PLAN:
        rules = {"": "arriero_attention", ".q_proj": "colwise", ".o_proj": "rowwise"}
        rules |= dict.fromkeys((".k_proj", ".v_proj"), "arriero_heads")
        return {f"model.layers.*.self_attn{name}": style for name, style in rules.items()}
    if (getattr(config, "num_key_value_heads", None) or ranks) >= ranks:
        return {}
    return {
        f"model.{key}": "unit_colwise"
        for key, style in config.base_model_tp_plan.items()
        if key.endswith((".k_proj", ".v_proj")) and style == "colwise"
    }
