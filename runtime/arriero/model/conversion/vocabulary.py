"""A checkpoint's tokenizer and chat templates, as GGUF metadata."""

import json
from typing import Any

import gguf

from arriero.errors import ModelError
from arriero.model.formats.gguf_header import END_IDS_KEY
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.fast_vocabulary import BYTE_TOKEN
from arriero.model.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from arriero.model.tokenizer.tokenizer_json import TokenizerFiles, flatten_steps


class UnsupportedTokenizerError(ModelError):
    """GGUF cannot describe this tokenizer. Raised before anything is written."""

    def __init__(self) -> None:
        super().__init__(
            "This model's tokenizer splits text in a way that GGUF has no name for, so the file "
            "would tokenize wrongly; serve the checkpoint itself, which uses its tokenizer.json."
        )


def write_vocabulary(writer: gguf.GGUFWriter, files: TokenizerFiles) -> None:
    tokenizer = files.tokenizer()
    spec = json.loads(files.fast.to_str())
    if spec["model"]["type"] != "BPE":
        raise UnsupportedTokenizerError
    merges = spec["model"]["merges"]
    tokens, kinds = _tokens(spec, tokenizer, files.byte_level)

    if files.byte_level:
        pre = _pre_tokenizer_name(spec)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    elif spec["model"]["byte_fallback"]:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        # SentencePiece joins the pair whose result scores highest; BPE, the pair listed first.
        rank = {"".join(pair): index for index, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(rank.get(text, len(merges))) for text in tokens])
        writer.add_add_space_prefix(tokenizer.decode(tokenizer.vocabulary.encode("a")) == " a")
    else:
        raise UnsupportedTokenizerError
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _write_special_tokens(writer, tokenizer, files)

    templates = files.chat_templates()
    if templates:
        writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])


def _tokens(
    spec: dict[str, Any], tokenizer: Tokenizer, byte_level: bool
) -> tuple[list[str], list[gguf.TokenType]]:
    """One entry for each row of the embedding, which is often padded beyond the vocabulary."""
    entries = {
        token: (
            text,
            gguf.TokenType.BYTE
            if not byte_level and BYTE_TOKEN.fullmatch(text)
            else gguf.TokenType.NORMAL,
        )
        for text, token in spec["model"]["vocab"].items()
    }
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.USER_DEFINED
        if added["content"] == spec["model"]["unk_token"]:
            kind = gguf.TokenType.UNKNOWN
        elif added["id"] in tokenizer.special_ids:
            kind = gguf.TokenType.CONTROL
        entries[added["id"]] = (added["content"], kind)
    rows = [entries.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(tokenizer.size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _comparable_steps(pre_tokenizer: Any) -> list[dict[str, Any]]:
    """A pre-tokenizer's steps without `trim_offsets`, which does not affect the tokens."""
    return [
        {k: v for k, v in s.items() if k != "trim_offsets"} for s in flatten_steps(pre_tokenizer)
    ]


def _pre_tokenizer_name(spec: dict[str, Any]) -> str:
    normalizers = {stage["type"] for stage in flatten_steps(spec["normalizer"])}
    for name, pre in PRE_TOKENIZERS.items():
        same = _comparable_steps(json.loads(pre.build().__getstate__())) == _comparable_steps(
            spec["pre_tokenizer"]
        )
        if same and normalizers <= ({"NFC"} if pre.nfc else set()):
            return name
    raise UnsupportedTokenizerError


def _write_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, files: TokenizerFiles
) -> None:
    others = sorted(tokenizer.end_ids - {tokenizer.eos_id})
    eom = next((token for token in others if tokenizer.piece(token) == b"<|eom_id|>"), None)
    # In vocabularies that have both, end-of-turn has a higher id than end-of-text.
    eot = max((token for token in others if token != eom), default=None)
    for add, token in (
        (writer.add_bos_token_id, tokenizer.bos_id),
        (writer.add_eos_token_id, tokenizer.eos_id),
        (writer.add_eot_token_id, eot),
        (writer.add_eom_token_id, eom),
        (writer.add_unk_token_id, files.named_token("unk")),
        (writer.add_pad_token_id, files.named_token("pad")),
    ):
        if token is not None and token < tokenizer.size:
            add(token)
    writer.add_add_bos_token(tokenizer.adds_bos)
    writer.add_array(END_IDS_KEY, sorted(tokenizer.end_ids))
