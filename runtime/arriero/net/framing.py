"""Finds where a request's head and body end, so that an HTTP parser is fed only bounded pieces.

The parser behind it still decides what is valid, and closes the connection on what is not.
"""

import re

from arriero.net.http_error import HttpError

MAX_HEAD_BYTES = 32 * 1024  # The request line and the headers; also a chunk's line, or trailers.
MAX_HEADERS = 100

_BLANK_LINE = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\n")
_LEADING_BREAKS = re.compile(rb"[\r\n]*")
_REQUEST_LINE = re.compile(rb"(?!CONNECT )[A-Z-]+ [^ \n]+ HTTP/1\.[01]\r\n")
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*0*(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\ntransfer-encoding:[^\n]*chunked", re.IGNORECASE)
_UPGRADE = re.compile(rb"\nupgrade:[^\n]*", re.IGNORECASE)
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]+)(?:;[^\r\n]*)?\r\n")
_LENGTH_DIGITS = 20  # The parsers reject more.


def _not_http() -> HttpError:
    return HttpError(400, "The request is not valid HTTP/1.1; use that, without TLS.")


class Framing:
    def __init__(self) -> None:
        self.unread = bytearray()
        self.in_body = False
        self.request_line = b""
        """The first 32 bytes of the latest request."""
        self._searched = 0  # So that a head that comes a byte at a time is scanned once.
        self._remaining = 0  # Bytes left of the body, or of the current chunk.
        self._chunked = self._in_trailers = False

    def head(self) -> bytes:
        """Takes the next request's head. Returns no bytes while it is incomplete."""
        if breaks := _LEADING_BREAKS.match(self.unread):
            del self.unread[: breaks.end()]
        if not self.unread:
            return b""
        self.request_line = bytes(self.unread[:32])
        if not self.request_line[:1].isalpha():
            raise _not_http()
        if not (head := self._take_through(_BLANK_LINE, "The URL and the headers are")):
            return b""
        # On anything else, the parser might wait for more input and never answer.
        if not (_REQUEST_LINE.match(head) and head.endswith(b"\r\n\r\n")):
            raise _not_http()
        if head.count(b"\n") - 2 > MAX_HEADERS:
            raise HttpError(431, f"There are over {MAX_HEADERS} headers; send fewer.")
        length = _LENGTH.search(head)
        self._chunked = bool(_CHUNKED.search(head))
        self._remaining = int(length[1][:_LENGTH_DIGITS]) if length and not self._chunked else 0
        self.in_body = self._chunked or self._remaining > 0
        # We ignore Upgrade. If it stayed, the parsers would treat the body as the new protocol.
        return _UPGRADE.sub(b"", head)

    def body(self) -> bytes:
        """Takes as much of the body as has arrived."""
        pieces = []
        while self.in_body and self.unread:
            if not (piece := self._data() if self._remaining else self._chunk_line()):
                break
            pieces.append(piece)
        return b"".join(pieces)

    def _data(self) -> bytes:
        data = self._take(self._remaining)
        self._remaining -= len(data)
        self.in_body = self._chunked or self._remaining > 0
        return data

    def _chunk_line(self) -> bytes:
        if not self._in_trailers:
            if not (line := self._take_through(_LINE_END, "A chunk's extensions are")):
                return b""
            if not (digits := _CHUNK_SIZE.match(line)):
                raise HttpError(400, "The body is not chunked as its headers say.")
            if size := int(digits[1], 16):
                self._remaining = size + 2  # With its line break.
                return line
            self._in_trailers = True
            self.unread[:0] = b"\n"  # The blank line may come at once.
        if not self._take_through(_BLANK_LINE, "The trailers are"):
            return b""
        self.in_body = self._in_trailers = False
        return b"0\r\n\r\n"  # No route reads trailers.

    def _take_through(self, ending: re.Pattern[bytes], what: str) -> bytes:
        """Takes the bytes up to and including `ending`, or none if it has not arrived."""
        if found := ending.search(self.unread, max(0, self._searched - 2), MAX_HEAD_BYTES):
            return self._take(found.end())
        if len(self.unread) >= MAX_HEAD_BYTES:
            raise HttpError(431, f"{what} over {MAX_HEAD_BYTES} bytes; send less.")
        self._searched = len(self.unread)
        return b""

    def _take(self, size: int) -> bytes:
        data = bytes(self.unread[:size])
        del self.unread[: len(data)]
        self._searched = 0
        return data
