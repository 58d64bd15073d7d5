"""Embedders and cross-encoders: tiny seeded ones, real ones, and sentence-transformers' results."""

import json
import math
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.pooling.reading import pooling_tokenizer
from tests.support.checkpoints import CORPUS, END_OF_TEXT, _tiny_tokenizer, edit_json

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

TEXTS = [
    "A",
    "The licensor grants you a copyright license.",
    "  Spaces,\ttabs and\nlines around  ",
    "Crème brûlée costs 12,50 € in 東京 ﬁrst 🙂",
    "You may reproduce and distribute copies of the Work in any medium, with or without changes.",
    "what is a patent?",
]
"""Of mixed lengths. Each fits a tiny model, alone or in one of `PAIRS`."""
PAIRS = [("Who may copy it?", text) for text in TEXTS]

_ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_OLD_MODE_KEYS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@cache
def real_model(name):
    """The folder of a model from the Hub."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*"]))


def _pieces():
    """Characters and frequent words. The library's trainers for these kinds are not repeatable."""
    words = " ".join(CORPUS).lower().split()
    frequent = sorted({w for w in words if w.isalpha()}, key=lambda w: (-words.count(w), w))
    characters = [chr(code) for code in range(33, 127)]
    return characters, [word for word in frequent if len(word) > 1][:150], ["ing", "ed", "er", "es"]


@cache
def _wordpiece():
    characters, words, endings = _pieces()
    texts = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *words]
    texts += [f"##{each}" for each in (*filter(str.isalnum, characters), *endings)]
    vocabulary = {text: token for token, text in enumerate(texts)}
    fast = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    fast.add_special_tokens(texts[:5])
    fast.normalizer = normalizers.BertNormalizer()
    fast.pre_tokenizer, fast.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    fast.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    # Many published files have these settings, which no result may depend on.
    fast.enable_truncation(16)
    fast.enable_padding(length=16)
    return fast.to_str()


@cache
def _byte_level():
    fast = tokenizers.Tokenizer(models.BPE())
    fast.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    fast.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=_ROBERTA_SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    fast.train_from_iterator(CORPUS, trainer)
    fast.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return fast.to_str()


@cache
def _unigram():
    characters, words, endings = _pieces()
    texts = ["▁", *(f"▁{word}" for word in words), *endings, *characters]
    scored = [(text, -3 - rank / 64) for rank, text in enumerate(texts)]
    fast = tokenizers.Tokenizer(models.Unigram([(t, 0.0) for t in _ROBERTA_SPECIALS] + scored, 3))
    fast.add_special_tokens(_ROBERTA_SPECIALS)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    fast.pre_tokenizer, fast.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
    fast.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return fast.to_str()


@cache
def _ending_in_eos():
    """As Qwen3-Embedding's."""
    fast = tokenizers.Tokenizer.from_str(_tiny_tokenizer())
    fast.post_processor = processors.TemplateProcessing(
        "$A <|end_of_text|>", "$A $B <|end_of_text|>", [("<|end_of_text|>", END_OF_TEXT)]
    )
    return fast.to_str()


_ROBERTA = {"pad_token_id": 1, "type_vocab_size": 1, "max_position_embeddings": 130}
# Each family's tokenizer, its class, and what its config has beyond the common keys.
_ENCODERS = {
    "bert": (_wordpiece, "BertTokenizer", {}),
    "electra": (_wordpiece, "BertTokenizer", {"embedding_size": 64}),
    "distilbert": (_wordpiece, "DistilBertTokenizer", {"hidden_dim": 96}),
    "roberta": (_byte_level, "RobertaTokenizer", _ROBERTA | {"layer_norm_eps": 1e-5}),
    "mpnet": (_byte_level, "RobertaTokenizer", _ROBERTA),
    "xlm-roberta": (_unigram, "XLMRobertaTokenizer", _ROBERTA | {"layer_norm_eps": 1e-5}),
}
_DECODER = (_ending_in_eos, "PreTrainedTokenizerFast", {"num_key_value_heads": 2, "head_dim": 16})


