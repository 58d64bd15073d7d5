"""The errors of the replicas that have turned one request down, where another might take it."""

from collections.abc import Collection

from aiohttp import web

from arriero.net.adapter_headers import FAILED

OUTDATED = "Outdated"
"""Beside an adapter's phases: the replica is of a release that has no adapters."""


class Rejections:
    def __init__(self) -> None:
        self._by_url: dict[str, tuple[web.Response, str | None]] = {}

    def add(self, url: str, response: web.Response, phase: str | None) -> None:
        """`phase` is that of the request's adapter, if that is why the replica refuses."""
        self._by_url[url] = response, phase

    @property
    def urls(self) -> Collection[str]:
        return self._by_url.keys()

    @property
    def phases(self) -> set[str | None]:
        return {phase for _, phase in self._by_url.values()}

    @property
    def any_busy(self) -> bool:
        return any(response.status == 429 for response, _ in self._by_url.values())

    def most_telling(self) -> web.Response:
        """A busy replica may have what the others lack, so that the client should retry."""

        def rank(rejection: tuple[web.Response, str | None]) -> tuple[bool, ...]:
            response, phase = rejection
            return response.status == 429, phase is None, phase == FAILED

        return max(reversed(self._by_url.values()), key=rank)[0]

    def clear(self) -> None:
        """Lets the replicas be asked again, but for outdated ones, which would answer in vain."""
        self._by_url = {url: each for url, each in self._by_url.items() if each[1] == OUTDATED}
