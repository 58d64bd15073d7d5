"""A pooling model's tokenizer as the GGUF metadata that stock llama.cpp reads."""

import base64
import json
from typing import Any

import gguf
import tokenizers

from arriero.model.conversion.vocabulary import UnsupportedTokenizerError, write_vocabulary
from arriero.model.pooling.gguf_tokenizer import WORD_START
from arriero.model.pooling.tokenizer import FramingTokenizer
from arriero.model.tokenizer.tokenizer_json import TokenizerFiles, flatten_steps

_Keys = gguf.Keys.Tokenizer
_UNUSED_SCORE = -10000.0


def write_pooling_vocabulary(
    writer: gguf.GGUFWriter,
    files: TokenizerFiles,
    fast: tokenizers.Tokenizer,
    framing: FramingTokenizer,
) -> None:
    spec, single = json.loads(fast.to_str()), framing.single
    if len(single.start) > 1 or len(single.end) > 1:
        raise UnsupportedTokenizerError
    kind = spec["model"]["type"]
    if kind == "WordPiece":
        _write_wordpiece(writer, spec, *_tokens(fast, framing.size))
    elif kind == "Unigram":
        _write_unigram(writer, spec, *_tokens(fast, framing.size))
    else:
        write_vocabulary(writer, files)

    # What ends an input need not be what ends a reply, as in Qwen3-Embedding.
    ids = {_Keys.BOS_ID: single.start, _Keys.EOS_ID: single.end, _Keys.SEP_ID: single.end}
    for key, token in ids.items():
        if token:
            writer.kv_data[0].pop(key, None)
            writer.add_uint32(key, token[0])
    writer.kv_data[0].pop(_Keys.ADD_BOS, None)
    writer.add_add_bos_token(bool(single.start))
    writer.add_add_eos_token(bool(single.end))
    writer.add_add_sep_token(len(framing.pair.middle) > 1)


def _tokens(fast: tokenizers.Tokenizer, size: int) -> tuple[list[str], list[gguf.TokenType]]:
    """One entry for each row of the embedding."""
    texts = [fast.id_to_token(token) for token in range(size)]
    kinds = [gguf.TokenType.UNUSED if text is None else gguf.TokenType.NORMAL for text in texts]
    for token, added in fast.get_added_tokens_decoder().items():
        kinds[token] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    return [f"[PAD{token}]" if text is None else text for token, text in enumerate(texts)], kinds


def _write_wordpiece(
    writer: gguf.GGUFWriter, spec: dict[str, Any], texts: list[str], kinds: list[gguf.TokenType]
) -> None:
    steps = {step["type"]: step for step in flatten_steps(spec["normalizer"])}
    bert = steps.get("BertNormalizer")
    if not bert or spec["model"]["continuing_subword_prefix"] != "##":
        raise UnsupportedTokenizerError
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(list(map(_as_in_gguf, texts, kinds)))
    writer.add_token_types(kinds)
    writer.add_unk_token_id(texts.index(spec["model"]["unk_token"]))
    accents = bert["lowercase"] if bert["strip_accents"] is None else bert["strip_accents"]
    writer.add_bool(
        "tokenizer.ggml.normalizer.lowercase", bert["lowercase"] or "Lowercase" in steps
    )
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", accents)


def _as_in_gguf(text: str, kind: gguf.TokenType) -> str:
    if kind == gguf.TokenType.CONTROL:
        return text
    return text[2:] if text.startswith("##") and text != "##" else WORD_START + text


def _write_unigram(
    writer: gguf.GGUFWriter, spec: dict[str, Any], texts: list[str], kinds: list[gguf.TokenType]
) -> None:
    unknown, scores = spec["model"]["unk_id"], [score for _, score in spec["model"]["vocab"]]
    if unknown is None or spec["model"]["byte_fallback"]:
        raise UnsupportedTokenizerError
    kinds[unknown] = gguf.TokenType.UNKNOWN
    writer.add_tokenizer_model("t5")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_scores(scores + [_UNUSED_SCORE] * (len(texts) - len(scores)))
    writer.add_unk_token_id(unknown)
    steps = flatten_steps(spec["pre_tokenizer"])
    writer.add_add_space_prefix(all(step.get("prepend_scheme") != "never" for step in steps))
    writer.add_remove_extra_whitespaces(True)
    for step in flatten_steps(spec["normalizer"]):
        if charsmap := step.get("precompiled_charsmap"):
            writer.add_precompiled_charsmap(base64.b64decode(charsmap))
