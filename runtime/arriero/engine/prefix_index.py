"""A radix tree of token sequences: finds who holds the longest prefix of a prompt.

Tokens are packed into bytes, so a long edge costs one memcmp, and the tree keeps each prefix once.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

_WIDTH = array("I").itemsize  # Bytes for each token.

T = TypeVar("T")


class PrefixKey(NamedTuple):
    """Tokens in a namespace. Keys of different namespaces have nothing in common."""

    namespace: str
    data: bytes = b""

    @property
    def length(self) -> int:
        return len(self.data) // _WIDTH

    def plus(self, tokens: Iterable[int]) -> "PrefixKey":
        return PrefixKey(self.namespace, self.data + array("I", tokens).tobytes())

    def shares(self, other: "PrefixKey", length: int) -> bool:
        """Whether both start with the same `length` tokens."""
        end = length * _WIDTH
        # The last token rules out most, however long the system prompt that they all share.
        return (
            self.data[end - _WIDTH : end] == other.data[end - _WIDTH : end]
            and self.namespace == other.namespace
            and end <= len(self.data)
            and other.data.startswith(memoryview(self.data)[:end])
        )


@dataclass(eq=False, slots=True)
class _Node(Generic[T]):
    """Each but a root has a holder or two children."""

    parent: "_Node[T] | None"
    edge: bytes
    depth: int
    """Bytes from the root to the end of the edge."""
    children: "dict[bytes, _Node[T]]" = field(default_factory=dict)
    """By their first token."""
    holders: dict[T, None] = field(default_factory=dict)
    """An ordered set of those whose tokens end here."""

    def adopt(self, child: "_Node[T]") -> "_Node[T]":
        child.parent, self.children[child.edge[:_WIDTH]] = self, child
        return child

    def split(self, depth: int) -> "_Node[T]":
        """The node that ends at `depth`, which lies on this edge."""
        if depth == self.depth or self.parent is None:
            return self
        cut = depth - self.parent.depth
        upper = self.parent.adopt(_Node(None, self.edge[:cut], depth))
        self.edge = self.edge[cut:]
        upper.adopt(self)
        return upper

    def path(self) -> "Iterator[_Node[T]]":
        """From here to the root."""
        node: _Node[T] | None = self
        while node:
            yield node
            node = node.parent


def _matched(data: bytes, start: int, end: int, edge: bytes) -> int:
    """How many bytes of `edge`, in whole tokens, `data[start:end]` begins with."""
    if data.startswith(edge, start, end):
        return len(edge)
    view, low, high = memoryview(edge), 0, min(len(edge), end - start) // _WIDTH
    while low < high:
        middle = (low + high + 1) // 2
        if data.startswith(view[low * _WIDTH : middle * _WIDTH], start + low * _WIDTH):
            low = middle
        else:
            high = middle - 1
    return low * _WIDTH


class PrefixIndex(Generic[T]):
    def __init__(self) -> None:
        self._roots: dict[str, _Node[T]] = {}
        self._places: dict[T, tuple[str, _Node[T]]] = {}

    def match(self, key: PrefixKey, limit: int) -> tuple[T | None, int]:
        """Who holds most of the first `limit` tokens, and how many. Best is one with no more."""
        node, depth = self._descend(key, limit)
        if node is None or not depth:
            return None, 0
        while not node.holders:
            node = next(reversed(node.children.values()))
        return next(reversed(node.holders)), depth // _WIDTH

    def within(self, key: PrefixKey) -> list[T]:
        """Those whose tokens are a prefix of `key`."""
        node, depth = self._descend(key, key.length)
        path = node.path() if node else ()
        return [holder for each in path if each.depth <= depth for holder in each.holders]

    def put(self, holder: T, key: PrefixKey, length: int) -> None:
        """From now on it holds the first `length` tokens of `key`, and nothing else."""
        if not length:
            self.remove(holder)
            return
        node, depth = self._descend(key, length)
        if node is None:
            node = self._roots[key.namespace] = _Node(None, b"", 0)
        node, end = node.split(depth), length * _WIDTH
        if depth < end:
            node = node.adopt(_Node(None, key.data[depth:end], end))
        self._move(holder, key.namespace, node)

    def cut(self, holder: T, length: int) -> None:
        """It holds at most `length` tokens."""
        if not length:
            self.remove(holder)
        elif length < self.length(holder):
            namespace, node = self._places[holder]
            while node.parent and node.parent.depth >= length * _WIDTH:
                node = node.parent
            self._move(holder, namespace, node.split(length * _WIDTH))

    def remove(self, holder: T) -> None:
        if place := self._places.pop(holder, None):
            self._leave(holder, *place)

    def length(self, holder: T) -> int:
        place = self._places.get(holder)
        return place[1].depth // _WIDTH if place else 0

    def key(self, holder: T) -> PrefixKey:
        namespace, node = self._places[holder]
        return PrefixKey(namespace, b"".join(reversed([each.edge for each in node.path()])))

    def overlap(self, holder: T) -> int:
        """The most of its tokens that another holds too."""
        _, node = self._places[holder]
        alone = len(node.holders) == 1 and not node.children
        return (node.parent.depth if alone and node.parent else node.depth) // _WIDTH

    def _descend(self, key: PrefixKey, limit: int) -> tuple[_Node[T] | None, int]:
        """The node on whose edge the match ends, and the bytes that match."""
        node, data = self._roots.get(key.namespace), key.data
        depth, end = 0, min(len(data), limit * _WIDTH)
        while node and depth == node.depth < end:
            child = node.children.get(data[depth : depth + _WIDTH])
            if child is None:
                break
            node, depth = child, depth + _matched(data, depth, end, child.edge)
        return node, depth

    def _move(self, holder: T, namespace: str, node: _Node[T]) -> None:
        before, self._places[holder] = self._places.get(holder), (namespace, node)
        node.holders[holder] = None
        if before and before[1] is not node:
            self._leave(holder, *before)

    def _leave(self, holder: T, namespace: str, node: _Node[T]) -> None:
        del node.holders[holder]
        if node.parent and not (node.holders or node.children):
            del node.parent.children[node.edge[:_WIDTH]]
            node = node.parent
        if node.parent is None:
            if not node.children:
                del self._roots[namespace]
        elif not node.holders and len(node.children) == 1:
            _, child = node.children.popitem()
            child.edge = node.edge + child.edge
            node.parent.adopt(child)
