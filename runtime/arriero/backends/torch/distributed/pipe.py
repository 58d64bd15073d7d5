"""Length-prefixed messages from a host's first rank to its workers."""

import struct
from collections.abc import Iterator
from typing import IO

_LENGTH = struct.Struct("<I")


def write_message(pipe: IO[bytes] | None, message: bytes) -> None:
    assert pipe
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def read_messages(pipe: IO[bytes]) -> Iterator[bytes]:
    while header := pipe.read(_LENGTH.size):
        yield pipe.read(*_LENGTH.unpack(header))
