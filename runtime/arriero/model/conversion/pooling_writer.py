"""Writes an embedder or an encoder's cross-encoder as a GGUF file that stock llama.cpp runs."""

import dataclasses
from pathlib import Path

import gguf

from arriero.errors import ModelError
from arriero.model.conversion import writer as common
from arriero.model.conversion.pooling_vocabulary import write_pooling_vocabulary
from arriero.model.conversion.tensors import gguf_namer
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.formats.safetensors_header import StoredTensor
from arriero.model.pooling import gguf_keys
from arriero.model.pooling.encoder import POSITIONS, TOKEN_TYPES
from arriero.model.pooling.from_safetensors import SafetensorsNetwork, SafetensorsUse
from arriero.model.pooling.tokenizer import from_fast
from arriero.model.pooling.tokenizer_json import fast_tokenizer, gives_token_types
from arriero.model.pooling.weights import EncoderConfig


def write_pooling_gguf(
    checkpoint: SafetensorsCheckpoint, path: Path, dtype: str, threads: int = 1
) -> None:
    """`dtype` is one of `WRITTEN_TYPES`."""
    use = SafetensorsUse(checkpoint, checkpoint.task or "embed")
    network = SafetensorsNetwork(checkpoint)
    pooling, config, stored = use.config, network.config, dict(network.tensors)
    _check_expressible(checkpoint, use, isinstance(config, EncoderConfig))
    fast, token_types = fast_tokenizer(checkpoint), gives_token_types(checkpoint)
    settings = gguf_keys.OwnSettings(
        normalize=pooling.normalize,
        include_prompt=pooling.include_prompt,
        prompts=dict(pooling.prompts),
        default_prompt=pooling.default_prompt,
        dimensions=pooling.dimensions,
        longest_input=checkpoint.facts.context_length,
        gelu=config.gelu if isinstance(config, EncoderConfig) else "erf",
        token_types=token_types,
    )
    if isinstance(config, EncoderConfig):
        writer = common.new_writer(checkpoint, path, "bert", dtype)
        _write_dimensions(writer, config)
    else:
        writer = common.new_decoder_writer(checkpoint, path, dtype)
    is_rank = pooling.task == "rerank"
    kind = gguf.PoolingType.RANK if is_rank else gguf_keys.POOLING_TYPES[pooling.modes[0]]
    writer.add_pooling_type(kind)
    writer.add_string(gguf_keys.SETTINGS_KEY, settings.model_dump_json())
    framing = from_fast(fast, config.vocab_size, token_types)
    write_pooling_vocabulary(writer, checkpoint.tokenizer_files(), fast, framing)
    writer.add_string(gguf_keys.TOKENIZER_KEY, fast.to_str())  # GGUF's own keys lose details.

    paths = common.fetch_weights(checkpoint)
    if not isinstance(config, EncoderConfig):
        outputs = common.decoder_outputs(config, stored, paths, dtype)
    else:
        # llama.cpp counts positions from row 0.
        table, rows = stored[POSITIONS], config.positions - config.first_position
        if not isinstance(table, StoredTensor):
            raise ModelError(
                f"{checkpoint.name} has a quantized table of positions, which cannot be converted; "
                "use the original weights."
            )
        skipped = table.nbytes // config.positions * config.first_position
        stored[POSITIONS] = dataclasses.replace(
            table, offset=table.offset + skipped, shape=(rows, config.hidden_size)
        )
        gguf_name, outputs = gguf_namer("bert", config.layers), {}
        for name, tensor in stored.items():
            own_type = "F32" if name in (POSITIONS, TOKEN_TYPES) else dtype  # As llama.cpp needs.
            outputs[gguf_name(name)] = common.output(paths, name, tensor, own_type)
    if is_rank:
        for name, layer in zip((gguf_keys.POOLER, gguf_keys.CLASSIFIER), use.head(), strict=True):
            for suffix, values in (("weight", layer.weight), ("bias", layer.bias)):
                if values is not None:
                    outputs[f"{name}.{suffix}"] = (values.shape, "F32", [values.tobytes])
    common.write_outputs(writer, path, outputs, checkpoint.name, threads)


def _check_expressible(
    checkpoint: SafetensorsCheckpoint, use: SafetensorsUse, is_encoder: bool
) -> None:
    """llama.cpp would run such a file, and give other results than the model does."""
    modes = use.config.modes
    if checkpoint.modules.listed and checkpoint.modules.pipeline().dense:
        what = "a Dense module"
    elif len(modes) > 1 or modes[0] not in gguf_keys.POOLING_TYPES:
        what = f"the pooling {' + '.join(modes)}"
    elif use.config.task == "rerank" and not (is_encoder and use.uses_classifier):
        what = "a score on its last token"
    else:
        return
    raise ModelError(
        f"{checkpoint.name} has {what}, which GGUF cannot express; serve the checkpoint itself."
    )


def _write_dimensions(writer: gguf.GGUFWriter, config: EncoderConfig) -> None:
    writer.add_context_length(config.positions - config.first_position)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_layer_norm_eps(config.norm_eps)
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.token_types)
