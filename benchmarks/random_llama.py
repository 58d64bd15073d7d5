"""Writes a GGUF file of Llama 3.1 8B's shape with seeded random weights, to time with no download.

Its text is nonsense, but a token costs what it does in the real model.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from arriero.model.architectures.rope import Rope
from arriero.model.formats.gguf_header import read_gguf_header
from arriero.model.sources.folder import FolderFiles
from arriero.model.tokenizer.gguf_tokenizer import tokenizer_from_gguf
from benchmarks.random_blocks import Type, random_matrix

TYPES = ("Q4_K_M", "Q8_0")
_ROPE = Rope(500_000.0, "llama3", factor=8.0, original_context=8192)
# Not the real 131,072: llama-server would allocate 16 GiB of KV cache for it.
_CONTEXT = 8192


@dataclass(frozen=True)
class Shape:
    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128_256

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads


@dataclass(frozen=True)
class Matrix:
    name: str
    rows: int
    columns: int
    type: Type
    spread: float


def matrices(shape: Shape, weight_type: str) -> Iterator[Matrix]:
    """With the types that llama.cpp's quantizer picks, and spreads that keep activations near 1."""
    usual, finer = (Type.Q4_K, Type.Q6_K) if weight_type == "Q4_K_M" else (Type.Q8_0, Type.Q8_0)
    hidden, wide, layers = shape.hidden, shape.intermediate, shape.layers
    kv = shape.kv_heads * shape.head_dim
    residual = 1 / math.sqrt(2 * layers)
    yield Matrix("token_embd.weight", shape.vocabulary, hidden, usual, 1.0)
    for layer in range(layers):
        middle = layers // 8 <= layer < 7 * layers // 8
        mixed = finer if not middle or (layer - layers // 8) % 3 == 2 else usual
        for name, rows, columns, kind, gain in (
            ("attn_q", hidden, hidden, usual, 1),
            ("attn_k", kv, hidden, usual, 1),
            ("attn_v", kv, hidden, mixed, 1),
            ("attn_output", hidden, hidden, usual, residual),
            ("ffn_gate", wide, hidden, usual, 1),
            ("ffn_up", wide, hidden, usual, 1),
            ("ffn_down", hidden, wide, mixed, residual),
        ):
            yield Matrix(f"blk.{layer}.{name}.weight", rows, columns, kind, gain / columns**0.5)
    yield Matrix("output.weight", shape.vocabulary, hidden, finer, 1 / hidden**0.5)


def write(path: Path, shape: Shape, weight_type: str, donor: Path) -> None:
    """The tokenizer and chat template are those of the GGUF file `donor`, padded with words."""
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{weight_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_dimensions(writer, shape)
    metadata = read_gguf_header(FolderFiles(donor.parent), donor.name).metadata
    _write_tokenizer(writer, metadata, shape.vocabulary)

    norms = [f"blk.{n}.{part}_norm" for n in range(shape.layers) for part in ("attn", "ffn")]
    vectors = {f"{name}.weight": np.ones(shape.hidden, "<f4") for name in [*norms, "output_norm"]}
    vectors["rope_freqs.weight"] = np.array(_ROPE.llama3_divisors(shape.head_dim), "<f4")
    for name, vector in vectors.items():
        writer.add_tensor_info(name, vector.shape, vector.dtype, vector.nbytes)
    for matrix in matrices(shape, weight_type):
        stored = gguf.quant_shape_to_byte_shape((matrix.rows, matrix.columns), matrix.type)
        writer.add_tensor_info(
            matrix.name, stored, np.dtype(np.uint8), math.prod(stored), matrix.type
        )

    rng = np.random.default_rng(0)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for vector in vectors.values():
            writer.write_tensor_data(vector)
        for matrix in matrices(shape, weight_type):
            spreads = np.full(matrix.rows, matrix.spread)
            if matrix.name == "output.weight":
                spreads[_not_text(metadata)] = 0  # A logit of 0 is far below the top 40.
            writer.write_tensor_data(random_matrix(rng, matrix.type, matrix.columns, spreads))
    partial.rename(path)


def _write_dimensions(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(_ROPE.theta)


def _write_tokenizer(writer: gguf.GGUFWriter, metadata: dict[str, Any], size: int) -> None:
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    padding = [f"Ġword{token}" for token in range(len(tokens), size)]  # Ġ is a space.
    writer.add_tokenizer_model(metadata["tokenizer.ggml.model"])
    writer.add_tokenizer_pre(metadata["tokenizer.ggml.pre"])
    writer.add_token_list(tokens + padding)
    writer.add_token_types(kinds + [int(gguf.TokenType.NORMAL)] * len(padding))
    writer.add_token_merges(metadata["tokenizer.ggml.merges"])
    writer.add_bos_token_id(metadata["tokenizer.ggml.bos_token_id"])
    writer.add_eos_token_id(metadata["tokenizer.ggml.eos_token_id"])
    writer.add_add_bos_token(metadata["tokenizer.ggml.add_bos_token"])
    writer.add_chat_template(metadata["tokenizer.chat_template"])


def _not_text(metadata: dict[str, Any]) -> list[int]:
    """Special tokens and parts of characters, which a server may hold back or fail on."""
    tokenizer = tokenizer_from_gguf(metadata, lambda: NotImplemented)
    broken = (token for token in range(tokenizer.size) if "\ufffd" in tokenizer.decode([token]))
    return [*tokenizer.special_ids, *broken]
