"""Derives the limits on connections and requests from the limit on open files."""

import contextlib
import resource
from dataclasses import dataclass

from arriero.errors import OptionError, Setting

SPARE_CONNECTIONS = 1024  # In addition to those with a request in flight.

_MAX_FILES = 1 << 20  # A container's hard limit may be a billion.
_CLOSING_FILES = 256  # An evicted connection keeps its file until the next loop iteration.


@dataclass(frozen=True)
class ConnectionLimits:
    connections: int
    requests: int
    """Fewer than `connections`, so that one can always be evicted for a health probe."""

    def shortfall_warning(self, files: int) -> OptionError:
        """The warning to log when `requests` is lower than the configured limit."""
        return OptionError(
            f"Only {self.requests} requests may be in flight, as connections are capped at "
            f"{self.connections}; raise ",
            Setting("max_connections"),
            f", or the limit of {files} open files.",
        )


def raise_file_limit() -> int:
    """Raises the soft limit on open files as far as allowed, and returns it."""
    soft, hard = (
        _MAX_FILES if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    # Some systems report a hard limit that they do not grant.
    for wanted in (min(hard, _MAX_FILES), 10_240):
        if soft < wanted <= hard:
            with contextlib.suppress(ValueError, OSError):
                ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))
                return wanted
    return soft


def connection_limits(
    files: int, reserved: int, requests: int, connections: int | None = None
) -> ConnectionLimits:
    """Sets `reserved` files aside for other uses, but leaves connections at least a quarter."""
    room = max(files - reserved - _CLOSING_FILES, files // 4)
    max_connections = min(connections or requests + SPARE_CONNECTIONS, room)
    return ConnectionLimits(
        max_connections,
        min(
            requests, max(1, max_connections - min(SPARE_CONNECTIONS, max(1, max_connections // 4)))
        ),
    )
