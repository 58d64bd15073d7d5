"""Writes embeddings as JSON. This is most of the host's work for an input."""

import asyncio
import base64
import io
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import pydantic_core

from arriero.engine.pooling.job import Vector

# About a millisecond's work. Then other requests, and the engine, get the GIL.
_VALUES_PER_TURN = 8192
_LEAST_NORM = 1e-12  # As in torch.nn.functional.normalize: a zero vector stays zero.
_FLOAT_CHARACTERS, _BASE64_CHARACTERS, _ITEM_CHARACTERS = 24, 6, 64  # At most.


@dataclass(frozen=True)
class VectorFormat:
    dimensions: int
    normalize: bool
    base64: bool = False

    @property
    def most_bytes(self) -> int:
        """Of one vector in a reply."""
        width = _BASE64_CHARACTERS if self.base64 else _FLOAT_CHARACTERS
        return _ITEM_CHARACTERS + width * self.dimensions

    def json(self, vector: Vector) -> bytes:
        """Both forms hold the same float32 values. Base64 has them little-endian, as our hosts."""
        vector = vector[: self.dimensions]
        if self.normalize:
            values = vector.tolist()
            scale = 1 / max(math.hypot(*values), _LEAST_NORM)
            vector = array("f", [value * scale for value in values])
        if self.base64:
            return b'"%b"' % base64.b64encode(vector)
        return pydantic_core.to_json(vector.tolist())


async def write_vectors(
    vectors: Sequence[Vector], form: VectorFormat, before: bytes, item: bytes, after: bytes
) -> bytes:
    """`item` is a template, which may use `%(index)d` and must use `%(vector)b`."""
    reply, turn = io.BytesIO(), max(1, _VALUES_PER_TURN // form.dimensions)
    for index, vector in enumerate(vectors):
        reply.write(b"," if index else before)
        reply.write(item % {b"index": index, b"vector": form.json(vector)})
        if index % turn == turn - 1:
            await asyncio.sleep(0)
    reply.write(after)
    return reply.getvalue()
