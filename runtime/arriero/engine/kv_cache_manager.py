"""Which tokens each slot of the backend holds. A finished sequence's stay, as a prefix cache."""

from collections import OrderedDict

from arriero.backends.contract import Backend
from arriero.engine.host_cache import HostCache
from arriero.engine.prefix_index import PrefixIndex, PrefixKey
from arriero.engine.shared_pages import SharedPages

_TRIM_TOKENS = 256  # Cached prefixes shrink by this much at a time, to make eviction rare.
_WORTH_COPYING_TOKENS = 32
_COPIES_FOR_ONE_COMPUTED = 16  # At least: a token's KV is copied that much faster than computed.


def _worth_copying(length: int) -> int:
    """The tokens that copying a prefix of this length must save."""
    return max(_WORTH_COPYING_TOKENS, length // _COPIES_FOR_ONE_COMPUTED)


class KVCacheManager:
    def __init__(self, backend: Backend) -> None:
        capacity = backend.capacity
        self._backend = backend
        self._page = capacity.page_tokens
        self._shares_pages = capacity.shares_pages
        self._shared = SharedPages()
        self._index = PrefixIndex[int]()
        self._free = list(reversed(range(capacity.all_slots)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._idle_room = 0
        self.lengths = [0] * capacity.all_slots
        """How many of its tokens each slot holds the KV of."""
        self.filling: dict[int, PrefixKey] = {}
        """The running slots that had not computed their prompts at the last `index_progress`."""
        self.host = HostCache(capacity.host_tokens)

    @property
    def cached_tokens(self) -> int:
        """The room that only idle slots take."""
        return self._idle_room - self._shared.idle_overlap

    @property
    def running_overlap(self) -> int:
        """The room that running slots save by sharing."""
        return self._shared.running_overlap

    def room(self, tokens: int) -> int:
        return -(-tokens // self._page) * self._page

    def index_progress(self) -> None:
        """Lets others find what has been computed of the prompts. Answers wait for `retire`."""
        for slot, key in list(self.filling.items()):
            length = min(self.lengths[slot], key.length)
            if length != self._index.length(slot):
                self._index.put(slot, key, length)
            if length == key.length:
                del self.filling[slot]

    def best_prefix(self, key: PrefixKey, limit: int) -> tuple[int | None, int]:
        """The slot that holds most of the first `limit` tokens, and how many."""
        return self._index.match(key, limit)

    def room_saved(self, source: int | None, length: int) -> int:
        """What `acquire` would take no more room for, as running slots hold it already."""
        if source is None or not self._shares_pages:
            return 0
        return self._shared.held_by_running(source, length - length % self._page)

    def swap_in(self, key: PrefixKey, limit: int, found: int, room: int) -> bool:
        """Brings a prefix back from host memory into an idle slot, if it beats `found` by enough.

        `room` is what running sequences leave of the KV cache. A slot must be free or idle.
        """
        saved, length = self.host.index.match(key, limit)
        if saved is None or (size := self.room(saved.length)) > room:
            return False
        if length - found < _worth_copying(saved.length):
            return False
        held = self.host.index.key(saved)
        self.host.remove(saved)
        self.shrink_cache(room - size)
        if not self._free:
            self._evict(next(iter(self._idle)))
        if self._backend.restore(self._free[-1], saved.kv):
            slot = self._free.pop()
            self.lengths[slot] = saved.length
            self._keep(slot, held)
        return True  # The slots may have changed even if it failed.

    def acquire(self, key: PrefixKey, source: int | None, length: int) -> int:
        """A slot for `key`, started on `best_prefix`'s answer. One must be free or idle."""
        if source in self._idle and source is not None and length == self.lengths[source]:
            slot = source  # Its whole content is wanted: a conversation's next turn.
        else:
            slot = self._free.pop() if self._free else next(iter(self._idle))
        if slot in self._idle:
            self._save(slot, length if slot == source else 0)
            del self._idle[slot]
            self._idle_room -= self.room(self.lengths[slot])
        if slot == source:
            self.truncate(slot, length)
        else:
            self._release(slot)
            if source is not None:
                self._share(source, slot, length)
            self._index.put(slot, key, self.lengths[slot])
        self._shared.start(slot)
        self.filling[slot] = key
        return slot

    def truncate(self, slot: int, length: int) -> None:
        if length < self.lengths[slot]:
            self._note_length(slot, self._backend.truncate(slot, length))

    def mark_cached(self, slot: int, key: PrefixKey) -> None:
        """The slot's sequence, whose tokens are now `key`, is done with it."""
        self.filling.pop(slot, None)
        self._shared.stop(slot)
        if self.lengths[slot]:
            self._keep(slot, key)
        else:
            self._free.append(slot)

    def shrink_cache(self, tokens: int) -> None:
        """Evicts the ends of the least recently used prefixes, until `tokens` hold the rest."""
        while self.cached_tokens > tokens:
            slot = next(iter(self._idle))
            keep = self.lengths[slot] - max(_TRIM_TOKENS, self.cached_tokens - tokens)
            if worth_keeping := keep > self._shared.held_by_others(slot):
                self._save(slot, keep)
                self._idle_room -= self.room(self.lengths[slot])
                self.truncate(slot, keep)
                self._idle_room += self.room(self.lengths[slot])
            if not (worth_keeping and self.lengths[slot]):
                self._evict(slot)

    def _share(self, source: int, target: int, length: int) -> None:
        self.lengths[target] = self._backend.share(source, target, length)
        if self._shares_pages:
            self._shared.share(source, target, self.lengths[target])

    def _keep(self, slot: int, key: PrefixKey) -> None:
        self._index.put(slot, key, self.lengths[slot])
        self._idle[slot] = None
        self._idle_room += self.room(self.lengths[slot])

    def _note_length(self, slot: int, length: int) -> None:
        self.lengths[slot] = length
        self._index.cut(slot, length)
        self._shared.truncate(slot, length - length % self._page)

    def _release(self, slot: int) -> None:
        if self.lengths[slot]:
            self._backend.release(slot)
            self._note_length(slot, 0)

    def _evict(self, slot: int) -> None:
        self._save(slot, 0)
        self._idle_room -= self.room(self.lengths[slot])
        self._release(slot)
        del self._idle[slot]
        self._free.append(slot)

    def _save(self, slot: int, keep: int) -> None:
        """Before a slot is cut to `keep`: copies it to host memory, unless little would be lost."""
        length = self.lengths[slot]
        spared = length - _worth_copying(length)  # If more stays anywhere, little is lost.
        if keep > spared or length > self.host.capacity_tokens:
            return
        if self._index.overlap(slot) > spared:
            return
        key = self._index.key(slot)
        if self.host.index.match(key, length)[1] <= spared:
            self.host.make_room(key)
            self.host.add(key, self._backend.save(slot))
