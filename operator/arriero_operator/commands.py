"""Entry points. They are installed with or without the operator extra, so they import it late."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: This command needs the operator extra ({error}); "
            "run `pip install '.[operator]'` in a clone of Arriero."
        )


def operator() -> None:
    with needing_the_extra():
        from arriero_operator.main import main
    main()


def kubectl_plugin() -> None:
    with needing_the_extra():
        from arriero_operator.plan import main
    main()