def make_network(folder, family="bert", auto_class="AutoModel", dtype="float32", **config):
    """A seeded checkpoint with no sentence-transformers files. It takes 128 tokens."""
    import torch
    import transformers

    make_tokenizer, tokenizer_class, own = _ENCODERS.get(family, _DECODER)
    common = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 96, "pad_token_id": 0}
    common |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
    model = getattr(transformers, auto_class).from_config(
        transformers.AutoConfig.for_model(family, **common | own | config)
    )
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 1.3 / math.sqrt(weight.shape[1]) if weight.dim() == 2 else 0.1
            is_scale = "norm" in name.lower() and name.endswith("weight")
            weight.normal_(float(is_scale), spread, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(make_tokenizer())
    named = {"pad_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    named = {} if family in _ENCODERS else named
    edit_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class, **named)
    return folder


def make_embedder(
    folder,
    family="bert",
    modes=None,
    normalize=True,
    dense=(),
    include_prompt=True,
    prompts=None,
    default_prompt=None,
    max_seq_length=128,
    **config,
):
    """In the layout of most published models. `dense` lists (outputs, "Tanh" or "Identity").

    A family that is no encoder, such as qwen3, is laid out as Qwen3-Embedding is.
    """
    import safetensors.numpy

    make_network(folder, family, **config)
    if family not in _ENCODERS:
        name = json.loads((folder / "config.json").read_text())["architectures"][0]
        edit_json(folder / "config.json", architectures=[name.replace("Model", "ForCausalLM")])
    modes = modes or ["mean" if family in _ENCODERS else "lasttoken"]
    size, paths = config.get("hidden_size", 64), {"": "Transformer"}

    def add(kind, **settings):
        paths[path := f"{len(paths)}_{kind}"] = kind
        if settings:
            (folder / path).mkdir()
            edit_json(folder / path / "config.json", **settings)
        return folder / path

    chosen = {f"pooling_mode_{key}": mode in modes for mode, key in _OLD_MODE_KEYS.items()}
    add("Pooling", word_embedding_dimension=size, include_prompt=include_prompt, **chosen)
    size, random = size * len(modes), np.random.default_rng(0)
    for outputs, activation in dense:
        function = f"torch.nn.{activation}"
        path = add("Dense", in_features=size, out_features=outputs, activation_function=function)
        values = {"weight": (outputs, size), "bias": (outputs,)}
        values = {f"linear.{k}": random.normal(0, size**-0.5, s) for k, s in values.items()}
        values = {name: value.astype(np.float32) for name, value in values.items()}
        safetensors.numpy.save_file(values, path / "model.safetensors")
        size = outputs
    if normalize:
        add("Normalize")
    entries = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=max_seq_length)
    settings = {"prompts": prompts or {}, "default_prompt_name": default_prompt}
    edit_json(folder / "config_sentence_transformers.json", **settings)
    return folder


def make_cross_encoder(folder, family="bert", num_labels=1, **config):
    auto_class = "AutoModelForSequenceClassification"
    return make_network(folder, family, auto_class, num_labels=num_labels, **config)


def open_pooling(model):
    return open_checkpoint(str(model), Cache())


def _no_fallback():
    raise AssertionError("This tokenizer should not need llama.cpp.")


def encode(model, inputs, **options):
    """Our `Encoding` of each text or pair, for a folder or a GGUF file."""
    return pooling_tokenizer(open_pooling(model), _no_fallback).encode(inputs, **options)


def reference_embeddings(folder, texts=TEXTS, **options):
    """[texts, dimensions] in float32, normalized if the model says so."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
    return model.encode(texts, **options)


def reference_logits(folder, pairs=PAIRS):
    import torch
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
    return model.predict(pairs, activation_fn=torch.nn.Identity())


def cosines(ours, theirs):
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    assert ours.shape == theirs.shape
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
