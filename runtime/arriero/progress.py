"""Reports the progress of a long job: as a bar on a terminal, or else as periodic log lines."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from arriero.units import format_bytes

log = logging.getLogger(__name__)

_LOG_SECONDS = 5.0

Phase = Literal["Downloading", "Converting"]


@dataclass(eq=False)
class Progress:
    phase: Phase
    percent: int | None = None
    """Of all the phase's files, if their size is known."""


_running: list[Progress] = []
_in_background = ContextVar("in_background", default=False)


def current() -> Progress | None:
    """The download or conversion that this process is busy with. Any thread may ask."""
    return next(reversed(_running.copy()), None)


def work_in_background() -> None:
    """Keeps this thread's jobs out of `current`, and in log lines, as there can be one bar only."""
    _in_background.set(True)


@contextmanager
def in_phase(phase: Phase) -> Iterator[Progress]:
    running = [] if _in_background.get() else _running
    running.append(progress := Progress(phase))
    try:
        yield progress
    finally:
        running.remove(progress)


@contextmanager
def byte_progress(
    label: str, total: int | None, phase: Phase | None = None
) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the bytes done so far. With a `phase`, `current` shows them."""
    with in_phase(phase) if phase else nullcontext() as progress, _shown(label, total) as show:

        def report(done: int) -> None:
            if progress and total:
                progress.percent = min(100, 100 * done // total)
            show(done)

        yield report


@contextmanager
def _shown(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    if sys.stderr.isatty() and not _in_background.get():
        from rich import console, progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.update(task, completed=done)
        return

    logged = time.monotonic()

    def report(done: int) -> None:
        nonlocal logged
        if time.monotonic() - logged >= _LOG_SECONDS:
            logged = time.monotonic()
            log.info("%s: %s", label, f"{done / total:.0%}" if total else format_bytes(done))

    log.info("%s%s", label, f" ({format_bytes(total)})" if total else "")
    yield report
