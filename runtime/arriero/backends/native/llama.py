"""The structure of Llama, Mistral, Qwen2 and Qwen3, as a program."""

from collections.abc import Sequence

from arriero.backends.native.adapters import Target
from arriero.backends.native.program import KvCache, Program
from arriero.backends.native.weights import PackedWeights
from arriero.model.architectures.llama_config import ModelConfig


def build(
    program: Program,
    config: ModelConfig,
    weights: PackedWeights,
    frequencies: Sequence[float],
    cache: KvCache,
) -> None:
    """`config` describes a GGUF, in which Mistral is of the llama family."""
    size = config.head_dim
    hidden, inner = program.tensor(config.hidden_size), program.tensor(config.intermediate_size)
    queries, attended = (program.tensor(config.heads * size) for _ in range(2))
    keys, values = (program.tensor(config.kv_heads * size) for _ in range(2))

    embedding = weights.matrix("model.embed_tokens")
    program.embed(embedding, hidden)
    angles = program.angles(frequencies, config.rope.attention_scale)
    for layer in range(config.layers):
        block = f"model.layers.{layer}"
        program.linear(
            hidden,
            weights.norm(f"{block}.input_layernorm"),
            (weights.matrix(f"{block}.self_attn.q_proj"), queries),
            (weights.matrix(f"{block}.self_attn.k_proj"), keys),
            (weights.matrix(f"{block}.self_attn.v_proj"), values),
        )
        if config.family == "qwen3":
            program.head_norm(queries, weights.norm(f"{block}.self_attn.q_norm"), size)
            program.head_norm(keys, weights.norm(f"{block}.self_attn.k_norm"), size)
        program.rope(queries, keys, angles, interleaved=config.family == "llama")
        program.attention((queries, keys, values), attended, cache, layer, config.window_of(layer))
        if layer == config.layers - 1:  # The other tokens have left their keys and values.
            program.select_outputs(hidden, attended)
        program.add_linear(attended, weights.matrix(f"{block}.self_attn.o_proj"), hidden)

        norm = weights.norm(f"{block}.post_attention_layernorm")
        gate, up, down = (weights.matrix(f"{block}.mlp.{n}_proj") for n in ("gate", "up", "down"))
        program.swiglu(hidden, norm, gate, up, inner)
        program.add_linear(inner, down, hidden)

    logits = program.tensor(config.vocab_size)
    head = embedding if config.tied else weights.matrix("lm_head")
    program.linear(hidden, weights.norm("model.norm"), (head, logits))
    program.sample(logits)


def lora_targets(
    program: Program, config: ModelConfig, weights: PackedWeights
) -> dict[str, Target]:
    """The matrices of the layers that `build` has added, by module name."""
    parts = {matrix.data: part for part, matrix in enumerate(program.parts)}
    permuted = ("q_proj", "k_proj") if config.family == "llama" else ()
    return {
        name: Target(parts[m.data], m.columns, m.rows, config.head_dim * name.endswith(permuted))
        for name, m in weights.matrices.items()
        if name.startswith("model.layers.")
    }
