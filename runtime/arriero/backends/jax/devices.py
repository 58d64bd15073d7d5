"""Starts JAX on exactly the kind of device that was chosen. Import this before JAX itself."""

import os
from typing import TYPE_CHECKING

from arriero.errors import OptionError
from arriero.model.memory import DeviceKind

if TYPE_CHECKING:
    import jax

_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
_EXTRAS = {"cpu": "Arriero's jax extra", "gpu": "jax[cuda12]", "tpu": "Arriero's tpu extra"}


def start_jax(kind: DeviceKind) -> list["jax.Device"]:
    # Left to itself, JAX tries libtpu, which asks a cloud's metadata server about the machine. It
    # also falls back to the CPU with only a warning.
    os.environ["JAX_PLATFORMS"] = _PLATFORMS[kind]
    if kind != "tpu":
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    try:
        import jax

        return list(jax.local_devices(backend=_PLATFORMS[kind]))
    except (ImportError, RuntimeError) as error:
        raise OptionError(
            f"JAX cannot use the {kind.upper()} ({error}); install {_EXTRAS[kind]}."
        ) from error
