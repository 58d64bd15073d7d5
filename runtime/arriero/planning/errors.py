"""Why no plan can be made."""

from collections.abc import Sequence

from arriero.errors import OptionError, Part, Reason

__all__ = ["OptionError", "PlanError"]


class PlanError(OptionError):
    """`cause` is a clause that stands alone, so that a caller may quote it without the remedy."""

    def __init__(self, reason: Reason, cause: Sequence[Part], remedy: Sequence[Part]) -> None:
        first, *rest = cause
        if isinstance(first, str) and first.startswith(("the ", "a ")):
            first = first[0].upper() + first[1:]
        super().__init__(first, *rest, "; ", *remedy, ".", reason=reason)
        self.cause = tuple(cause)
