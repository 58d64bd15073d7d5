"""The file that holds a download until it is complete.

On some network file systems flock succeeds for every caller, so several processes may write one
partial file. Three rules keep it correct without the lock:

- Its name identifies the version of the remote file, so all of its writers have the same bytes.
- A writer puts each block at its own offset. It never appends, and never truncates.
- It is published from a name that no other process uses, so that what is published was verified.
"""

import contextlib
import glob
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterable
from io import BufferedReader
from pathlib import Path

from arriero.model import cache
from arriero.model.sources.retry import TransientError

_REMOVED = "another process removed the partial file"


def _strong_etag(etag: str | None) -> str | None:
    """The ETag, if it is valid in If-Range. A weak one does not promise identical bytes."""
    return etag if etag and re.fullmatch(r"(?!W/)[!-~]+", etag) else None


class PartialFile:
    """NAME.partial if there is a checksum, or else NAME.ID.partial with the ETag in NAME.etag.

    The ID is a hash of the ETag. Without an ETag it is random, and the download never resumes.
    """

    def __init__(self, target: Path, has_checksum: bool) -> None:
        self._target = target
        self._has_checksum = has_checksum
        self._plain_path = target.with_name(f"{target.name}.partial")
        self._etag_path = target.with_name(f"{target.name}.etag")
        self.etag: str | None = None
        with contextlib.suppress(FileNotFoundError):
            if not has_checksum:
                self.etag = _strong_etag(self._etag_path.read_text(errors="replace"))
        self._path = self._path_for_version()
        if self.etag:
            # Releases that put no ID in the name wrote NAME.partial beside NAME.etag.
            with contextlib.suppress(FileNotFoundError):
                self._plain_path.replace(self._path)

    @property
    def is_resumable(self) -> bool:
        return self._has_checksum or self.etag is not None

    def size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def begin(self, etag: str | None) -> None:
        """Prepares to receive this version from its first byte, and deletes all other versions."""
        self.etag = None if self._has_checksum else _strong_etag(etag)
        self._path = self._path_for_version()
        pattern = f"{glob.escape(self._target.name)}.{'?' * 32}.partial"
        for other in {self._plain_path, *self._target.parent.glob(pattern)} - {self._path}:
            other.unlink(missing_ok=True)
        if self.etag:
            self._etag_path.write_text(self.etag)
        else:
            self._etag_path.unlink(missing_ok=True)
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666))

    def write(self, offset: int, blocks: Iterable[bytes], report: Callable[[int], None]) -> int:
        """Writes the blocks from `offset` on, and returns the offset of their end."""
        try:
            file = self._path.open("r+b")
        except FileNotFoundError as error:
            raise TransientError(_REMOVED) from error
        with file:
            for block in blocks:
                size = file.seek(0, os.SEEK_END)
                if size < offset:  # Writing here would leave a hole.
                    raise TransientError(_REMOVED)
                # Bytes that are there stay untouched, as their writer may have published them.
                if size < offset + len(block):
                    file.write(block[size - offset :])
                    file.flush()
                offset += len(block)
                report(offset)
        return offset

    def publish(self, is_intact: Callable[[BufferedReader], bool]) -> bool:
        """Renames the file to its target. If it is not intact, deletes it and returns False."""
        private = self._path_with_id(uuid.uuid4().hex)
        try:
            # The slow steps come before the rename, so that a restart during them loses nothing.
            with self._path.open("rb") as file:
                intact = is_intact(file)
                os.fsync(file.fileno())
                self._path.replace(private)
                if not os.path.samestat(os.fstat(file.fileno()), private.stat()):
                    with private.open("rb") as other:
                        intact = is_intact(other)
            if intact and not self._target.exists():
                cache.publish(private, self._target)
        except FileNotFoundError as error:
            raise TransientError(_REMOVED) from error
        finally:
            private.unlink(missing_ok=True)
        return intact

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self._etag_path.unlink(missing_ok=True)

    def _path_for_version(self) -> Path:
        if self._has_checksum:
            return self._plain_path
        if self.etag:
            return self._path_with_id(hashlib.sha256(self.etag.encode()).hexdigest()[:32])
        return self._path_with_id(uuid.uuid4().hex)

    def _path_with_id(self, version_id: str) -> Path:
        return self._target.with_name(f"{self._target.name}.{version_id}.partial")
