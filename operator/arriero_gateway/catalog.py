"""What the gateway knows of models, wherever it learns it. `cluster/` has the other catalog."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp

from arriero_gateway.replicas import Replicas


@dataclass(eq=False)
class Model:
    id: str
    replicas: Replicas
    created: int = 0
    held: int = 0
    """Requests that wait for any replica to be up."""
    retries: int = 0
    statuses: Counter[int] = field(default_factory=Counter)

    async def check_key(self, authorization: str) -> None:
        """Raises unless the caller may have a request held. Otherwise a replica is the judge."""

    def check_expected(self) -> None:
        """Raises if no replica is on its way."""

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1


class Catalog(Protocol):
    def find(self, name: object) -> Model:
        """By a request's `model` field. Raises GatewayError."""

    def models(self) -> list[Model]: ...

    def failing_watches(self) -> int:
        """While there are any, what it knows may be out of date."""


class FixedCatalog:
    """Replicas of one model, which answers to any name, as a replica itself does."""

    def __init__(self, session: aiohttp.ClientSession, urls: Sequence[str]) -> None:
        self.model = Model("upstream", Replicas(session))
        self.model.replicas.update(list(dict.fromkeys(urls)))

    def find(self, name: object) -> Model:
        return self.model

    def models(self) -> list[Model]:
        return [self.model]

    def failing_watches(self) -> int:
        return 0
