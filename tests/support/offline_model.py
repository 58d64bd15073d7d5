"""A stand-in for SmolLM2 that needs no download: a tokenizer of its shape, and no weights."""

import itertools
import json
import string
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

_VOCAB_SIZE = 49152
# Tests count on these being one token each, as they are for SmolLM2.
_WORDS = "hello hi yes ok word is here you one two three four five six seven eight nine ten"
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _tokenizer():
    """Byte-level BPE, trained on the licence and filled up with made-up words."""
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<repo_name>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(Path(__file__).parents[2] / "LICENSE")], trainer)
    content = json.loads(tokenizer.to_str())
    vocab = content["model"]["vocab"]
    vocab.setdefault("Ã©", len(vocab))  # The two bytes of é.
    for word in f"{_WORDS} {_WORDS.title()}".split():
        for token in (word, f"Ġ{word}"):  # Ġ is byte-level BPE's space.
            vocab.setdefault(token, len(vocab))
    filler = (
        "Ġ" + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    while len(vocab) < _VOCAB_SIZE:
        vocab.setdefault(next(filler), len(vocab))
    return content


def make_offline_model(folder):
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    for name, content in {
        "config.json": _CONFIG,
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": special | {"chat_template": _CHAT_TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")  # No tensors.
    return folder
