"""A tiny hybrid model as files, and on the torch backend."""

from tests.support.checkpoints import add_tokenizer
from tests.support.torch_backend import load_torch


def save_hybrid(folder, family, **changes):
    """Returns transformers' model of it."""
    from tests.support.recurrent import hybrid_config, tiny_hybrid

    model = tiny_hybrid(hybrid_config(family, vocab_size=384, **changes))
    model.save_pretrained(folder)
    add_tokenizer(folder)
    return model


def load_hybrid(folder, sizes):
    save_hybrid(folder, "qwen3_5_text")
    return load_torch(folder, sizes=sizes, run_ahead=True)
