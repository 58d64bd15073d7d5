"""One model's replicas: which are healthy, and how many requests this gateway has at each."""

import asyncio
import contextlib
import logging
import random
import socket
from collections import Counter
from collections.abc import Collection, Iterator

import aiohttp

from arriero_gateway import affinity

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3
_PROBE_PAUSE_SECONDS = 0.25
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
# A node that vanishes closes no connection. With these the kernel gives up after 20 seconds.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 20_000}


def new_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=30, socket_factory=_new_socket)
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding"],
        auto_decompress=False,
    )


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    new = socket.socket(*address[:3])
    new.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if option := getattr(socket, name, None):
            new.setsockopt(socket.IPPROTO_TCP, option, value)
    return new


class Replicas:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session
        self.urls: Collection[str] = ()
        self._in_flight: Counter[str] = Counter()
        self._probes: dict[str, asyncio.Task[None]] = {}  # One for each unhealthy replica.
        self._changed = asyncio.Event()

    @property
    def up(self) -> list[str]:
        return [url for url in self.urls if url not in self._probes]

    def update(self, urls: Collection[str]) -> None:
        """Sets the ready replicas. Requests in flight are left, as a terminating pod drains."""
        self.urls = urls
        for url in self._probes.keys() - urls:
            self._probes.pop(url).cancel()
        self._notify()

    async def changed(self) -> None:
        await self._changed.wait()

    def choose(
        self, key: bytes | None, excluded: Collection[str], *, follow_up: bool
    ) -> str | None:
        """With no `key`, one of the least loaded, at random so that gateways do not agree."""
        loads = {url: self._in_flight[url] for url in self.up if url not in excluded}
        if not loads:
            return None
        if key is None:
            return min(loads, key=lambda url: (loads[url], random.random()))
        return affinity.choose(key, loads, follow_up=follow_up)

    @contextlib.contextmanager
    def track_request(self, url: str) -> Iterator[None]:
        self._in_flight[url] += 1
        try:
            yield
        finally:
            self._in_flight[url] -= 1
            if not self._in_flight[url]:
                del self._in_flight[url]

    def mark_unhealthy(self, url: str, reason: str) -> None:
        """Excludes a replica until its /health passes. A readiness probe would notice later."""
        if url in self.urls and url not in self._probes:
            logger.warning("%s is passed over until it is healthy: %s", url, reason)
            self._probes[url] = asyncio.create_task(self._probe(url))

    async def health(self, url: str) -> int | None:
        """The HTTP status of the replica's /health, or None if it does not respond."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            probe = self.session.get(f"{url}/health", timeout=_PROBE_TIMEOUT, allow_redirects=False)
            async with probe as response:
                return response.status
        return None

    async def _probe(self, url: str) -> None:
        status = None
        while status is None or status >= 500:
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)
            status = await self.health(url)
        del self._probes[url]
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
