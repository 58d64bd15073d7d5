"""Which tokens of a GGUF vocabulary are control tokens, and which end a reply.

Many files declare these only in part, and rely on llama.cpp to know them by their spelling. The
rules here give what its `llama_vocab_is_control` and `llama_vocab_is_eog` give.
"""

from typing import Any, NamedTuple

from gguf.constants import TokenType


class _Role(NamedTuple):
    keys: str
    """The prefixes of the `_token_id` keys that may name the token. The first that is set wins."""
    texts: str
    """Spellings by which to find the token if no key names it."""
    ends: bool


_ROLES = (
    _Role("eot", "", ends=True),
    _Role("eom", "", ends=True),
    _Role("fim_pad", "<|fim_pad|> <fim_pad> <fim-pad> <PAD> [PAD]", ends=True),
    _Role("fim_rep", "<|repo_name|> <|fim_repo|> <fim-repo> <reponame> <REPO>", ends=True),
    _Role("fim_sep", "<|file_sep|> <|plamo:file_separator|>", ends=True),
    *(
        _Role(
            f"{part} fim_{part[:3]}",
            f"<|fim_{part}|> <fim_{part}> <fim-{part}> <|code_{part}|> <|{part}|> "
            f"<|plamo:fim_{part}|> <{short}> ▁<{short}> <｜fim▁{deepseek}｜>",
            ends=False,
        )
        for part, short, deepseek in (
            ("prefix", "PRE", "begin"),
            ("suffix", "SUF", "hole"),
            ("middle", "MID", "end"),
        )
    ),
)
_END_TEXTS = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<turn|>", "<|tool_response>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
)
# The header of a message in gpt-oss's format, which a reply's parser must see.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_NAMES = {"unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # GGUF's spelling


def _declared(keys: dict[str, Any], *prefixes: str) -> int | None:
    """An id outside the vocabulary counts as unset."""
    values = (keys.get(f"{prefix}_token_id") for prefix in prefixes)
    return next((v for v in values if isinstance(v, int) and 0 <= v < len(keys["tokens"])), None)


def kinds_and_end_ids(keys: dict[str, Any]) -> tuple[list[int], set[int]]:
    """Each token's corrected type, and the tokens that end a reply as the EOS does.

    `keys` are the file's `tokenizer.ggml.` keys, without that prefix.
    """
    tokens = keys["tokens"]
    kinds = list(keys.get("token_type") or [TokenType.NORMAL] * len(tokens))
    ids = {text: token for token, text in enumerate(tokens)}

    def find(*texts: str) -> list[int]:
        return [ids[text] for text in texts if text in ids]

    def retype(found: list[int], kind: TokenType) -> None:
        for token in found:
            kinds[token] = kind

    ends = set(find(*_END_TEXTS))
    retype(list(ends), TokenType.CONTROL)
    for role in _ROLES:
        if (declared := _declared(keys, *role.keys.split())) is not None:
            found = [declared]
        else:
            found = find(*role.texts.split())[:1]
            retype(found, TokenType.CONTROL)
        if role.ends:
            ends.update(found)
    retype(find(*_HARMONY_MARKERS), TokenType.USER_DEFINED)

    # In gpt-oss and Solar, <|end|> closes one message of a reply, such as its thoughts.
    if find("<|call|>", "<|calls|>") and find("<|return|>", "<|flush|>"):
        ends.difference_update(find("<|end|>"))
        retype(find("<|end|>"), TokenType.USER_DEFINED)
    # In Gemma 4, PLaMo and Beam, </s> is the HTML tag.
    is_plamo = any(t in {*ends, keys.get("eos_token_id")} for t in find("<|plamo:eos|>"))
    if is_plamo or find("<|tool_response>", '<rfl:parameter name="'):
        ends.difference_update(find("</s>"))
        retype(find("</s>"), TokenType.NORMAL)
    return kinds, ends


def named_tokens(keys: dict[str, Any]) -> dict[str, str]:
    """`Tokenizer.named_tokens`."""
    ids = {f"{name}_token": _declared(keys, prefix) for name, prefix in _NAMES.items()}
    return {name: keys["tokens"][token] for name, token in ids.items() if token is not None}
