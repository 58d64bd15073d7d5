"""Refuses a recurrent module that none of our layers takes over.

It would run without an error, on a step as if that were one whole sequence.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from torch import nn

from arriero.backends.torch.errors import cannot_serve
from arriero.backends.torch.layers.base import CachedLayer


def _is_recurrent(module: nn.Module) -> bool:
    """Mamba and its kin have a decay called `A_log`, or a convolution over the tokens."""
    convolutions = (child for child in module.children() if isinstance(child, nn.Conv1d))
    return hasattr(module, "A_log") or any(each.kernel_size[0] > 1 for each in convolutions)


@contextlib.contextmanager
def refusing_unknown_recurrence(model: Any, cached: Sequence[CachedLayer]) -> Iterator[None]:
    """Only a module that runs meanwhile counts, so an idle audio tower does not."""

    def refuse(module: nn.Module, _inputs: object) -> NoReturn:
        why = f"the state of its {type(module).__name__} layers cannot be cached"
        raise cannot_serve(model.config.model_type, why)

    ours = {part for layer in cached for part in layer.module.modules()}
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if module not in ours and _is_recurrent(module):
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield
