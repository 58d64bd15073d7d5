"""Starts PyTorch on exactly the kind of device that was chosen. Import this before torch itself."""

import os
from typing import TYPE_CHECKING

from arriero.errors import OptionError
from arriero.model.memory import DeviceKind

if TYPE_CHECKING:
    from arriero.backends.torch.device import Device


def start_torch(backend: str, kind: DeviceKind, threads: int, rank: int = 0) -> "Device":
    """`backend` is torch or torch-xla. `rank` is the number of the GPU."""
    os.environ["OMP_NUM_THREADS"] = os.environ["NPROC"] = str(threads)
    if kind != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # transformers would split a model over GPUs.
    if backend == "torch-xla":
        os.environ["PJRT_DEVICE"] = kind.upper()
        if kind != "tpu":  # libtpu would ask a cloud's metadata server about the machine.
            os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    try:
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if backend == "torch-xla":
            from arriero.backends.torch.xla import Xla

            return Xla(kind)
        if kind == "gpu":
            from arriero.backends.torch.cuda import Cuda

            return Cuda(rank)
        from arriero.backends.torch.device import Device

        return Device()
    except (ImportError, RuntimeError, AssertionError) as error:
        extra = "xla" if backend == "torch-xla" else "torch"
        raise OptionError(
            f"The {backend} backend cannot use the {kind.upper()} ({error}); "
            f"install Arriero's {extra} extra."
        ) from error
