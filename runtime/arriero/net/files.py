"""How many connections and requests the limit on open files leaves room for."""

import contextlib
import resource
from dataclasses import dataclass

SPARE_CONNECTIONS = 1024  # Beside those with a request in flight.

_MOST_FILES = 1 << 20  # A container's hard limit may be a billion.
_CLOSING = 256  # Connections that were closed for others keep their files for a round.


@dataclass(frozen=True)
class Caps:
    connections: int
    requests: int
    """Below `connections`, so that there is always one to close for a probe."""

    def shortfall_warning(self, files: int) -> str:
        """For when `requests` is fewer than was asked for."""
        return (
            f"Only {self.requests} requests may be in flight, as connections are capped at "
            f"{self.connections}; raise --max-connections, or the limit of {files} open files."
        )


def raise_file_limit() -> int:
    """Returns the soft limit that is then in force."""
    soft, hard = (
        _MOST_FILES if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    # Some systems report a hard limit that they do not grant.
    for wanted in (min(hard, _MOST_FILES), 10_240):
        if soft < wanted <= hard:
            with contextlib.suppress(ValueError, OSError):
                ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))
                return wanted
    return soft


def caps_within(files: int, reserved: int, requests: int, connections: int | None = None) -> Caps:
    """`reserved` files are for other uses, but connections get at least a quarter."""
    room = max(files - reserved - _CLOSING, files // 4)
    most = min(connections or requests + SPARE_CONNECTIONS, room)
    return Caps(most, min(requests, max(1, most - min(SPARE_CONNECTIONS, max(1, most // 4)))))
