"""Tiny models with latent attention, and steps for their layers."""

import torch
import transformers

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Span, lay_out, step_packing
from arriero.backends.paged.pages import Pages
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.layers.base import StepContext

_SIZES = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS |= {"n_group": 1, "topk_group": 1}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
_YARN |= {"mscale": 0.7, "mscale_all_dim": 1.0, "rope_theta": 1e4}
# With few heads, many scores would be exactly 0, and which of those are chosen is arbitrary.
_INDEXER = {"index_topk": 11, "index_n_heads": 20, "index_head_dim": 24}
VARIANTS = {
    "deepseek_v3": _EXPERTS | {"rope_parameters": _YARN, "attention_bias": True},
    "deepseek_v3 without q_lora_rank": _EXPERTS | {"q_lora_rank": None, "rope_interleave": False},
    "deepseek_v2": _EXPERTS | {"rope_parameters": _YARN},
    "axk1": _EXPERTS,
    "glm4_moe_lite": _EXPERTS,
    "longcat_flash": {"n_routed_experts": 4, "zero_expert_num": 1, "moe_topk": 2, "head_dim": 8}
    | {"expert_ffn_hidden_size": 16},
    "minicpm3": {},
    "mistral4": _EXPERTS | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "sarvam_mla": _EXPERTS,
    "youtu": {},
    "deepseek_v32": _EXPERTS | _INDEXER | {"rope_parameters": _YARN},
    "glm_moe_dsa": _EXPERTS
    | _INDEXER
    | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
}


def tiny_config(variant):
    """The arguments of `make_tiny`."""
    return {"family": variant.split()[0]} | _SIZES | VARIANTS[variant]


def tiny_model(variant):
    """In memory. Mistral 4 is only ever a text tower, so `make_tiny` has no class for it."""
    options = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 32, "pad_token_id": None}
    options |= {"num_hidden_layers": 2, "num_attention_heads": 4} | tiny_config(variant)
    config = transformers.AutoConfig.for_model(options.pop("family"), **options)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    chance = torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.normal_(float("norm" in name), 1.3 / weight.shape[-1] ** 0.5, generator=chance)
    return model.eval()


class Steps:
    """Lays out steps for three sequences whose pages interleave."""

    def __init__(self, device, context, step_tokens=64):
        self.device, page = device, 8
        pages = 3 * -(-context // page)
        self.shapes = device.shapes(Capacity(3, context, pages * page, step_tokens, 4, page))
        self.pages = Pages(3, pages, page)
        for length in range(page, context + page, page):
            for slot in (2, 0, 1):
                self.pages.extend(slot, min(length, context))

    def __call__(self, *ranges):
        """One range of positions for each slot."""
        spans = [Span(n, own.start, [1] * len(own), []) for n, own in enumerate(ranges) if own]
        bucket, buffer = lay_out(spans, self.pages, self.shapes)
        parts = step_packing(self.shapes, bucket).parts(self.device.send(buffer))
        return StepContext(parts, self.shapes, self.device)


@torch.no_grad()
def attention_error(model, layers, device=None, ends=((30, 3), (31, 24), (32, 25), (35, 26))):
    """The most that `layers` differ from their modules, on two texts in steps up to `ends`."""
    device, seen = device or Device(), {layer.module: [] for layer in layers}

    def record(module, args, kwargs, output):
        seen[module].append((kwargs | dict(zip(["hidden_states"], args, strict=False)), output[0]))

    hooks = [module.register_forward_hook(record, with_kwargs=True) for module in seen]
    for length in ends[-1]:
        tokens = torch.randint(384, (1, length), generator=torch.Generator().manual_seed(length))
        model(tokens.to(device.target), use_cache=False)
    for hook in hooks:
        hook.remove()

    steps, error = Steps(device, context=48), 0.0
    caches = [layer.new_cache(steps.shapes, device, model.dtype) for layer in layers]
    for before, after in zip([(0, 0), *ends], ends, strict=False):
        ranges = list(map(range, before, after))
        step, count = steps(*ranges), sum(map(len, ranges))
        padding = len(step.parts["tokens"]) - count if device.fixed_shapes else 0

        def flat(*texts, ranges=ranges, padding=padding):
            if not isinstance(texts[0], torch.Tensor):
                return tuple(map(flat, *texts))
            own = [text[:, span] for text, span in zip(texts, ranges, strict=True)]
            return torch.cat([*own, texts[0][:, [0] * padding]], dim=1)

        for layer, cache in zip(layers, caches, strict=True):
            inputs, outputs = zip(*seen[layer.module], strict=True)
            names = "hidden_states", "position_embeddings"
            given = {name: flat(*(each[name] for each in inputs)) for name in names}
            difference = layer.forward(step, cache, **given)[0] - flat(*outputs)
            error = max(error, float(difference[:, :count].nan_to_num(1e9).abs().max()))
    return error
