"""One remote file: ranged reads, and a download that resumes across restarts.

huggingface_hub's own download starts from nothing in each new process, and serves only the Hub.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import httpx2

from arriero.errors import ModelError
from arriero.model import cache
from arriero.model.sources.folder import read_range
from arriero.model.sources.partial import PartialFile
from arriero.model.sources.retry import (
    TransientError,
    UnreachableError,
    raise_if_transient,
    retrying,
    translating_network_errors,
)
from arriero.progress import byte_progress
from arriero.units import MIB

log = logging.getLogger(__name__)


def http_client(headers: dict[str, str]) -> httpx2.Client:
    """A client that follows redirects. It drops Authorization when one leads to another host."""
    return httpx2.Client(
        headers={**headers, "Accept-Encoding": "identity"},
        follow_redirects=True,
        timeout=httpx2.Timeout(60, connect=10),
    )


@dataclass
class RemoteFile:
    client: httpx2.Client
    url: str
    label: str
    path: Path
    """The local path of the complete file."""
    error_for: Callable[[httpx2.Response], ModelError]
    known_size: int | None = None
    sha256: str | None = None
    needs_range: bool = False
    """Whether even a request for the whole file must have a Range header."""

    def size(self) -> int:
        if self.path.exists():
            return self.path.stat().st_size
        if self.known_size is None:
            self.read(0, 1)
        if self.known_size is None:
            raise ModelError(f"The server does not give the size of {self.label}; download it.")
        return self.known_size

    def read(self, start: int, length: int) -> bytes:
        if self.path.exists():
            return read_range(self.path, start, length)
        data = bytearray()

        def attempt() -> None:
            data.clear()
            with self._get({"Range": f"bytes={start}-{start + length - 1}"}) as response:
                if response.status_code == 416:
                    return
                # A server that ignores Range starts from the first byte.
                skip = 0 if response.status_code == 206 else start
                for block in response.iter_bytes():
                    data.extend(block)
                    if len(data) >= skip + length:
                        break
                data[:] = data[skip : skip + length]

        self._retry(attempt)
        return bytes(data)

    def fetch(self) -> Path:
        if not self.path.exists():
            with cache.exclusive(self.path):
                if not self.path.exists():
                    self._download()
        return self.path

    def _download(self) -> None:
        partial = PartialFile(self.path, has_checksum=bool(self.sha256))
        try:
            self._retry(lambda: self._download_once(partial), partial)
        finally:
            if self.path.exists() or not partial.is_resumable:
                partial.discard()

    def _download_once(self, partial: PartialFile) -> None:
        # Where locks do not work, another process may publish the file at any time.
        if self.path.exists():
            return
        size = self._receive(partial)
        if self.path.exists() or partial.publish(lambda file: self._is_intact(file, size)):
            return
        partial.discard()
        raise ModelError(
            f"The download of {self.label} has the wrong size or checksum and was discarded; "
            "try again, and check any proxy or mirror on the way."
        )

    def _receive(self, partial: PartialFile) -> int:
        """Downloads what the partial file lacks, and returns the size that it must then have."""
        # With neither a checksum nor a validator, resuming could join parts of two different files.
        start = partial.size() if partial.is_resumable else 0
        headers = {"Range": f"bytes={start}-"} if start or self.needs_range else {}
        if start and partial.validator:
            headers["If-Range"] = partial.validator
        with self._get(headers) as response:
            if response.status_code == 200 or not start:
                start = 0
                partial.begin(response.headers)
            elif response.status_code == 416:
                return start
            elif partial.is_other_version(response.headers):  # If-Range was ignored.
                partial.discard()
                raise TransientError("it changed during the download")
            else:
                log.info("Resuming %s from byte %d", self.label, start)
            small = self.known_size is not None and self.known_size < 16 * MIB
            progress = byte_progress(f"Downloading {self.label}", self.known_size)
            with nullcontext(lambda _: None) if small else progress as report:
                return partial.write(start, response.iter_bytes(), report)

    def _is_intact(self, file: BufferedReader, received: int) -> bool:
        if os.fstat(file.fileno()).st_size != received or self.known_size not in (None, received):
            return False
        return not self.sha256 or hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

    @contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[httpx2.Response]:
        try:
            with (
                translating_network_errors(),
                self.client.stream("GET", self.url, headers=headers) as response,
            ):
                raise_if_transient(response)
                if response.status_code not in (200, 206, 416):
                    raise self.error_for(response)
                if self.known_size is None:
                    self.known_size = _total_size(response)
                yield response
        except httpx2.InvalidURL as error:
            raise ModelError(f"The URL of {self.label} is not valid; check it.") from error

    def _retry(self, attempt: Callable[[], None], partial: PartialFile | None = None) -> None:
        try:
            retrying(attempt, self.label, partial.size if partial else lambda: 0)
        except UnreachableError as error:
            resumes = partial is not None and partial.is_resumable
            raise ModelError(
                f"Cannot download {self.label} (",
                *error.parts,
                "); check the network and try again",
                ", which resumes where this stopped." if resumes else ".",
                reason=error.reason,
            ) from error


def _total_size(response: httpx2.Response) -> int | None:
    if "Content-Encoding" in response.headers:
        return None
    header = "Content-Length" if response.status_code == 200 else "Content-Range"
    total = response.headers.get(header, "").rpartition("/")[2]
    return int(total) if total.isdecimal() else None


class RemoteFiles:
    """The part of `ModelFiles` that the Hub and a URL have in common."""

    def __init__(self, files: dict[str, RemoteFile]) -> None:
        self._files = files
        self.names = files.keys()

    def _file(self, name: str) -> RemoteFile:
        return self._files[name]

    def size(self, name: str) -> int:
        return self._file(name).size()

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._file(name).read(start, length)

    def fetch(self, name: str) -> Path:
        return self._file(name).fetch()
