"""Mixtures of experts on a GPU, with no wait for the host, so that CUDA graphs can hold them."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from transformers.integrations.moe import ExpertsInterface

from arriero.backends.torch.kernels.grouped_matmul import Routing, grouped_matmul, sort_by_expert
from arriero.backends.torch.model.fusion import local
from arriero.backends.torch.quantization.weight import QuantizedWeight

TRITON_EXPERTS = "arriero_triton"


def experts_implementation(capability: tuple[int, int], model: Any) -> str:
    """torch's `grouped_mm` where it is one kernel. Elsewhere it loops over experts on the host."""
    # transformers counts pairs with `histc`, which reads its range on the host if a rank has one.
    one_expert = any(getattr(module, "num_experts", 0) == 1 for module in model.modules())
    one_kernel = capability[0] in (9, 10) and model.dtype == torch.bfloat16
    return "grouped_mm" if one_kernel and not one_expert else TRITON_EXPERTS


def triton_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`hidden` is [tokens, size]. `chosen` and `weights` are [tokens, top k]."""
    count = len(experts.down_proj)  # On this rank. A choice of another rank's has no weight.
    routing = sort_by_expert(chosen, count)

    def own_choices() -> Tensor:
        return chosen.flatten().clamp(max=count - 1)

    def project(name: str, inputs: Tensor) -> Tensor:
        output = _by_expert(inputs, getattr(experts, name), experts.is_transposed, chosen, routing)
        if experts.has_bias:
            output += getattr(experts, f"{name}_bias")[own_choices()]
        return output

    if experts.has_gate:
        inner = experts._apply_gate(project("gate_up_proj", hidden))
    else:
        inner = experts.act_fn(project("up_proj", hidden))
    each = project("down_proj", inner)
    if getattr(experts, "has_post_expert_norm", False):
        each = experts._apply_post_expert_norm(each, own_choices())
    return (weights.to(each.dtype)[:, None] @ each.view(*chosen.shape, -1))[:, 0]


ExpertsInterface.register(TRITON_EXPERTS, triton_experts)


def _by_expert(
    inputs: Tensor, matrices: Tensor, transposed: bool, chosen: Tensor, routing: Routing
) -> Tensor:
    if isinstance(matrices, QuantizedWeight):
        return matrices.by_expert(inputs, chosen.flatten(), routing)
    return grouped_matmul(inputs, matrices.mT if transposed else matrices, routing)


def is_transposed(module: Any) -> bool | None:
    """Whether its matrices are [experts, inputs, outputs]. None unless we can run these experts."""
    return type(module).__name__ == "Llama4TextExperts" or getattr(module, "is_transposed", None)


def use_own_experts(module: Any) -> None:
    """Makes this one module take `triton_experts`, whatever the rest of the model takes."""
    if hasattr(module, "config"):
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = TRITON_EXPERTS


def route_llama4(model: Any, only_quantized: bool = False) -> None:
    """transformers runs each of Llama 4's experts on every token, with zeros for most."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe":
            matrices = module.experts.gate_up_proj, module.experts.down_proj
            if not only_quantized or any(isinstance(each, QuantizedWeight) for each in matrices):
                module.forward = partial(_llama4_moe, module)


def _llama4_moe(moe: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """A router's score scales an expert's input, and each rank has a slice of every expert."""
    hidden, experts = hidden.reshape(-1, moe.hidden_dim), moe.experts
    scores, logits = moe.router(hidden)
    weights, chosen = scores.topk(moe.top_k, dim=1)
    routing = sort_by_expert(chosen, moe.num_experts)
    inputs = (hidden[:, None] * weights[:, :, None]).flatten(0, 1)
    gate, up = _by_expert(inputs, local(experts.gate_up_proj), True, chosen, routing).chunk(2, -1)
    each = _by_expert(up * experts.act_fn(gate), local(experts.down_proj), True, chosen, routing)
    routed = each.view(*chosen.shape, -1).sum(1)
    if gate.shape[1] < experts.expert_dim:
        distributed.all_reduce(routed)
    return moe.shared_expert(hidden) + routed, logits
