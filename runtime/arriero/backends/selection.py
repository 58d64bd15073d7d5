"""Chooses the backend and the device, and says why."""

from collections.abc import Callable
from dataclasses import dataclass

from arriero.backends.hardware import Accelerator
from arriero.errors import OptionError
from arriero.model.memory import DeviceKind, default_backend


@dataclass(frozen=True)
class Selection:
    backend: str
    device: DeviceKind
    reason: str
    wasteful: bool = False
    """An accelerator is here and stays idle, though nobody asked for that."""


def select_backend(
    backend: str, device: str, found: Accelerator | None, llamacpp_has_gpu: Callable[[], bool]
) -> Selection:
    """`backend` and `device` are the options of those names."""
    if backend not in ("auto", "llamacpp", "jax"):
        raise OptionError(f"--backend {backend} is not in this version; use auto, llamacpp or jax.")

    def on(kind: DeviceKind) -> str:
        return default_backend(kind) if backend == "auto" else backend

    if device == "cpu":
        return Selection(on("cpu"), "cpu", "--device is cpu")
    if device != "auto" and (found is None or found.kind != device):
        raise OptionError(
            f"--device is {device}, but no {device.upper()} can be opened here; "
            "give this process one and its driver, or pass --device cpu."
        )
    if found is None:
        return Selection(on("cpu"), "cpu", "no TPU or NVIDIA GPU can be opened")
    if on(found.kind) == "jax" or (found.kind == "gpu" and llamacpp_has_gpu()):
        return Selection(on(found.kind), found.kind, f"found {found}")

    if found.kind == "gpu":
        obstacle = "llama-cpp-python was built without CUDA (CMAKE_ARGS=-DGGML_CUDA=ON)"
    else:
        obstacle = "llama.cpp has no TPU support"
    if device != "auto":
        raise OptionError(f"Cannot use {found}, as {obstacle}; pass --device cpu to do without it.")
    return Selection("llamacpp", "cpu", f"found {found}, but {obstacle}", wasteful=True)
