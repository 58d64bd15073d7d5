"""Downloads a model's files together, from any source, over a bounded number of connections.

huggingface_hub's own download starts from nothing in each new process, and serves only the Hub.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

from arriero.errors import OptionError, Setting
from arriero.model.sources.file_download import FileDownload
from arriero.model.sources.remote_file import RemoteFile
from arriero.model.sources.tasks import TaskGroup, Workers
from arriero.model.sources.turns import Turns
from arriero.progress import byte_progress
from arriero.units import MIB

CONNECTIONS = Setting("ARRIERO_DOWNLOAD_CONNECTIONS")
DEFAULT_CONNECTIONS = 16
_MAX_CONNECTIONS = 128  # Each has three open files, of which a process often may have 1,024.
_QUIET_BYTES = 16 * MIB  # A smaller download shows no progress.
_REPORT_SECONDS = 0.2

_Result = TypeVar("_Result")


class RemoteFiles:
    """The part of `ModelFiles` that all remote sources have in common."""

    label: str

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
        return self.fetch_all([name])[0]

    def fetch_all(self, names: Iterable[str]) -> list[Path]:
        files = [self._file(name) for name in names]
        download(list({file.path: file for file in files}.values()), self.label)
        return [file.path for file in files]


def download(files: Sequence[RemoteFile], label: str) -> None:
    """Fetches those that are missing. The first failure, or Ctrl-C, ends all of them."""
    missing = [file for file in files if not file.path.exists()]
    if not missing:
        return
    present = sum(file.size() for file in files if file not in missing)
    sizes = [file.known_size for file in missing]
    wanted = None if None in sizes else sum(filter(None, sizes))
    if wanted is not None and wanted < _QUIET_BYTES:
        progress = None
    else:
        label = missing[0].label if len(files) == 1 else label
        progress = byte_progress(f"Downloading {label}", wanted and present + wanted, "Downloading")

    def bytes_done() -> int:
        return sum(one.bytes_done() for one in downloads)

    # A file's own thread holds its lock and hashes it. Only `connections` make requests.
    limit = _connection_limit()
    connections, turns = Workers(limit), Turns()
    with progress or nullcontext(lambda _: None) as report, TaskGroup(Workers(limit)) as tasks:
        downloads = [
            FileDownload(file, lambda: TaskGroup(connections, tasks), turns, bytes_done, limit)
            for file in missing
        ]
        for one in downloads:
            tasks.start(one.run)
        is_complete = False
        while not is_complete:
            is_complete = tasks.wait(_REPORT_SECONDS)
            report(present + sum(one.bytes_in_cache() for one in downloads))


def read_together(read: Callable[[str], _Result], names: Sequence[str]) -> list[_Result]:
    """For a small read of each of many files, where the round trips take nearly all the time."""
    results: dict[str, _Result] = {}

    def keep(name: str) -> None:
        results[name] = read(name)

    with TaskGroup(Workers(_connection_limit())) as tasks:
        for name in names:
            tasks.start(partial(keep, name))
        while not tasks.wait(_REPORT_SECONDS):
            pass
    return [results[name] for name in names]


def _connection_limit() -> int:
    text = os.environ.get(CONNECTIONS.name, "").strip() or str(DEFAULT_CONNECTIONS)
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_CONNECTIONS:
        raise OptionError(
            CONNECTIONS, f" is {text!r}; set it to a whole number from 1 to {_MAX_CONNECTIONS}."
        )
    return int(text)
