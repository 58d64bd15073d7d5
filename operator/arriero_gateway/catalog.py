"""The models that the gateway routes to. `cluster/` has the catalog that watches Kubernetes."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp

from arriero.net.adapter_headers import NO_ADAPTER, REQUEST_HEADER
from arriero_gateway.replicas import Replicas

ADAPTER_SEPARATOR = ":"  # No Kubernetes name has one, so an adapter's id is never a model's.


@dataclass(eq=False)
class Model:
    id: str
    replicas: Replicas
    created: int = 0
    adapters: Collection[str] = ()
    held: int = 0
    """Requests that wait for any replica to be up, or to have their adapter."""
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


@dataclass(frozen=True)
class Target:
    """What a request names: a model, or one of its adapters."""

    model: Model
    adapter: str | None = None
    resolved: bool = True
    """False if only a replica knows what the name means."""

    @property
    def id(self) -> str:
        return self.model.id + (ADAPTER_SEPARATOR + self.adapter if self.adapter else "")

    @property
    def headers(self) -> dict[str, str]:
        """These tell a replica what is meant, as it does not know the gateway's names."""
        return {REQUEST_HEADER: self.adapter or NO_ADAPTER} if self.resolved else {}


class Catalog(Protocol):
    def resolve(self, name: object, task: str | None = None) -> Target:
        """Looks up a request's model, or raises GatewayError. With a `task`, it may be None."""

    def models(self) -> list[Model]: ...

    def failing_watches(self) -> int:
        """The number of failing watches. Above 0, the catalog may be stale."""


class StaticCatalog:
    """A fixed list of one model's replicas. It leaves model names to them."""

    def __init__(self, session: aiohttp.ClientSession, urls: Sequence[str]) -> None:
        self.model = Model("upstream", Replicas(session))
        self.model.replicas.update(list(dict.fromkeys(urls)))

    def resolve(self, name: object, task: str | None = None) -> Target:
        return Target(self.model, resolved=False)

    def models(self) -> list[Model]:
        return [self.model]

    def failing_watches(self) -> int:
        return 0
