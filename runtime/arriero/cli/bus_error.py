"""Exits with a clear message on SIGBUS, which is raised when a mapped file is truncated."""

import ctypes
import signal
import threading

from arriero.cli import entry
from arriero.errors import ModelError
from arriero.model.sources.weight_files import check_open_files

_first = threading.Lock()  # Every computing thread faults. All but the first wait here until exit.


def _on_bus_error(_: int) -> None:
    _first.acquire()
    reason = (
        "A mapped file could not be read (SIGBUS); check the disk that holds the model, "
        "and that nothing writes to its files."
    )
    try:
        check_open_files()
    except ModelError as error:
        reason = str(error)
    finally:
        entry.abort(reason)


# The signal module would return to the faulting instruction before it ran a handler.
_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)


def explain_bus_errors() -> None:
    ctypes.CDLL(None).signal(signal.SIGBUS, _handler)
