"""Which tokens each slot of the backend holds. A finished sequence's stay, as a prefix cache."""

from arriero.backends.contract import Backend

_TRIM_TOKENS = 256  # Cached prefixes shrink by this much at a time, to make eviction rare.


def common_prefix(first: list[int], second: list[int], limit: int) -> int:
    """The length of the common prefix, up to `limit`. Slices are compared at C speed."""
    limit = min(limit, len(first), len(second))
    length, stride = 0, 8
    while stride and length < limit:
        end = min(length + stride, limit)
        if first[length:end] == second[length:end]:
            length, stride = end, stride * 2
        else:
            limit, stride = end - 1, (end - length) // 2
    return length


class Slots:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._page = backend.capacity.page_tokens
        self._free = list(reversed(range(backend.capacity.slots)))
        self._tokens: dict[int, list[int]] = {}  # A running sequence's own list, borrowed.
        self._idle: dict[int, None] = {}  # An ordered set, least recently used first.
        self.lengths = [0] * backend.capacity.slots
        """How many of its tokens each slot holds the KV of."""
        self.cached_tokens = 0
        """The room that idle slots take."""

    def room(self, tokens: int) -> int:
        return -(-tokens // self._page) * self._page

    def best_prefix(self, tokens: list[int], limit: int) -> tuple[int | None, int]:
        """The slot that holds most of `tokens[:limit]`, and how much of it."""
        best, longest = None, 0
        for slot, held in self._tokens.items():
            length = common_prefix(tokens, held, min(limit, self.lengths[slot]))
            if length > longest:
                best, longest = slot, length
        return best, longest

    def acquire(self, tokens: list[int], source: int | None, length: int) -> int:
        """A slot for `tokens`, started on `best_prefix`'s answer. One must be free or idle."""
        if source in self._idle and source is not None and length == self.lengths[source]:
            slot = source  # Its whole content is wanted: a conversation's next turn.
        else:
            slot = self._free.pop() if self._free else next(iter(self._idle))
        if slot in self._idle:
            del self._idle[slot]
            self.cached_tokens -= self.room(self.lengths[slot])
        if slot == source:
            self.truncate(slot, length)
        else:
            if self.lengths[slot]:
                self._backend.release(slot)
            self.lengths[slot] = 0 if source is None else self._backend.share(source, slot, length)
        self._tokens[slot] = tokens
        return slot

    def truncate(self, slot: int, length: int) -> None:
        if length < self.lengths[slot]:
            self.lengths[slot] = self._backend.truncate(slot, length)

    def retire(self, slot: int) -> None:
        """The slot's sequence is done with it."""
        if self.lengths[slot]:
            self._tokens[slot] = self._tokens[slot][: self.lengths[slot]]
            self._idle[slot] = None
            self.cached_tokens += self.room(self.lengths[slot])
        else:
            del self._tokens[slot]
            self._free.append(slot)

    def shrink_cache(self, tokens: int) -> None:
        """Evicts the ends of the least recently used prefixes, until `tokens` hold the rest."""
        while self.cached_tokens > tokens:
            slot = next(iter(self._idle))
            before = self.room(self.lengths[slot])
            keep = self.lengths[slot] - max(_TRIM_TOKENS, self.cached_tokens - tokens)
            if keep > 0:
                self.truncate(slot, keep)
            if keep <= 0 or not self.lengths[slot]:
                self._backend.release(slot)
                self.lengths[slot] = 0
                del self._idle[slot], self._tokens[slot]
                self._free.append(slot)
            self.cached_tokens -= before - self.room(self.lengths[slot])
