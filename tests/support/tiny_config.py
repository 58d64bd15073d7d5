"""Shrinks any config.json, and keeps every kind of layer that it has."""

from tests.support.checkpoints import BOS, END_OF_TEXT

VOCABULARY = 416  # Padded beyond the tokenizer, as most are.
CONTEXT = 8192
WINDOW = 24  # For windows, chunks and sparse attention. Well below the length of a test's text.
BLOCK = 32  # Of quantization scales, so that a matrix has several.

_LEAST_LAYERS = 6  # Gemma's first layer of full attention is its sixth.
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
_LAYER_LISTS = ("layers_block_type", "hybrid_override_pattern")  # These may stand for the count.

# No key becomes larger than it was, and one that is 0 or null stays so.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    CONTEXT: "max_position_embeddings n_positions",
    256: "original_max_position_embeddings mamba_d_ssm",
    128: "hidden_size n_embd d_model out_hidden_size text_hidden_size intermediate_size_mlp",
    96: "intermediate_size ffn_dim n_inner shared_intermediate_size dense_intermediate_size",
    64: """moe_intermediate_size shared_expert_intermediate_size share_expert_dim q_lora_rank
        moe_shared_expert_intermediate_size moe_latent_size global_head_dim o_lora_rank""",
    48: "qk_head_dim",
    32: """head_dim swa_head_dim kv_lora_rank qk_nope_head_dim index_head_dim linear_key_head_dim
        hidden_size_per_layer_input mm_hidden_size vt_hidden_size vt_intermediate_size
        projector_input_dim projector_output_dim vision_output_dim mamba_d_head""",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size index_topk floor_scale",
    16: """v_head_dim swa_v_head_dim qk_rope_head_dim rotary_dim linear_value_head_dim chunk_size
        mamba_head_dim ssm_state_size mamba_d_state index_n_heads""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_num_heads
        linear_num_value_heads mamba_n_heads""",
    4: """num_attention_heads swa_num_attention_heads n_head num_heads swa_num_key_value_heads
        vt_num_attention_heads""",
    2: """num_key_value_heads num_experts_per_tok experts_per_token top_k_experts moe_top_k n_group
        n_groups linear_num_key_heads o_groups""",
    1: "num_global_key_value_heads topk_group num_kv_shared_layers vt_num_hidden_layers",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}


def shrink(config):
    return _shrink_model(config, _LEAST_LAYERS)


def shrink_tower(config):
    tower = _shrink_model(config, least_layers=1)
    return tower | {"deepstack_visual_indexes": []} if "deepstack" in str(tower) else tower


def _shrink_model(config, least_layers):
    layers = next((config[key] for key in _LAYER_COUNTS if config.get(key)), 0)
    layers = layers or next((len(config[key]) for key in _LAYER_LISTS if config.get(key)), 0)
    per_layer = {
        key: value
        for key, value in config.items()
        if (isinstance(value, list) or key in _LAYER_LISTS) and 0 < layers <= len(value or ())
    }
    per_layer = {key: value for key, value in per_layer.items() if layers > least_layers}
    firsts = [value.index(kind) + 1 for value in per_layer.values() for kind in value]
    kept = min(layers, max([least_layers, *firsts]))
    tiny = {key: _shrink_value(key, value) for key, value in config.items()}
    tiny |= {key: value[:kept] for key, value in per_layer.items()}
    tiny |= {key: kept for key in _LAYER_COUNTS if config.get(key)}
    if config.get("vocab_size"):  # Its default may be beyond the new vocabulary.
        tiny["pad_token_id"] = VOCABULARY - 1
    if config.get("kv_lora_rank"):  # Latent attention gives each query head a key of its own.
        tiny["num_key_value_heads"] = tiny["num_attention_heads"]
    if config.get("attention_chunk_size") and config.get("model_type") == "llama4_text":
        tiny["floor_scale"] = WINDOW  # Its temperature first changes at this position.
    return tiny


def _shrink_value(key, value):
    if key == "quantization_config":
        return _shrink_blocks(value)
    if key == "text_config" and value:
        return _shrink_model(value, _LEAST_LAYERS)
    if isinstance(value, dict):
        return shrink_tower(value)
    if str(key).endswith(("_token_id", "_token_index")) and value is not None:
        return {"bos_token_id": BOS, "eos_token_id": END_OF_TEXT}.get(key, VOCABULARY - 1)
    if key == "mrope_section":
        return [2, 1, 1]
    return min(value, _SIZE_OF[key]) if key in _SIZE_OF and type(value) is int else value


def _shrink_blocks(value, key=""):
    if isinstance(value, dict):
        return {name: _shrink_blocks(each, name) for name, each in value.items()}
    if key in ("weight_block_size", "block_structure") and value:
        return [min(size, BLOCK) for size in value]
    return min(value, BLOCK) if key == "group_size" and value else value
