"""A radix tree that finds the holder (a slot or a host cache entry) of a prompt's longest prefix.

Tokens are packed into bytes, so a long edge costs one memcmp, and the tree keeps each prefix once.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

_TOKEN_BYTES = array("I").itemsize

T = TypeVar("T")


class PrefixKey(NamedTuple):
    """Tokens in a namespace. That is the adapter and the cache salt: no prefix is in two."""

    namespace: str
    data: bytes = b""

    @property
    def length(self) -> int:
        return len(self.data) // _TOKEN_BYTES

    def plus(self, tokens: Iterable[int]) -> "PrefixKey":
        return PrefixKey(self.namespace, self.data + array("I", tokens).tobytes())

    def common_length(self, other: "PrefixKey") -> int:
        if self.namespace != other.namespace:
            return 0
        return _matched(self.data, 0, len(self.data), other.data) // _TOKEN_BYTES

    def shares(self, other: "PrefixKey", length: int) -> bool:
        """Whether both start with the same `length` tokens."""
        end = length * _TOKEN_BYTES
        # Compare the last token first: it rejects most keys, even after a long common prefix.
        return (
            self.data[end - _TOKEN_BYTES : end] == other.data[end - _TOKEN_BYTES : end]
            and self.namespace == other.namespace
            and end <= len(self.data)
            and other.data.startswith(memoryview(self.data)[:end])
        )


@dataclass(eq=False, slots=True)
class _Node(Generic[T]):
    """Every node except a root has a holder, or at least two children."""

    parent: "_Node[T] | None"
    edge: bytes
    depth: int
    """Bytes from the root to the end of the edge."""
    children: "dict[bytes, _Node[T]]" = field(default_factory=dict)
    """Keyed by the first token of the child's edge."""
    holders: dict[T, None] = field(default_factory=dict)
    """An ordered set of the holders whose tokens end at this node."""

    def add_child(self, child: "_Node[T]") -> "_Node[T]":
        child.parent, self.children[child.edge[:_TOKEN_BYTES]] = self, child
        return child

    def split(self, depth: int) -> "_Node[T]":
        """Returns the node that ends at `depth`, splitting this node's edge if necessary."""
        if depth == self.depth or self.parent is None:
            return self
        cut = depth - self.parent.depth
        upper = self.parent.add_child(_Node(None, self.edge[:cut], depth))
        self.edge = self.edge[cut:]
        upper.add_child(self)
        return upper

    def path(self) -> "Iterator[_Node[T]]":
        """This node and its ancestors, up to the root."""
        node: _Node[T] | None = self
        while node:
            yield node
            node = node.parent


def _matched(data: bytes, start: int, end: int, edge: bytes) -> int:
    """How many bytes of `edge`, in whole tokens, `data[start:end]` begins with."""
    if data.startswith(edge, start, end):
        return len(edge)
    view, low, high = memoryview(edge), 0, min(len(edge), end - start) // _TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if data.startswith(
            view[low * _TOKEN_BYTES : middle * _TOKEN_BYTES], start + low * _TOKEN_BYTES
        ):
            low = middle
        else:
            high = middle - 1
    return low * _TOKEN_BYTES


class PrefixIndex(Generic[T]):
    def __init__(self) -> None:
        self._roots: dict[str, _Node[T]] = {}
        self._locations: dict[T, tuple[str, _Node[T]]] = {}

    def match(self, key: PrefixKey, limit: int) -> tuple[T | None, int]:
        """The holder of the longest prefix of up to `limit` tokens, and the prefix's length.

        A holder whose tokens end exactly there is preferred.
        """
        node, depth = self._descend(key, limit)
        if node is None or not depth:
            return None, 0
        while not node.holders:
            node = next(reversed(node.children.values()))
        return next(reversed(node.holders)), depth // _TOKEN_BYTES

    def prefixes_of(self, key: PrefixKey, limit: int | None = None) -> list[T]:
        """The holders whose tokens are a prefix of `key`, up to `limit` long. Longest first."""
        node, depth = self._descend(key, key.length if limit is None else limit)
        path = node.path() if node else ()
        return [holder for each in path if each.depth <= depth for holder in each.holders]

    def put(self, holder: T, key: PrefixKey, length: int) -> None:
        """Sets the holder's tokens to the first `length` of `key`."""
        if not length:
            self.remove(holder)
            return
        node, depth = self._descend(key, length)
        if node is None:
            node = self._roots[key.namespace] = _Node(None, b"", 0)
        node, end = node.split(depth), length * _TOKEN_BYTES
        if depth < end:
            node = node.add_child(_Node(None, key.data[depth:end], end))
        self._move(holder, key.namespace, node)

    def truncate(self, holder: T, length: int) -> None:
        """Shortens the holder's tokens to at most `length`."""
        if not length:
            self.remove(holder)
        elif length < self.length(holder):
            namespace, node = self._locations[holder]
            while node.parent and node.parent.depth >= length * _TOKEN_BYTES:
                node = node.parent
            self._move(holder, namespace, node.split(length * _TOKEN_BYTES))

    def remove(self, holder: T) -> None:
        if location := self._locations.pop(holder, None):
            self._detach(holder, *location)

    def length(self, holder: T) -> int:
        location = self._locations.get(holder)
        return location[1].depth // _TOKEN_BYTES if location else 0

    def key(self, holder: T) -> PrefixKey:
        namespace, node = self._locations[holder]
        return PrefixKey(namespace, b"".join(reversed([each.edge for each in node.path()])))

    def overlap(self, holder: T) -> int:
        """The length of the longest prefix that this holder has in common with another."""
        _, node = self._locations[holder]
        alone = len(node.holders) == 1 and not node.children
        return (node.parent.depth if alone and node.parent else node.depth) // _TOKEN_BYTES

    def _descend(self, key: PrefixKey, limit: int) -> tuple[_Node[T] | None, int]:
        """The node on whose edge the match ends, and the bytes that match."""
        node, data = self._roots.get(key.namespace), key.data
        depth, end = 0, min(len(data), limit * _TOKEN_BYTES)
        while node and depth == node.depth < end:
            child = node.children.get(data[depth : depth + _TOKEN_BYTES])
            if child is None:
                break
            node, depth = child, depth + _matched(data, depth, end, child.edge)
        return node, depth

    def _move(self, holder: T, namespace: str, node: _Node[T]) -> None:
        before, self._locations[holder] = self._locations.get(holder), (namespace, node)
        node.holders[holder] = None
        if before and before[1] is not node:
            self._detach(holder, *before)

    def _detach(self, holder: T, namespace: str, node: _Node[T]) -> None:
        del node.holders[holder]
        if node.parent and not (node.holders or node.children):
            del node.parent.children[node.edge[:_TOKEN_BYTES]]
            node = node.parent
        if node.parent is None:
            if not node.children:
                del self._roots[namespace]
        elif not node.holders and len(node.children) == 1:
            _, child = node.children.popitem()
            child.edge = node.edge + child.edge
            node.parent.add_child(child)
