"""What the layers of latent attention need of a device, for one step."""

from abc import ABC, abstractmethod

from torch import Tensor

from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.attention.interface import Step


class LatentStep(ABC):
    """A cache here is flat, [entries, size]: an entry for each token of each page."""

    def __init__(self, step: Step, shapes: Shapes) -> None:
        self._step, self._page = step, shapes.page_tokens
        self._entries = step["pages"].long() * self._page + step["positions"] % self._page

    def write(self, cache: Tensor, new: Tensor) -> None:
        """`new` is [tokens, size]. A bucket's padding goes to the scratch page."""
        cache.index_copy_(0, self._entries[: len(new)], new.to(cache.dtype))

    @abstractmethod
    def choose(self, cache: Tensor, queries: Tensor, weights: Tensor, most: int) -> Tensor:
        """For each token, the `most` entries up to its own with the highest index scores.

        A score is the sum over heads of `weights * relu(queries @ key)`, where `queries` are
        [tokens, heads, size] and `weights` are [tokens, heads]. The result is [tokens, most], for
        this step's `attend` alone. A token with no more than `most` keys sees them all.
        """

    @abstractmethod
    def attend(
        self, cache: Tensor, queries: Tensor, rotated: Tensor, scale: float, chosen: Tensor | None
    ) -> Tensor:
        """Causal attention, in which all heads share a key: a latent, and then a RoPE key.

        `queries` and the result are [tokens, heads, latent size], as the latent is also the value.
        `rotated` is [tokens, heads, RoPE size]. A bucket's padding gets zeros.
        """
