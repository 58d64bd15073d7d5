"""The errors for a model that this backend cannot serve."""

import contextlib
import logging
from collections.abc import Iterator

from arriero.backends.out_of_memory import is_out_of_memory
from arriero.errors import ArrieroError, ModelError

log = logging.getLogger(__name__)


def cannot_serve(family: str, why: str) -> ModelError:
    return ModelError(f"The architecture {family!r} is not supported, as {why}; use another model.")


@contextlib.contextmanager
def blaming_the_model(family: str) -> Iterator[None]:
    """Turns any error from transformers into a ModelError, as each architecture has its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ArrieroError) or is_out_of_memory(error):
            raise
        log.debug("transformers failed", exc_info=True)
        cause = str(error).partition("For details")[0]  # It refers to a log that is off.
        raise ModelError(
            f"transformers cannot set up the architecture {family!r} "
            f"({type(error).__name__}: {cause}); fix config.json, or use the weights that belong "
            "with it."
        ) from error
