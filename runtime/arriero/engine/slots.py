"""Which tokens each slot of the backend holds. A finished sequence's stay, as a prefix cache."""

from arriero.backends.contract import Backend
from arriero.engine.prefixes import HostCache, Saved, longest_prefix

_TRIM_TOKENS = 256  # Cached prefixes shrink by this much at a time, to make eviction rare.
_WORTH_COPYING_TOKENS = 32
_COPIES_FOR_ONE_COMPUTED = 16  # At least: a token's KV is copied that much faster than computed.


def _worth_copying(length: int) -> int:
    """The tokens that copying a prefix of this length must save."""
    return max(_WORTH_COPYING_TOKENS, length // _COPIES_FOR_ONE_COMPUTED)


class Slots:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._page = backend.capacity.page_tokens
        self._free = list(reversed(range(backend.capacity.all_slots)))
        self._tokens: dict[int, list[int]] = {}  # A running sequence's own list, borrowed.
        self._idle: dict[int, None] = {}  # An ordered set, least recently used first.
        self.lengths = [0] * backend.capacity.all_slots
        """How many of its tokens each slot holds the KV of."""
        self.cached_tokens = 0
        """The room that idle slots take."""
        self.host = HostCache(backend.capacity.host_tokens)

    def room(self, tokens: int) -> int:
        return -(-tokens // self._page) * self._page

    def best_prefix(
        self, tokens: list[int], limit: int, without: int | None = None
    ) -> tuple[int | None, int]:
        """The slot that holds most of `tokens[:limit]`, and how much of it."""
        slots = ((slot, held) for slot, held in self._tokens.items() if slot != without)
        return longest_prefix(tokens, ((s, held, min(limit, self.lengths[s])) for s, held in slots))

    def recall(self, tokens: list[int], limit: int, found: int, room: int) -> bool:
        """Brings a prefix back from host memory into an idle slot, if it beats `found` by enough.

        `room` is what running sequences leave of the KV cache. A slot must be free or idle.
        """
        saved, length = self.host.best(tokens, limit)
        if saved is None or (size := self.room(len(saved.tokens))) > room:
            return False
        if length - found < _worth_copying(len(saved.tokens)):
            return False
        self.host.remove(saved)
        self.shrink_cache(room - size)
        if not self._free:
            self._evict(next(iter(self._idle)))
        if not self._backend.restore(self._free[-1], saved.kv):
            return True  # The slots have changed all the same.
        slot = self._free.pop()
        self._tokens[slot], self.lengths[slot] = saved.tokens, len(saved.tokens)
        self.retire(slot)
        return True

    def acquire(self, tokens: list[int], source: int | None, length: int) -> int:
        """A slot for `tokens`, started on `best_prefix`'s answer. One must be free or idle."""
        if source in self._idle and source is not None and length == self.lengths[source]:
            slot = source  # Its whole content is wanted: a conversation's next turn.
        else:
            slot = self._free.pop() if self._free else next(iter(self._idle))
        if slot in self._idle:
            self._save(slot, length if slot == source else 0)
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
            keep = self.lengths[slot] - max(_TRIM_TOKENS, self.cached_tokens - tokens)
            if keep > 0:
                self._save(slot, keep)
                self.cached_tokens -= self.room(self.lengths[slot])
                self.truncate(slot, keep)
                self.cached_tokens += self.room(self.lengths[slot])
            if keep <= 0 or not self.lengths[slot]:
                self._evict(slot)

    def _evict(self, slot: int) -> None:
        self._save(slot, 0)
        self._backend.release(slot)
        self.cached_tokens -= self.room(self.lengths[slot])
        self.lengths[slot] = 0
        del self._idle[slot], self._tokens[slot]
        self._free.append(slot)

    def _save(self, slot: int, keep: int) -> None:
        """Before a slot is cut to `keep`: copies it to host memory, unless little would be lost."""
        length = self.lengths[slot]
        spared = length - _worth_copying(length)  # If more stays anywhere, little is lost.
        if keep > spared or length > self.host.capacity_tokens:
            return
        tokens = self._tokens[slot][:length]
        elsewhere = self.host.best(tokens, length)[1], self.best_prefix(tokens, length, slot)[1]
        if max(elsewhere) <= spared:
            self.host.make_room(tokens)
            self.host.add(Saved(tokens, self._backend.save(slot)))
