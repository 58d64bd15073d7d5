"""How many connections and requests the limit on open files leaves room for."""

import contextlib
import resource
from dataclasses import dataclass

from arriero.errors import OptionError, Setting

SPARE_CONNECTIONS = 1024  # Beside those with a request in flight.

_MAX_FILES = 1 << 20  # A container's hard limit may be a billion.
_CLOSING_FILES = 256  # Connections that were closed for others keep their files for a round.


@dataclass(frozen=True)
class ConnectionLimits:
    connections: int
    requests: int
    """Below `connections`, so that there is always one to close for a probe."""

    def shortfall_warning(self, files: int) -> OptionError:
        """For when `requests` is fewer than was asked for."""
        return OptionError(
            f"Only {self.requests} requests may be in flight, as connections are capped at "
            f"{self.connections}; raise ",
            Setting("max_connections"),
            f", or the limit of {files} open files.",
        )


def raise_file_limit() -> int:
    """Returns the soft limit that is then in force."""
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
    """`reserved` files are for other uses, but connections get at least a quarter."""
    room = max(files - reserved - _CLOSING_FILES, files // 4)
    max_connections = min(connections or requests + SPARE_CONNECTIONS, room)
    return ConnectionLimits(
        max_connections,
        min(
            requests, max(1, max_connections - min(SPARE_CONNECTIONS, max(1, max_connections // 4)))
        ),
    )
