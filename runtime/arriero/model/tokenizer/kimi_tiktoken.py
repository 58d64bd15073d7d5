"""Kimi's tokenizer, which is published only as tiktoken's ranks and the code that reads them."""

import base64

import tokenizers

from arriero.errors import ModelError
from arriero.model.sources.base import ModelFiles, read_json, read_text
from arriero.model.tokenizer.fast_vocabulary import BYTE_OF
from arriero.model.tokenizer.pre_tokenizers import KIMI

RANKS = "tiktoken.model"

_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED = 256  # The ids after the ranks. tokenizer_config.json names some of them.


def has_kimi_tokenizer(files: ModelFiles) -> bool:
    """The ranks do not say how text is split, so only a known class's can be used."""
    if RANKS not in files.names:
        return False
    return _CLASS in str(read_json(files, "tokenizer_config.json").get("auto_map"))


def kimi_tokenizer(
    files: ModelFiles, named: dict[int, tokenizers.AddedToken]
) -> tokenizers.Tokenizer:
    """`named` has the tokens that tokenizer_config.json gives an id."""
    ranks = _read_ranks(files)
    # tiktoken joins the two neighbors whose result has the lowest rank, however it is divided.
    merges = [
        (token[:at], token[at:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    ]
    fast = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges, ignore_merges=True))
    fast.pre_tokenizer = KIMI.build()
    fast.decoder = tokenizers.decoders.ByteLevel()
    for token in range(len(ranks), len(ranks) + _RESERVED):
        reserved = tokenizers.AddedToken(f"<|reserved_token_{token}|>", special=True)
        fast.add_tokens([named.get(token, reserved)])
    return fast


def _read_ranks(files: ModelFiles) -> dict[str, int]:
    """By each token's spelling in byte-level BPE."""
    damaged = ModelError(f"{RANKS} in {files.label} is damaged; download or copy it again.")
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    try:
        lines = (line.split() for line in read_text(files, RANKS).splitlines() if line)
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(spelling): int(rank)
            for token, rank in lines
        }
    except ValueError as error:
        raise damaged from error
    if sorted(ranks.values()) != list(range(len(ranks))) or not BYTE_OF.keys() <= ranks.keys():
        raise damaged
    return ranks
