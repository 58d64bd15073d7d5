"""Chooses the backend and the device, and says why."""

from collections.abc import Callable
from dataclasses import dataclass

from arriero.backends.hardware import Accelerator
from arriero.errors import OptionError
from arriero.planning.memory import UNFIT, DeviceKind


@dataclass(frozen=True)
class Selection:
    backend: str
    device: DeviceKind
    reason: str
    wasteful: bool = False
    """An accelerator is here and stays idle, though nobody asked for that."""


def check_device(device: str, found: Accelerator | None) -> None:
    if device not in ("auto", "cpu") and (found is None or found.kind != device):
        raise OptionError(
            f"--device is {device}, but no {device.upper()} can be opened here; "
            "give this process one and its driver, or pass --device cpu."
        )


def select_backend(
    backend: str,
    device: str,
    found: Accelerator | None,
    choices: Callable[[DeviceKind], list[str]],
    obstacle: Callable[[str], str | None],
) -> Selection:
    """`backend` and `device` are the options of those names.

    `choices` gives the backends that could run this model on a device, best first. `obstacle` says
    why one cannot use the accelerator as it is installed here.
    """
    check_device(device, found)

    def on(kind: DeviceKind) -> list[str]:
        return choices(kind) if backend == "auto" else [backend]

    if device == "cpu":
        return Selection(on("cpu")[0], "cpu", "--device is cpu")
    if found is None:
        return Selection(on("cpu")[0], "cpu", "no TPU or NVIDIA GPU can be opened")
    obstacles: list[str] = []
    for name in on(found.kind):
        if not (why := UNFIT.get((name, found.kind)) or obstacle(name)):
            return Selection(name, found.kind, ", but ".join([f"found {found}", *obstacles]))
        obstacles.append(why)
    why = " and ".join(obstacles)
    if device != "auto":
        raise OptionError(f"Cannot use {found}, as {why}; pass --device cpu to do without it.")
    return Selection(on("cpu")[0], "cpu", f"found {found}, but {why}", wasteful=True)
