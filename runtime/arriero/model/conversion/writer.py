"""Writes a checkpoint as a GGUF file that stock llama.cpp loads."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from arriero.errors import ModelError
from arriero.model.architectures.llama_config import EMBEDDING, HEAD, ModelConfig
from arriero.model.architectures.rope import MAX_POSITIONS
from arriero.model.conversion import q8_0, tensors
from arriero.model.conversion.vocabulary import UnsupportedTokenizerError, write_vocabulary
from arriero.model.formats.gguf_header import WINDOW_KEY
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.generation_config import generation_config_to_gguf
from arriero.model.quantization.tensor import LogicalTensor
from arriero.planning.architectures import NATIVE_FAMILIES
from arriero.progress import byte_progress

# Increment this when a change to the output makes cached conversions invalid.
CONVERTER_VERSION = 1

_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
WRITTEN_TYPES = tuple(_FILE_TYPES)

_BLOCK_WEIGHTS = 1 << 18  # Few enough that numpy's passes over a block stay in the CPU's cache.
_MAX_THREADS = 8  # More would only wait for the one that reads and writes.

_Job = Callable[[], bytes]
Output = tuple[tuple[int, ...], str, Iterable[_Job]]
"""A tensor's shape, its type, and the jobs that give its data. It is read only as it is written."""


def converted_context_length(config: ModelConfig) -> int:
    """llama.cpp runs these families with no sliding window, which is right only inside it."""
    return min(config.context_length, config.sliding_window or MAX_POSITIONS)


def write_gguf(
    checkpoint: SafetensorsCheckpoint,
    path: Path,
    dtype: str,
    need_tokenizer: bool = True,
    threads: int = 1,
) -> None:
    """`dtype` is one of `WRITTEN_TYPES`."""
    config, writer = checkpoint.config, new_decoder_writer(checkpoint, path, dtype)
    _write_sampling_defaults(writer, checkpoint)
    try:
        write_vocabulary(writer, checkpoint.tokenizer_files())
    except UnsupportedTokenizerError:
        if need_tokenizer:
            raise
        writer.add_tokenizer_model("none")

    stored = dict(checkpoint.tensors)  # Checks the headers before any long download.
    paths = fetch_weights(checkpoint)
    if config.tied and HEAD in stored and _tensors_equal(paths, stored[HEAD], stored[EMBEDDING]):
        del stored[HEAD]
    outputs = decoder_outputs(config, stored, paths, dtype)
    write_outputs(writer, path, outputs, checkpoint.name, threads)


def new_writer(
    checkpoint: SafetensorsCheckpoint, path: Path, architecture: str, dtype: str
) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(Path(checkpoint.name).name or "model")
    writer.add_file_type(_FILE_TYPES[dtype])
    if dtype == "Q8_0":
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    return writer


def new_decoder_writer(
    checkpoint: SafetensorsCheckpoint, path: Path, dtype: str
) -> gguf.GGUFWriter:
    config = checkpoint.config
    architecture = NATIVE_FAMILIES[config.family]
    if config.rope.type == "llama3" and architecture != "llama":
        raise ModelError(f"GGUF has no llama3 RoPE scaling for {config.family}; use yarn.")
    writer = new_writer(checkpoint, path, architecture, dtype)
    _write_dimensions(writer, config)
    return writer


def fetch_weights(checkpoint: SafetensorsCheckpoint) -> dict[str, Path]:
    names = checkpoint.weight_files
    return dict(zip(names, checkpoint.files.fetch_all(names), strict=True))


def decoder_outputs(
    config: ModelConfig, stored: dict[str, LogicalTensor], paths: dict[str, Path], dtype: str
) -> dict[str, Output]:
    architecture = NATIVE_FAMILIES[config.family]
    gguf_name = tensors.gguf_namer(architecture, config.layers)
    outputs: dict[str, Output] = {}
    if config.rope.type == "llama3":
        divisors = np.array(config.rope.llama3_divisors(config.head_dim), "<f4")
        outputs["rope_freqs.weight"] = (divisors.shape, "F32", [divisors.tobytes])
    for name, tensor in stored.items():
        permuted = architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")
        head_dim = config.head_dim if permuted else None
        outputs[gguf_name(name)] = output(paths, name, tensor, dtype, head_dim)
    return outputs


