"""One remote file: ranged reads, and a download that resumes across restarts.

huggingface_hub's own download starts from nothing in each new process, and serves only the Hub.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import httpx2

from arriero.errors import ModelError
from arriero.model import cache
from arriero.model.sources.folder import read_range
from arriero.model.sources.retry import (
    UnreachableError,
    raise_if_transient,
    retrying,
    translating_network_errors,
)
from arriero.progress import byte_progress
from arriero.units import MIB

log = logging.getLogger(__name__)


def http_client(headers: dict[str, str]) -> httpx2.Client:
    """The client drops Authorization when a redirect leads to another host."""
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
    """Where the file is once it is whole."""
    error_for: Callable[[httpx2.Response], ModelError]
    known_size: int | None = None
    sha256: str | None = None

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

        self._retry(attempt, lambda: 0)
        return bytes(data)

    def fetch(self) -> Path:
        if not self.path.exists():
            with cache.exclusive(self.path):
                if not self.path.exists():
                    self._download()
        return self.path

    def _download(self) -> None:
        partial = self.path.with_name(f"{self.path.name}.partial")
        etag = self.path.with_name(f"{self.path.name}.etag")
        partial.touch()
        self._retry(lambda: self._append(partial, etag), lambda: partial.stat().st_size)
        etag.unlink(missing_ok=True)
        if not self._is_intact(partial):
            partial.unlink()
            raise ModelError(
                f"The download of {self.label} has the wrong size or checksum and was discarded; "
                "try again, and check any proxy or mirror on the way."
            )
        cache.publish(partial, self.path)

    def _append(self, partial: Path, etag: Path) -> None:
        done = partial.stat().st_size
        headers = {"Range": f"bytes={done}-"} if done else {}
        # With no checksum to catch it later, never join the halves of two different files.
        if done and not self.sha256 and etag.exists():
            headers["If-Range"] = etag.read_text()
        with self._get(headers) as response:
            if response.status_code == 416:
                return
            if response.status_code == 206:
                log.info("Resuming %s from byte %d", self.label, done)
            else:
                done = 0
                if tag := response.headers.get("ETag"):
                    etag.write_text(tag)
            small = self.known_size is not None and self.known_size < 16 * MIB
            progress = byte_progress(f"Downloading {self.label}", self.known_size)
            with (
                partial.open("ab" if done else "wb") as file,
                nullcontext(lambda _: None) if small else progress as report,
            ):
                for block in response.iter_bytes():
                    done += file.write(block)
                    report(done)

    def _is_intact(self, partial: Path) -> bool:
        if self.known_size not in (None, partial.stat().st_size):
            return False
        if self.sha256 is None:
            return True
        with partial.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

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

    def _retry(self, attempt: Callable[[], None], bytes_done: Callable[[], int]) -> None:
        try:
            retrying(attempt, self.label, bytes_done)
        except UnreachableError as error:
            raise ModelError(
                f"Cannot download {self.label} (",
                *error.parts,
                "); check the network and try again, which resumes where this stopped.",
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
