"""How the command line starts a backend, and the steps that all backends' loaders share."""

import abc
import logging
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from arriero.backends.contract import Backend, Capacity, Chunk, Sampling
from arriero.backends.group.group import Group
from arriero.backends.pooling.contract import PoolingBackend
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint
from arriero.model.pooling.config import PoolingConfig
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate
from arriero.planning.backends import BackendSpec
from arriero.planning.hardware import DeviceKind
from arriero.planning.plan import Plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadRequest:
    """What a backend needs besides its plan."""

    checkpoint: Checkpoint
    cache: Cache
    threads: int
    options: Mapping[str, Any]
    """The values of the options that the backend's `BackendSpec` lists."""
    trust_remote_code: bool
    group: Group | None
    """The other hosts, if the model spans several."""
    on_lost: Callable[[str], None]
    """Ends the process with a reason, from any thread."""
    load_tokenizer: Callable[[], tuple[Tokenizer, ChatTemplate]]


@dataclass(frozen=True)
class Loaded:
    backend: Backend
    tokenizer: Tokenizer
    chat_template: ChatTemplate


class Entrypoint(abc.ABC):
    """Starts one backend. The module of a subclass must import without the backend's framework."""

    def unavailable_reason(self, kind: DeviceKind) -> str | None:
        """Why the backend, as it is installed, cannot use this host's device."""
        return None

    def check_options(self, plan: Plan, options: Mapping[str, Any]) -> None:
        """Raises `OptionError` for wrong values of its own options, without opening a device."""
        return

    def check_memory(self, plan: Plan, memory_bytes: int) -> None:
        """Raises `PlanError` only if the model is certain not to fit each device's memory."""
        plan.fit(memory_bytes)

    @abc.abstractmethod
    def load(self, plan: Plan, request: LoadRequest) -> Loaded:
        """Measures the free memory, calls `plan.fit` with it, and loads the model."""

    def load_pooling(
        self, plan: Plan, request: LoadRequest, config: PoolingConfig
    ) -> PoolingBackend:
        """The same for an embedder or a reranker. Only for a backend in `POOLING_BACKENDS`."""
        raise NotImplementedError


def entrypoint_of(backend: BackendSpec) -> Entrypoint:
    entrypoint: Entrypoint = pkgutil.resolve_name(backend.entrypoint)()
    return entrypoint


def warm_up(backend: Backend, token: int = 0) -> None:
    """Touches every weight, so that the first request is not the one to find a fault or wait."""
    [result] = backend.step([Chunk(0, [token], 0, 1, 1, Sampling(), draw=True)])
    backend.release(0)
    if result.error:
        raise ModelError(result.error)


def log_share(held: int, whole: int) -> None:
    """Logs this host's part of the weights. Both are bytes, counted in the loaded arrays."""
    log.info(
        "This host holds %s of the layers' weights (%.0f%%)", format_bytes(held), 100 * held / whole
    )


def log_capacity(capacity: Capacity, model_context: int) -> None:
    log.info(
        "The context is %d tokens (the model's is %d), and the KV cache holds %d for %d sequences; "
        "a step has up to %d tokens",
        capacity.sequence_tokens,
        model_context,
        capacity.total_tokens,
        capacity.slots,
        capacity.step_tokens,
    )