def output(
    paths: dict[str, Path],
    name: str,
    tensor: LogicalTensor,
    dtype: str,
    permuted_head_dim: int | None = None,
) -> Output:
    kind = _tensor_type(tensor.shape, dtype)
    return tensor.shape, kind, _encoding_jobs(paths, name, tensor, kind, permuted_head_dim)


def write_outputs(
    writer: gguf.GGUFWriter, path: Path, outputs: dict[str, Output], model: str, threads: int
) -> None:
    """Writes the whole file. `outputs` has GGUF's names."""
    total = 0
    for name, (shape, kind, _) in outputs.items():
        ggml_type = gguf.GGMLQuantizationType[kind]
        group_weights, group_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        nbytes = math.prod(shape) // group_weights * group_bytes
        total += nbytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, ggml_type)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    # The data is appended in blocks: GGUFWriter takes only whole tensors, of up to several GB.
    threads = min(threads, _MAX_THREADS)
    with (
        path.open("r+b") as file,
        byte_progress(f"Converting {model}", total, "Converting") as report,
        ThreadPoolExecutor(threads) as pool,
    ):
        file.seek(0, os.SEEK_END)  # Mode "ab" would recreate a deleted file, without its header.
        done = 0
        for _, _, tensor_jobs in outputs.values():
            writer.write_padding(file, file.tell())
            for block in _results(tensor_jobs, pool, ahead=2 * threads):
                done += file.write(block)
                report(done)
        writer.write_padding(file, file.tell())


def _tensor_type(shape: tuple[int, ...], dtype: str) -> str:
    """As in llama.cpp, vectors are F32, and a matrix whose rows Q8_0 cannot divide is F16."""
    if len(shape) != 2:
        return "F32"
    return "F16" if dtype == "Q8_0" and shape[1] % q8_0.GROUP else dtype


def _encoding_jobs(
    paths: dict[str, Path],
    name: str,
    tensor: LogicalTensor,
    dtype: str,
    permuted_head_dim: int | None,
) -> Iterator[_Job]:
    rows = permuted_head_dim or 1
    for block in tensors.read_tensor(paths.__getitem__, tensor, rows, _BLOCK_WEIGHTS):
        if permuted_head_dim:
            block = tensors.permute_qk(block, permuted_head_dim)
        yield partial(tensors.encode, block, dtype, name)


def _results(jobs: Iterable[_Job], pool: ThreadPoolExecutor, ahead: int) -> Iterator[bytes]:
    """In order. `pool.map` would read the whole tensor into memory first."""
    pending: deque[Future[bytes]] = deque()
    for job in jobs:
        pending.append(pool.submit(job))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _tensors_equal(paths: dict[str, Path], first: LogicalTensor, second: LogicalTensor) -> bool:
    blocks = (tensors.read_tensor(paths.__getitem__, tensor) for tensor in (first, second))
    return all(np.array_equal(one, other) for one, other in zip(*blocks, strict=True))


def _write_dimensions(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(converted_context_length(config))
    if config.sliding_window:
        writer.add_uint32(WINDOW_KEY, config.sliding_window)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)

    rope = config.rope
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope.theta)
    if rope.type in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.type))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.original_context)
        if rope.attention_factor:
            # llama.cpp multiplies the paper's scale by this key; transformers replaces it.
            default_scale = 1 + 0.1 * math.log(rope.factor)
            writer.add_rope_scaling_attn_factors(rope.attention_factor / default_scale)


def _write_sampling_defaults(writer: gguf.GGUFWriter, checkpoint: SafetensorsCheckpoint) -> None:
    # An invalid generation config is reported by the server, and only if it uses the values.
    with contextlib.suppress(ModelError):
        for key, value in generation_config_to_gguf(checkpoint.generation_config()).items():
            if isinstance(value, int):
                writer.add_int32(key, value)
            else:
                writer.add_float32(key, value)
