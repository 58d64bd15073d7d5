"""Tiny hybrid models whose states matter, and steps for recurrent layers alone."""

from itertools import accumulate

import torch
import transformers

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 8}
_DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 8}
_QWEN = _DELTA | {"full_attention_interval": 2, "head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 16}
_NEMOTRON = {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "head_dim": 8}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 12}
_NEMOTRON |= {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_latent_size": 16}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 24, "time_step_limit": [0.4, 1e308]}
HYBRIDS = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | _SHARED,
    "qwen3_next": _QWEN | _SHARED | {"linear_conv_kernel_dim": 3},
    "olmo_hybrid": _DELTA,
    "nemotron_h": _NEMOTRON,
    "granitemoehybrid": _MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16}
    | {"num_local_experts": 4, "time_step_limit": [0.0, 0.9]},
    "bamba": _MAMBA | {"attn_layer_indices": [1], "mamba_conv_bias": False, "hidden_act": "gelu"},
    "falcon_h1": _MAMBA
    | {"mamba_d_ssm": 48, "ssm_in_multiplier": 0.7, "ssm_multipliers": [0.5, 1.5, 0.8, 1.2, 0.6]},
    "lfm2": {"full_attn_idxs": [1], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}


def hybrid_config(family, **changes):
    """As config.json would have it."""
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    return {"model_type": family} | SIZES | special | HYBRIDS[family] | changes


def tiny_hybrid(config):
    """The default weights would give states that decay within a few tokens, and hide mistakes."""
    parsed = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(parsed, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-5.0, -1.0, generator=generator)
        else:
            spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.3
            weight.normal_(1.0 if "norm" in name else 0.0, spread, generator=generator)
    return model.eval()


def step_of(chunks, padding=0, device="cpu"):
    """The parts that recurrent layers read. A chunk is (source row, target row, start, end)."""
    sources, targets, firsts, lengths = map(list, zip(*chunks, strict=True))
    counts = [end - start for start, end in zip(firsts, lengths, strict=True)]
    unused = [0] * min(padding, 2)
    parts = {
        "tokens": [0] * (sum(counts) + padding),
        "sequences": [row for row, n in enumerate(counts) for _ in range(n)] + [0] * padding,
        "starts": list(accumulate(counts + unused, initial=0)),
        "sequence_count": [len(chunks)],
        "lengths": lengths + unused,
        "state_sources": sources + unused,
        "state_targets": targets + unused,
    }
    return {name: torch.tensor(v, dtype=torch.int32, device=device) for name, v in parts.items()}
