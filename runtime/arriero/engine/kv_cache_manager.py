"""Tracks which tokens' KV each of the backend's slots holds.

A slot is free, running or cached. A cached slot keeps a finished sequence's KV as a prefix cache,
until it is evicted. Evicted KV is swapped out to host memory, if the backend supports that.
"""

from collections import OrderedDict

from arriero.backends.contract import Backend, SupportsHostCache, supports_host_cache
from arriero.engine.host_cache import HostCache, HostEntry
from arriero.engine.prefix_index import PrefixIndex, PrefixKey
from arriero.engine.shared_pages import SharedPages

_TRIM_TOKENS = 256  # Cached prefixes shrink by this much at a time, to make eviction rare.
_MIN_COPY_GAIN_TOKENS = 32
_COPY_SPEEDUP = 16  # Copying a token's KV is at least this many times faster than computing it.


def _min_copy_gain(length: int) -> int:
    """How many tokens of prefill a copy of a prefix of this length must save to be worthwhile."""
    return max(_MIN_COPY_GAIN_TOKENS, length // _COPY_SPEEDUP)


def _host_cache_support(backend: Backend) -> SupportsHostCache | None:
    if not backend.capacity.host_tokens:
        return None
    if supports_host_cache(backend):
        return backend
    raise TypeError(
        f"The {backend.description.backend} backend reports Capacity.host_tokens but does not "
        "implement SupportsHostCache; add its save and restore methods, or report 0."
    )


class KVCacheManager:
    def __init__(self, backend: Backend) -> None:
        capacity = backend.capacity
        self._backend = backend
        self._host_backend = _host_cache_support(backend)
        self._page = capacity.page_tokens
        self._shares_pages = capacity.shares_pages
        self._shared = SharedPages()
        self._index = PrefixIndex[int]()
        self._free = list(reversed(range(capacity.all_slots)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._cached_tokens_sum = 0  # Counts a shared page once for each cached slot.
        self.lengths = [0] * capacity.all_slots
        """For each slot, the number of tokens whose KV has been computed."""
        self.prefilling: dict[int, PrefixKey] = {}
        """The running slots that had not computed their prompts at the last `index_progress`."""
        self.host = HostCache(capacity.host_tokens, capacity.host_state_tokens)

    @property
    def cached_tokens(self) -> int:
        """KV tokens that are held by cached slots and by no running one."""
        return self._cached_tokens_sum - self._shared.cached_overlap

    @property
    def running_overlap(self) -> int:
        """KV tokens that running slots save by sharing pages."""
        return self._shared.running_overlap

    def padded_tokens(self, tokens: int) -> int:
        """Rounds up to whole pages."""
        return -(-tokens // self._page) * self._page

    def index_progress(self) -> None:
        """Indexes the prompt tokens computed so far. Output tokens are indexed by `mark_cached`."""
        for slot, key in list(self.prefilling.items()):
            length = min(self.lengths[slot], key.length)
            if length != self._index.length(slot):
                self._index.put(slot, key, length)
            if length == key.length:
                del self.prefilling[slot]

    def best_prefix(self, key: PrefixKey, limit: int) -> tuple[int | None, int]:
        """The slot that holds most of the first `limit` tokens, and how many."""
        return self._index.match(key, limit)

    def shared_with_running(self, source: int | None, length: int) -> int:
        """Tokens of the prefix that running slots already hold, and so need no further KV space."""
        if source is None or not self._shares_pages:
            return 0
        return self._shared.held_by_running(source, length - length % self._page)

    def swap_in(self, key: PrefixKey, limit: int, found: int, available: int) -> bool:
        """Restores a prefix from host memory into a cached slot, if it is much longer than `found`.

        `available` is the KV tokens that running sequences leave. A slot must be free or cached.
        """
        saved, length = self._best_saved(key, limit)
        if saved is None or self._host_backend is None:
            return False
        if (size := self.padded_tokens(saved.length)) > available:
            return False
        if length - found < _min_copy_gain(saved.length):
            return False
        saved_key = self.host.index.key(saved)
        self.host.remove(saved)
        self.shrink_cache(available - size)
        if not self._free and (victim := self._victim()) is not None:
            self._evict(victim)
        if self._host_backend.restore(self._free[-1], saved.kv):
            slot = self._free.pop()
            self.lengths[slot] = saved.length
            self._add_cached(slot, saved_key)
            self._restored(slot, saved)
        return True  # Slots may have been evicted even if the restore failed.

    def acquire(self, key: PrefixKey, source: int | None, length: int) -> int:
        """Returns a slot with the prefix that `best_prefix` found. One must be free or cached."""
        if source in self._cached and source is not None and length == self.lengths[source]:
            slot = source  # All of it is reused, as in a conversation's next turn.
        else:
            slot = self._free.pop() if self._free else next(iter(self._cached))
        if slot in self._cached:
            self._swap_out(slot, length if slot == source else 0)
            self._remove_cached(slot)
        if slot == source:
            self.truncate(slot, length)
        else:
            self._release(slot)
            if source is not None:
                self._share(source, slot, length)
        self._start(slot, key)
        return slot

    def truncate(self, slot: int, length: int) -> None:
        if length < self.lengths[slot]:
            self._set_length(slot, self._backend.truncate(slot, length))

    def discard(self, slot: int) -> None:
        """Empties a running slot whose KV gave bad logits, and so must not be reused."""
        self.truncate(slot, 0)

    def mark_cached(self, slot: int, key: PrefixKey, resumes: bool = False) -> None:
        """Keeps the KV of a sequence that has stopped running, whose tokens are `key`.

        It `resumes` if it has only been preempted.
        """
        self.prefilling.pop(slot, None)
        self._shared.stop(slot)
        if self.lengths[slot]:
            self._add_cached(slot, key)
        else:
            self._free.append(slot)

    def shrink_cache(self, tokens: int) -> None:
        """Trims or evicts the least recently used prefixes until at most `tokens` are cached."""
        while self.cached_tokens > tokens:
            slot = next(iter(self._cached))
            keep = self.lengths[slot] - max(_TRIM_TOKENS, self.cached_tokens - tokens)
            if worth_keeping := keep > self._shared.held_by_others(slot):
                self._swap_out(slot, keep)
                self._cached_tokens_sum -= self.padded_tokens(self.lengths[slot])
                self.truncate(slot, keep)
                self._cached_tokens_sum += self.padded_tokens(self.lengths[slot])
            if not (worth_keeping and self.lengths[slot]):
                self._evict(slot)

    def _victim(self) -> int | None:
        """The cached slot to evict when a slot is needed."""
        return next(iter(self._cached), None)

    def _best_saved(self, key: PrefixKey, limit: int) -> tuple[HostEntry | None, int]:
        return self.host.index.match(key, limit)

    def _restored(self, slot: int, saved: HostEntry) -> None:
        """For a subclass that saves a note with the KV."""

    def _start(self, slot: int, key: PrefixKey) -> None:
        self._index.put(slot, key, self.lengths[slot])
        self._shared.start(slot)
        self.prefilling[slot] = key

    def _share(self, source: int, target: int, length: int) -> None:
        self.lengths[target] = self._backend.share(source, target, length)
        if self._shares_pages:
            self._shared.share(source, target, self.lengths[target])

    def _add_cached(self, slot: int, key: PrefixKey) -> None:
        self._index.put(slot, key, self.lengths[slot])
        self._cached[slot] = None
        self._cached_tokens_sum += self.padded_tokens(self.lengths[slot])

    def _remove_cached(self, slot: int) -> None:
        del self._cached[slot]
        self._cached_tokens_sum -= self.padded_tokens(self.lengths[slot])

    def _set_length(self, slot: int, length: int) -> None:
        self.lengths[slot] = length
        self._index.truncate(slot, length)
        self._shared.truncate(slot, length - length % self._page)

    def _release(self, slot: int) -> None:
        if self.lengths[slot]:
            self._backend.release(slot)
            self._set_length(slot, 0)

    def _evict(self, slot: int) -> None:
        self._swap_out(slot, 0)
        self._remove_cached(slot)
        self._release(slot)
        self._free.append(slot)

    def _swap_out(self, slot: int, keep: int) -> None:
        """Saves a slot to host memory before it is cut to `keep`, unless little would be lost."""
        if self._host_backend is None:
            return
        length = self.lengths[slot]
        # Little is lost if more than this remains in this slot, another slot or host memory.
        threshold = length - _min_copy_gain(length)
        if keep > threshold or not self.host.fits(length):
            return
        if self._index.overlap(slot) > threshold:
            return
        key = self._index.key(slot)
        if self.host.index.match(key, length)[1] <= threshold:
            self.host.evict_for(key)
            self.host.add(key, self._host_backend.save(slot))
