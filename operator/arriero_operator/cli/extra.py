"""The error that a command gives when it is installed without the operator extra."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requires_operator_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: This command needs the operator extra ({error}); "
            "run `pip install '.[operator]'` in a clone of Arriero, or `make setup` for its .venv."
        )
