"""An NVIDIA GPU: Triton's kernels inside CUDA graphs, and transfers that never wait."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.torch.devices.base import MAX_GRAPH_TOKENS, Program
from arriero.backends.torch.devices.triton_device import TritonDevice
from arriero.planning.hardware import USABLE_DEVICE_SHARE

log = logging.getLogger(__name__)


class Cuda(TritonDevice):
    kind = "gpu"
    run_ahead = True
    checked_tokens = 600  # Several of the kernel's blocks of keys, and a large bucket.

    def __init__(self, number: int) -> None:
        torch.cuda.set_device(number)
        self.target = self.loads_on = torch.device("cuda", number)
        self.name = torch.cuda.get_device_name(number)
        self.capability = torch.cuda.get_device_capability(number)
        self._pool = torch.cuda.graph_pool_handle()  # Graphs run one at a time, so they share one.
        self._logits = torch.empty(0)

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(self.target)[0] * USABLE_DEVICE_SHARE)

    def keep_programs_in(self, folder: Path) -> None:
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder))

    def send(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.target, non_blocking=True)

    def receive(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        pinned.copy_(tensor, non_blocking=True)
        arrived = torch.cuda.current_stream(self.target).record_event()

        def wait() -> NDArray[Any]:
            arrived.synchronize()
            return pinned.numpy()

        return wait

    def compile(
        self, forward: Callable[[Tensor], Tensor], empty: Int32Buffer, tokens: int
    ) -> Program:
        eager = super().compile(forward, empty, tokens)  # Triton compiles outside the capture.
        fixed = self.send(empty)
        if tokens > MAX_GRAPH_TOKENS or self._waits(partial(forward, fixed), tokens):
            return eager
        graph, logits = torch.cuda.CUDAGraph(), self._shared_logits(like=forward(fixed))
        # NCCL's watchdog polls from another thread, which the default mode takes for an error.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            logits.copy_(forward(fixed))

        def replay(packed: Int32Buffer) -> Tensor:
            fixed[: len(packed)].copy_(torch.from_numpy(packed).pin_memory(), non_blocking=True)
            graph.replay()
            return logits

        return replay

    def _shared_logits(self, like: Tensor) -> Tensor:
        """All graphs write one buffer. Each keeping its own would take six times the memory."""
        if self._logits.numel() < like.numel() or self._logits.dtype != like.dtype:
            self._logits = like.new_empty(like.numel())
        return self._logits[: like.numel()].view(like.shape)

    def _waits(self, run: Callable[[], object], tokens: int) -> bool:
        """Whether `run` synchronizes with the GPU, which during a graph capture breaks CUDA.

        Every bucket is checked, as a model may take another path with few tokens.
        """
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            log.warning("Steps of %d tokens wait for the GPU, so they get no CUDA graphs", tokens)
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False
