"""Tells whether files of weights still hold what they held when they were opened."""

import contextlib
import os
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.sources.folder import reading
from arriero.units import MIB

_BLOCK_BYTES = 4 * MIB
_open_files: "weakref.WeakSet[WeightFile]" = weakref.WeakSet()


class _Stamp(NamedTuple):
    size: int
    modified: int
    changed: int
    """Any write moves this one, but so do chmod, a new link and deletion."""


class WeightFile:
    """Follows the file and not its name, so deleting it or renaming over it changes nothing."""

    def __init__(self, path: Path, cache: Cache) -> None:
        self.path = path
        self._is_cached = any(map(path.is_relative_to, (cache.hub, cache.urls, cache.converted)))
        with reading(path):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._stamp_now()
        self._checksum: int | None = None
        self._lock = threading.Lock()
        self._fault: str | None = None
        _open_files.add(self)

    def take_checksum(self) -> None:
        """Reads the whole file. From then on, `check` can tell `touch` from a write."""
        with contextlib.suppress(OSError):
            checksum = self._checksum_now()
            self.check()
            self._checksum = checksum

    def check(self) -> None:
        """One system call while nothing touches the file, and a read of it after anything has."""
        with self._lock:
            if self._fault:
                raise ModelError(self._fault)
            try:
                while (stamp := self._stamp_now()) != self._stamp:
                    self._compare(stamp)
                    self._stamp = stamp
            except OSError as error:
                self._fail(f"can no longer be read ({error.strerror})")

    def check_name(self) -> None:
        """For a reader that opens the file by its name, and may have met two files."""
        if self.path.exists() and not self._has_its_name():
            self._fail("was replaced while it was being loaded")

    def _compare(self, stamp: _Stamp) -> None:
        if stamp.size != self._stamp.size:
            self._fail("was truncated or overwritten in place", damaged=True)
        if self._checksum is None:
            if stamp.modified != self._stamp.modified:
                self._fail("was overwritten in place, or touched, during the start")
        elif self._checksum_now() != self._checksum:
            self._fail("was overwritten in place", damaged=True)

    def _fail(self, what: str, damaged: bool = False) -> NoReturn:
        if damaged and self._is_cached and self._has_its_name():
            with contextlib.suppress(OSError):  # Or the next start would trust it.
                self.path.unlink()
                what += ", and is now dropped from the cache"
        self._fault = (
            f"The model file {self.path} {what}; start the server again, and replace a model "
            "that is being served only by renaming a new file over it."
        )
        raise ModelError(self._fault)

    def _has_its_name(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def _stamp_now(self) -> _Stamp:
        stat = os.fstat(self._descriptor)
        return _Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def _checksum_now(self) -> int:
        with contextlib.suppress(OSError):
            # A write sets the times first. This seek takes the file's lock, so it waits for it.
            os.lseek(self._descriptor, 0, os.SEEK_DATA)
        checksum, offset, block = 0, 0, memoryview(bytearray(_BLOCK_BYTES))
        while count := os.preadv(self._descriptor, [block], offset):
            checksum, offset = zlib.crc32(block[:count], checksum), offset + count
        return checksum


def check_loaded(files: Iterable[WeightFile]) -> None:
    for file in files:
        file.check()
        file.check_name()


@contextlib.contextmanager
def unchanged(paths: Iterable[Path], cache: Cache) -> Iterator[list[WeightFile]]:
    """Around a load. A change is the likelier cause of any error inside, so it takes its place."""
    files = [WeightFile(path, cache) for path in paths]
    try:
        yield files
    except Exception:
        check_loaded(files)
        raise
    check_loaded(files)


def check_open_files() -> None:
    for file in list(_open_files):
        file.check()
