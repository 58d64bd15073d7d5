"""What a model's layers cache, where that is not the same keys and values in each."""

from dataclasses import dataclass

WINDOW_MARGIN = 128  # Tokens kept beyond a window: for drafts that are cut back, and whole pages.
MAX_PAGES_PER_SEQUENCE = 1024  # On torch. For a longer context, pages double in size.


@dataclass(frozen=True)
class KvGroup:
    """Layers that cache the same for each token. A layer that reads another's cache is in none."""

    layers: int
    kv_heads: int
    key_size: int
    value_size: int
    """0 in latent attention. Its one "key" is all that a token keeps, and each device has it."""
    window: int | None = None
    """The most tokens that one attends to, in sliding-window or chunked attention."""

    @property
    def values_per_token(self) -> int:
        return self.layers * self.kv_heads * (self.key_size + self.value_size)


def spare_slots(slots: int) -> int:
    """The slots for cached prefixes, where each one takes memory for a state or a window."""
    return max(2, slots // 2)


def window_cache_tokens(window: int, context: int, all_slots: int, step_tokens: int) -> int:
    """The tokens that windowed layers must hold, however long the sequences are."""
    page = 1 << ((context - 1) // MAX_PAGES_PER_SEQUENCE).bit_length()
    # A window starts and ends inside a page, and the next token may open another.
    margin = max(WINDOW_MARGIN, (3 if window % page else 2) * page)
    return all_slots * (window + margin) + step_tokens
