"""The models that the gateway routes to. `cluster/` has the catalog that watches Kubernetes."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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

    async def check_key(self, headers: Mapping[str, str]) -> None:
        """Checks the API key before a request is held. Replicas check all other requests."""

    def check_replica_expected(self) -> None:
        """Raises GatewayError if waiting is pointless, because no replica will start."""

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1


class Catalog(Protocol):
    def find(self, name: object) -> Model:
        """Looks up a request's `model` field, or raises GatewayError."""

    def models(self) -> list[Model]: ...

    def failing_watches(self) -> int:
        """The number of failing watches. Above 0, the catalog may be stale."""


class StaticCatalog:
    """A fixed list of one model's replicas. Like a replica, it accepts any model name."""

    def __init__(self, session: aiohttp.ClientSession, urls: Sequence[str]) -> None:
        self.model = Model("upstream", Replicas(session))
        self.model.replicas.update(list(dict.fromkeys(urls)))

    def find(self, name: object) -> Model:
        return self.model

    def models(self) -> list[Model]:
        return [self.model]

    def failing_watches(self) -> int:
        return 0
