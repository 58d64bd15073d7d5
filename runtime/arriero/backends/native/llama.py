"""The structure of Llama, Mistral, Qwen2 and Qwen3, as a program."""

from collections.abc import Sequence

from arriero.backends.native.adapters import Target
from arriero.backends.native.library import Tensor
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
    """Ends with the logits of the step's output rows, and their draws."""
    hidden = _layers(program, config, weights, frequencies, cache, selects=True)
    logits = program.tensor(config.vocab_size)
    head = weights.matrix("model.embed_tokens" if config.tied else "lm_head")
    program.linear(hidden, weights.norm("model.norm"), (head, logits))
    program.sample(logits)


def build_embedder(
    program: Program,
    config: ModelConfig,
    weights: PackedWeights,
    frequencies: Sequence[float],
    cache: KvCache,
    selects: bool,
) -> Tensor:
    """Returns the last hidden state. If it `selects`, that has only the step's output rows."""
    hidden = _layers(program, config, weights, frequencies, cache, selects)
    program.head_norm(hidden, weights.norm("model.norm"), config.hidden_size)
    return hidden


def _layers(
    program: Program,
    config: ModelConfig,
    weights: PackedWeights,
    frequencies: Sequence[float],
    cache: KvCache,
    selects: bool,
) -> Tensor:
    size = config.head_dim
    hidden, inner = program.tensor(config.hidden_size), program.tensor(config.intermediate_size)
    queries, attended = (program.tensor(config.heads * size) for _ in range(2))
    keys, values = (program.tensor(config.kv_heads * size) for _ in range(2))

    program.embed(weights.matrix("model.embed_tokens"), hidden)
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
        program.rope(queries, keys, angles, interleaved=weights.permutes_qk)
        program.attention((queries, keys, values), attended, cache, layer, config.window_of(layer))
        if selects and layer == config.layers - 1:  # The others have left their keys and values.
            program.select_outputs(hidden, attended)
        program.add_linear(attended, weights.matrix(f"{block}.self_attn.o_proj"), hidden)

        norm = weights.norm(f"{block}.post_attention_layernorm")
        gate, up, down = (weights.matrix(f"{block}.mlp.{n}_proj") for n in ("gate", "up", "down"))
        program.swiglu(hidden, norm, gate, up, inner)
        program.add_linear(inner, down, hidden)
    return hidden


def lora_targets(
    program: Program, config: ModelConfig, weights: PackedWeights
) -> dict[str, Target]:
    """The matrices of the layers that `build` has added, by module name."""
    parts = {matrix.data: part for part, matrix in enumerate(program.parts)}
    permuted = ("q_proj", "k_proj") if weights.permutes_qk else ()
    return {
        name: Target(parts[m.data], m.columns, m.rows, config.head_dim * name.endswith(permuted))
        for name, m in weights.matrices.items()
        if name.startswith("model.layers.")
    }
