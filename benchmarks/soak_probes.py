"""Times a server's probes, in a process of its own so that the load's event loop adds nothing."""

import http.client
import math
import time

PATHS = ("/health", "/metrics")

_PAUSE_SECONDS = 0.1
_TIMEOUT_SECONDS = 5  # As the pod's probes have.


def time_probes(port: int, seconds: float) -> dict[str, list[float]]:
    """Times each probe on a new connection, as the kubelet makes them. A failure is infinity."""
    times: dict[str, list[float]] = {path: [] for path in PATHS}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for path in PATHS:
            times[path].append(_probe(port, path))
            time.sleep(_PAUSE_SECONDS)
    return times


def _probe(port: int, path: str) -> float:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS)
    started = time.monotonic()
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        reply.read()
        return time.monotonic() - started if reply.status == 200 else math.inf
    except (OSError, http.client.HTTPException):
        return math.inf
    finally:
        connection.close()
