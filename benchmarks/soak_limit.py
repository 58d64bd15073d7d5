"""Runs a command under a real memory limit, where this machine lets us make a cgroup."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Cgroup:
    folder: Path

    def around(self, command: list[str]) -> list[str]:
        """Wraps `command` so that it joins the cgroup before it allocates anything."""
        return [
            "sh",
            "-c",
            'echo $$ > "$0" && exec "$@"',
            str(self.folder / "cgroup.procs"),
            *command,
        ]


@contextlib.contextmanager
def memory_limit(size: int) -> Iterator[Cgroup | None]:
    """Yields a cgroup of `size` bytes, or None without root or a delegated memory controller."""
    ours = Path("/proc/self/cgroup").read_text()
    if found := re.search(r"^\d+:memory:/(.*)$", ours, re.M):
        parent, limit = _MOUNT / "memory" / found[1], "memory.limit_in_bytes"
        swap = "memory.memsw.limit_in_bytes", size
    else:
        parent, limit = _MOUNT / ours.rpartition("::/")[2].strip(), "memory.max"
        swap = "memory.swap.max", 0
    folder = parent / f"arriero-soak-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(folder.rmdir)
            _set(folder / limit, size)
            cgroup = Cgroup(folder)
        except OSError:
            cgroup = None
        else:
            with contextlib.suppress(FileNotFoundError):  # The kernel does not count swap.
                _set(folder / swap[0], swap[1])
        yield cgroup


def _set(control: Path, value: int) -> None:
    with control.open("r+") as file:  # Never creates it.
        file.write(str(value))
