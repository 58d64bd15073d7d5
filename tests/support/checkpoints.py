"""Small models made on the spot, changed copies of models, and ways to run them in this process."""

import contextlib
import json
import math
import shutil
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import tokenizers

from arriero.backends import conversion
from arriero.backends.contract import Chunk, Sampling
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.plans import load_llamacpp

ONE_THREAD = LlamaCppSettings(n_threads=1, n_threads_batch=1)
BOS, END_OF_TEXT, EOM, EOT = range(4)
TOKENS = np.random.default_rng(0).integers(4, 384, 200).tolist()
"""A prompt for any tiny model."""
CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def _tiny_tokenizer():
    """Made as Llama 3's is, with 384 entries."""
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = steps.Sequence(
        [
            steps.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated"),
            steps.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|begin_of_text|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"],
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", BOS)]
    )
    return tokenizer.to_str()


def make_tiny(folder, family="llama", dtype="float32", shard_size="1GB", **config):
    """A seeded checkpoint written by transformers, with weights so large that mistakes show."""
    import torch
    import transformers

    defaults = {
        "vocab_size": 400,  # Padded beyond the tokenizer, as most are.
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": BOS,
        "eos_token_id": END_OF_TEXT,
        "pad_token_id": None,
    }
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **defaults | config)
    )
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 1.3 / math.sqrt(weight.shape[1]) if weight.dim() == 2 else 0.3
            weight.normal_(1.0 if "norm" in name else 0.0, spread, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    add_tokenizer(folder)
    return folder


def add_tokenizer(folder):
    (folder / "tokenizer.json").write_text(_tiny_tokenizer())
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token="<|begin_of_text|>",
        eos_token="<|end_of_text|>",
        chat_template=TEMPLATE,
    )


def edit_json(path, /, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | changes))


def copy_with(source, folder, /, drop=(), **config):
    """A copy with changes to config.json. Large weights are linked."""
    folder.mkdir(parents=True)
    for path in source.iterdir():
        if path.stat().st_size > 50 << 20:
            (folder / path.name).symlink_to(path)
        elif path.is_file():
            shutil.copyfile(path, folder / path.name)
    edit_json(folder / "config.json", drop, **config)
    return folder


def edit_tensors(folder, change):
    """`change` gets the dictionary of tensors."""
    import safetensors.torch

    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


def to_gguf(folder, path, weight_type="F32"):
    conversion.convert(open_checkpoint(str(folder), Cache()), path, weight_type, threads=1)
    return path


def rewrite_gguf(source, path, changes=None, parts=1, float64=()):
    """A copy by the gguf package's own reader and writer. A change to None drops the key.

    The F32 tensors named in `float64` are stored as F64.
    """
    reader, changes = gguf.GGUFReader(source), changes or {}
    per_part = math.ceil(len(reader.tensors) / parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=per_part)
    del writer.kv_data[0]["general.architecture"]
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    for tensor in reader.tensors:
        if tensor.name in float64:
            writer.add_tensor(tensor.name, tensor.data.astype(np.float64))
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def running(model, cache, weight_type=None, rope=None, settings=ONE_THREAD, **sizes):
    checkpoint = open_checkpoint(str(model), cache, rope=rope)
    loaded = load_llamacpp(
        checkpoint, cache, settings, RequestedLimits(slots=2, **sizes), weight_type
    )
    try:
        yield loaded
    finally:
        loaded.backend.close()


def token_logprobs(model, cache, weight_type=None, tokens=TOKENS, **options):
    """Of each token but the first, given those before it."""
    with running(model, cache, weight_type, kv_cache_tokens=1024, **options) as loaded:
        backend, scores = loaded.backend, []
        assert len(tokens) <= backend.capacity.sequence_tokens
        for start in range(0, len(tokens) - 1, backend.capacity.step_outputs):
            end = min(start + backend.capacity.step_outputs, len(tokens) - 1)
            chunk = Chunk(0, tokens, start, end, len(tokens), Sampling(), scored=range(start, end))
            scores += [choice.logprob for choice in backend.step([chunk])[0].scored]
    return np.array(scores)


def distance(ours, theirs):
    assert ours.shape == theirs.shape
    return float(np.abs(ours - theirs).max())
