"""A vocabulary backed by the tokenizers library, for byte-level and SentencePiece-style BPE."""

import itertools
import re

import tokenizers


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and numbers the rest from U+0100."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = (byte for byte in range(256) if byte not in printable)
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


BYTE_OF = _byte_alphabet()
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class FastVocabulary:
    def __init__(self, tokenizer: tokenizers.Tokenizer, byte_level: bool) -> None:
        # tokenizer.json may keep these settings from training, and they would alter prompts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._byte_level = byte_level
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = [token for token, entry in added.items() if entry.special]
        self._pieces: dict[int, bytes] = {
            token: self._with_spaces(entry.content) for token, entry in added.items()
        }

    def encode(self, text: str) -> list[int]:
        # Only the batch calls release the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def piece(self, token: int) -> bytes:
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._to_bytes(self._tokenizer.id_to_token(token) or "")
        return piece

    def offsets(self, text: str) -> list[tuple[int, int]]:
        spans = self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        byte_at = [0, *itertools.accumulate(len(character.encode()) for character in text)]
        return [(byte_at[start], byte_at[end]) for start, end in spans]

    def _to_bytes(self, token: str) -> bytes:
        if self._byte_level:
            try:
                return bytes(BYTE_OF[character] for character in token)
            except KeyError:
                return token.encode()
        byte = BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else self._with_spaces(token)

    def _with_spaces(self, token: str) -> bytes:
        return (token if self._byte_level else token.replace("▁", " ")).encode()
