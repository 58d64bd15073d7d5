"""When a request for a model's files is tried again, and for how long."""

import contextlib
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC
from email.utils import parsedate_to_datetime
from time import sleep
from typing import TypeVar

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from arriero.errors import ArrieroError, Part, Reason

log = logging.getLogger(__name__)

# Seconds. Few enough that a wrong address is soon reported, by the operator's inspect Job too.
_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_MAX_WAIT_SECONDS = 360  # Of all pauses together. The Hub counts requests over 300.
_JITTER = 0.25  # Replicas that failed together must not come back together.
_URL_SECRETS = re.compile(r"(?<=//)[^/\s]*@|\?\S+")

_T = TypeVar("_T")


class UnreachableError(ArrieroError):
    """The server gave no usable answer. The message is a clause for the caller's own sentence."""

    def __init__(self, *parts: Part) -> None:
        super().__init__(*parts, reason=Reason.SOURCE_UNREACHABLE)


class TransientError(UnreachableError):
    """Another try may get one."""

    def __init__(self, cause: str, asked_seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.asked_seconds = asked_seconds


def retrying(attempt: Callable[[], _T], label: str, gained: Callable[[], int] = lambda: 0) -> _T:
    """`gained` counts the bytes so far. An attempt that adds to them starts the bounds again."""
    failures, waited, best = 0, 0.0, gained()
    while True:
        try:
            return attempt()
        except TransientError as error:
            if gained() > best:
                failures, waited, best = 0, 0.0, gained()
            if failures == len(_PAUSES):
                raise UnreachableError(*error.parts, f", after {failures + 1} tries") from error
            if error.asked_seconds > _MAX_WAIT_SECONDS - waited:
                asked = f"which asks for a wait of {error.asked_seconds:.0f} s"
                raise UnreachableError(*error.parts, f", {asked}") from error
            own = _PAUSES[failures]
            pause = max(own, error.asked_seconds) + random.uniform(0, _JITTER * own)
            pause = min(pause, _MAX_WAIT_SECONDS - waited)
            failures, waited = failures + 1, waited + pause
            message = "Cannot get %s (%s); retry %d of %d is in %.1f s"
            log.warning(message, label, error, failures, len(_PAUSES), pause)
            sleep(pause)


@contextlib.contextmanager
def network_faults() -> Iterator[None]:
    """Turns the HTTP client's errors into ours."""
    try:
        yield
    except httpx2.RequestError as error:
        cause = _URL_SECRETS.sub("", str(error)) or type(error).__name__
        lasting = isinstance(error, httpx2.UnsupportedProtocol | httpx2.TooManyRedirects)
        if lasting or "CERTIFICATE_VERIFY_FAILED" in cause:
            raise UnreachableError(cause) from error
        raise TransientError(cause) from error


def raise_if_transient(response: httpx2.Response) -> None:
    if response.status_code in (408, 429) or response.status_code >= 500:
        raise TransientError(f"HTTP {response.status_code}", _asked_seconds(response))


def _asked_seconds(response: httpx2.Response) -> float:
    headers = response.headers
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    if moment := _timestamp(after):
        # By the server's own clock, as ours may differ.
        return moment - (_timestamp(headers.get("Date", "")) or time.time())
    with contextlib.suppress(ValueError, OverflowError):
        # Every answer of the Hub has this header, however much of the quota is left.
        limit = parse_ratelimit_headers(headers)
        if limit and (response.status_code == 429 or not limit.remaining):
            return float(limit.reset_in_seconds)
    return 0.0


def _timestamp(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
