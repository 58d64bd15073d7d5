import pytest


class ByteTokenizer:
    """One token for each byte, and an end token, so that these tests need no model."""

    size = 257
    bos_id = None
    eos_id = 256
    end_ids = special_ids = frozenset({256})

    @property
    def vocabulary(self):
        return self

    def encode(self, text):
        return list(text.encode())

    def piece(self, token):
        return b"</s>" if token == self.eos_id else bytes([token])

    def decode(self, tokens):
        return b"".join(map(self.piece, tokens)).decode()


@pytest.fixture(scope="session")
def tokenizer():
    return ByteTokenizer()
