"""A model's files with a token for each tag of our templates, as real models have them."""

import json

import tokenizers

from arriero.chat.markup import TAG
from tests.support.tool_calls import TEMPLATES

# As in Qwen's and GLM's vocabularies, these are tokens that are not flagged as special.
_UNFLAGGED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>")
_PLAIN_TEXT = ("</parameter>", "</function>")


def make_marked_model(source, folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tags = {*TAG.findall("".join(TEMPLATES.values())), "<|constrain|>", "<|return|>"}
    tokenizer.add_tokens(list(_UNFLAGGED))
    tokenizer.add_special_tokens(sorted(tags.difference(_UNFLAGGED, _PLAIN_TEXT)))
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = [tokenizer.token_to_id(text) for text in ("<|im_end|>", "<|call|>", "<|return|>")]
    config = json.loads((source / "config.json").read_text())
    config |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": ends}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    return folder
