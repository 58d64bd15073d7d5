"""Reads a request's body within its size limit, its deadline and the memory that is free."""

import asyncio
import mmap
import zlib
from collections.abc import AsyncIterator, Mapping

from arriero.net.budget import Lease
from arriero.net.http_error import HttpError

ENCODINGS = "gzip, deflate"

_GZIP, _ZLIB, _RAW = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS, -zlib.MAX_WBITS


def _buffers_full() -> HttpError:
    return HttpError(429, "The buffers for requests are full; retry.")


async def read_body(
    pieces: AsyncIterator[bytes],
    headers: Mapping[str, str],
    limit: int,
    seconds: float,
    lease: Lease,
) -> bytes:
    """`limit` applies before and after decompression. The lease is left at the body's size."""
    inflater = _inflater_for(headers.get("content-encoding", ""))
    too_large = f"The body is over {limit} bytes; send less."
    if int(headers.get("content-length", "").lstrip("0") or 0) > limit:
        raise HttpError(413, too_large)
    # A mapping takes memory only as it fills. Growing bytearrays fragment to twice their size.
    body = mmap.mmap(-1, max(1, min(limit, lease.budget.size)))
    received = size = 0

    def revoke() -> None:
        body.close()
        if not deadline.expired():
            deadline.reschedule(0)

    try:
        async with asyncio.timeout(seconds) as deadline:
            with lease.budget.uploading(lease, revoke):
                async for piece in pieces:
                    plain = inflater.push(piece, limit + 1 - size) if inflater else piece
                    received, size = received + len(piece), size + len(plain)
                    if max(received, size) > limit:
                        raise HttpError(413, too_large)
                    if body.closed or not lease.resize(size):
                        raise _buffers_full()
                    body.write(plain)
                    del plain  # It may be a whole body, and the next piece may be long in coming.
        if body.closed:
            raise _buffers_full()
        if inflater and not inflater.complete:
            raise _badly_encoded()
        return body[:size]
    except TimeoutError:
        late = HttpError(408, f"The body did not arrive within {seconds:g} s.")
        raise (_buffers_full() if body.closed else late) from None
    finally:
        body.close()


def _badly_encoded() -> HttpError:
    return HttpError(400, "The body is not encoded as its headers say.")


def _inflater_for(encoding: str) -> "_Inflater | None":
    name = encoding.strip().lower()
    if name in ("", "identity"):
        return None
    if name not in ("gzip", "x-gzip", "deflate"):
        advice = f"The Content-Encoding {name[:40]!a} is not supported; use {ENCODINGS} or none."
        raise HttpError(415, advice)
    return _Inflater(gzip=name != "deflate")


class _Inflater:
    def __init__(self, gzip: bool) -> None:
        self._gzip = gzip
        self._stream: zlib._Decompress | None = None

    @property
    def complete(self) -> bool:
        return self._stream is None or self._stream.eof

    def push(self, data: bytes, limit: int) -> bytearray:
        """Decompresses `data`, and returns at most `limit` bytes."""
        plain = bytearray()
        while data and len(plain) < limit:
            if self._stream is None or self._stream.eof:  # gzip may have several members.
                # Some clients leave out deflate's header, whose low four bits are 8.
                form = _GZIP if self._gzip else _ZLIB if data[0] & 0xF == 8 else _RAW
                self._stream = zlib.decompressobj(form)
            try:
                plain += self._stream.decompress(data, limit - len(plain))
            except zlib.error:
                raise _badly_encoded() from None
            data = self._stream.unused_data
        return plain
