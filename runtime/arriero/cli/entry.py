"""What both commands do around their work: quiet libraries, and one sentence for a fatal error."""

import contextlib
import logging
import os
import sys
from pathlib import Path

import typer

from arriero.cli import logs
from arriero.errors import ArrieroError

_TERMINATION_LOG = Path("/dev/termination-log")  # Kubernetes puts its content in the pod's status.


def new_app(about: str) -> typer.Typer:
    # Rich tracebacks can show local variables, and those include keys.
    return typer.Typer(
        help=about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


def run(app: typer.Typer) -> None:
    # These pools would only compete with the backend's threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app()
    except ArrieroError as error:
        _report(str(error))
        sys.exit(1)


def abort(reason: str) -> None:
    """Ends the process from any thread, as a fatal error does."""
    _report(reason)
    os._exit(1)


def _report(reason: str) -> None:
    message = " ".join(reason.split())
    if logs.is_json():
        logging.getLogger("arriero").critical("%s", message)
    else:
        print(f"error: {message}", file=sys.stderr)
    with contextlib.suppress(OSError):
        # `inspect --output` may have put more there.
        if _TERMINATION_LOG.is_file() and not _TERMINATION_LOG.stat().st_size:
            _TERMINATION_LOG.write_text(message)
