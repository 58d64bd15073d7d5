"""The latest known version of each object of one kind, like client-go's Store.

Updates come from three sources, in any order: watches, periodic lists, and the replies to our own
writes. The resource version decides which is the latest.
"""

from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from arriero_operator.objects.names import Json, Key

T = TypeVar("T")


def key_of(body: Json) -> Key:
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]


def version_of(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


class Store(Generic[T]):
    def __init__(
        self, read: Callable[[Json], T], changed: Callable[[Key, T | None, T | None], set[Key]]
    ) -> None:
        """`read` extracts what is stored. `changed` returns the keys that a change affects."""
        self.values: dict[Key, T] = {}
        self._versions: dict[Key, int] = {}  # Kept for deleted objects until the next list.
        self._listed: dict[str | None, int] = {}  # The last list's version, by its namespace.
        self._read = read
        self._changed = changed

    def is_newer(self, body: Json) -> bool:
        key = key_of(body)
        listed = self._listed.get(key[0], self._listed.get(None, 0))
        return version_of(body) > self._versions.get(key, listed)

    def put(self, body: Json) -> set[Key]:
        if not self.is_newer(body):
            return set()
        key, new = key_of(body), self._read(body)
        old, self.values[key] = self.values.get(key), new
        self._versions[key] = version_of(body)
        return self._changed(key, old, new) if old != new else set()

    def drop(self, key: Key, version: int) -> set[Key]:
        if version < self._versions.get(key, 0):
            return set()
        self._versions[key] = version
        old = self.values.pop(key, None)
        return set() if old is None else self._changed(key, old, None)

    def keep_only(self, keys: Collection[Key], namespace: str | None, version: int) -> set[Key]:
        """After a list, drops the objects that it lacks, unless they are newer than the list."""
        affected = set()
        for key, known in list(self._versions.items()):
            if namespace in (None, key[0]) and key not in keys and known <= version:
                affected |= self.drop(key, version)
                del self._versions[key]
        self._listed[namespace] = version
        return affected
