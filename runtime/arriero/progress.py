"""Reports the progress of a long job: as a bar on a terminal, or else as periodic log lines."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from arriero.units import format_bytes

log = logging.getLogger(__name__)

_LOG_SECONDS = 5.0


@contextmanager
def byte_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of bytes done so far."""
    if sys.stderr.isatty():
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
