"""Counts an answer's tokens across the continuation requests of TGI 3's routers.

They ask for 1,024 tokens at a time, and resubmit the prompt with the output so far and the same
seed. A cap above that would never be reached if each continuation counted from zero.
"""

import hashlib

_MAX_ENTRIES = 4096


class Continuations:
    def __init__(self) -> None:
        self._generated: dict[bytes, int] = {}

    def record(self, seed: int, text: str, generated: int) -> None:
        """`text` is what the router would resubmit, and `generated` counts all its parts so far."""
        self._generated[_key(seed, text)] = generated
        if len(self._generated) > _MAX_ENTRIES:
            del self._generated[next(iter(self._generated))]

    def generated_before(self, seed: int, text: str) -> int:
        return self._generated.pop(_key(seed, text), 0) if self._generated else 0


def _key(seed: int, text: str) -> bytes:
    return hashlib.sha256(f"{seed}:{text}".encode()).digest()
