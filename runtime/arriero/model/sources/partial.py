"""The file that holds a download until it is complete.

On some network file systems flock succeeds for every caller, so several processes may write one
partial file. Three rules keep it correct without the lock:

- Its name identifies the version of the remote file, so all of its writers have the same bytes.
- A writer puts each block at its own offset. It never appends, and never truncates.
  To start again, it replaces the file with an empty one.
- It is published from a name that no other process uses, so that what is published was verified.
"""

import contextlib
import glob
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from io import BufferedRandom, BufferedReader
from pathlib import Path

from arriero.model import cache
from arriero.model.sources.retry import TransientError, parse_http_date

_REMOVED = "another process removed the partial file"


def _is_strong_etag(value: str) -> bool:
    """A weak ETag does not promise identical bytes, so it is not valid in If-Range."""
    return bool(re.fullmatch(r"(?!W/)[!-~]+", value))


def _is_date(value: str) -> bool:
    return bool(re.fullmatch(r"[ -~]+ GMT", value) and parse_http_date(value))


def _validator_in(headers: Mapping[str, str]) -> str | None:
    """The value for If-Range: a strong ETag, or else the Last-Modified date."""
    if _is_strong_etag(etag := headers.get("ETag", "")):
        return etag
    date = headers.get("Last-Modified", "")
    modified, sent = parse_http_date(date), parse_http_date(headers.get("Date", ""))
    # Within the second of its date, a file can change again and keep that date (RFC 9110, 8.8.2.2).
    if modified and sent and modified >= sent:
        return None
    return date if _is_date(date) else None


class PartialFile:
    """NAME.partial if there is a checksum, or else NAME.ID.partial with its validator in NAME.etag.

    The ID is a hash of the validator. Without one it is random, and the download never resumes.
    """

    def __init__(self, target: Path, has_checksum: bool) -> None:
        self._target = target
        self._has_checksum = has_checksum
        self._plain_path = target.with_name(f"{target.name}.partial")
        self._validator_path = target.with_name(f"{target.name}.etag")
        self.validator: str | None = None
        with contextlib.suppress(FileNotFoundError):
            if not has_checksum:
                saved = self._validator_path.read_text(errors="replace")
                self.validator = saved if _is_strong_etag(saved) or _is_date(saved) else None
        self._path = self._path_for_version()
        if self.validator:
            # Releases that put no ID in the name wrote NAME.partial beside NAME.etag.
            with contextlib.suppress(FileNotFoundError):
                self._plain_path.replace(self._path)

    @property
    def is_resumable(self) -> bool:
        return self._has_checksum or self.validator is not None

    def size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def is_other_version(self, headers: Mapping[str, str]) -> bool:
        """Whether a response's headers contradict the validator of the bytes so far."""
        if not self.validator:
            return False
        name = "Last-Modified" if _is_date(self.validator) else "ETag"
        return headers.get(name, self.validator) != self.validator

    def begin(self, headers: Mapping[str, str]) -> None:
        """Starts an empty file for a response's version, and deletes all earlier partial files."""
        self.validator = None if self._has_checksum else _validator_in(headers)
        self._path = self._path_for_version()
        pattern = f"{glob.escape(self._target.name)}.{'?' * 32}.partial"
        for earlier in (self._plain_path, *self._target.parent.glob(pattern)):
            earlier.unlink(missing_ok=True)
        if self.validator:
            self._validator_path.write_text(self.validator)
        else:
            self._validator_path.unlink(missing_ok=True)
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
            if not self._is_current(file) and not self._target.exists():
                raise TransientError(_REMOVED)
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
        self._validator_path.unlink(missing_ok=True)

    def _is_current(self, file: BufferedRandom) -> bool:
        """Whether the open file is still the one at the path."""
        try:
            return os.path.samestat(os.fstat(file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False

    def _path_for_version(self) -> Path:
        if self._has_checksum:
            return self._plain_path
        if self.validator:
            return self._path_with_id(hashlib.sha256(self.validator.encode()).hexdigest()[:32])
        return self._path_with_id(uuid.uuid4().hex)

    def _path_with_id(self, version_id: str) -> Path:
        return self._target.with_name(f"{self._target.name}.{version_id}.partial")
