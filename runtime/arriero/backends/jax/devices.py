"""Starts JAX on exactly the kind of device that was chosen. Import this before JAX itself."""

import os
from functools import partial
from typing import TYPE_CHECKING

from arriero.backends.group.group import Group
from arriero.errors import GroupError, OptionError
from arriero.extras import how_to_install
from arriero.planning.hardware import DeviceKind

if TYPE_CHECKING:
    import jax

_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
_REMEDIES = {
    "cpu": how_to_install("jax"),
    "gpu": f"{how_to_install('jax')}, then `pip install 'jax[cuda12]'`",
    "tpu": how_to_install("tpu"),
}


def start_jax(kind: DeviceKind, group: Group | None = None) -> list["jax.Device"]:
    """Returns the devices of all hosts."""
    # Left to itself, JAX tries libtpu, which asks a cloud's metadata server about the machine. It
    # also falls back to the CPU with only a warning.
    os.environ["JAX_PLATFORMS"] = _PLATFORMS[kind]
    if kind != "tpu":
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    try:
        import jax

        if group:
            _join(group)
        return list(jax.devices(backend=_PLATFORMS[kind]))
    except (ImportError, RuntimeError) as error:
        if group and not isinstance(error, ImportError):
            raise GroupError(
                f"JAX cannot join the hosts' {kind.upper()}s ({error}); check their network, "
                "their drivers and, on TPUs, the TPU_WORKER_* variables."
            ) from error
        raise OptionError(
            f"JAX cannot use the {kind.upper()} ({error}); {_REMEDIES[kind]}."
        ) from error


def _join(group: Group) -> None:
    import jax
    from jaxlib import _jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    # JAX has no setting for this, and gloo would announce what the host's name resolves to, which
    # on many systems is loopback.
    gloo = partial(_jax.make_gloo_tcp_collectives, hostname=group.own_address)
    _jax.make_gloo_tcp_collectives = gloo
    host, port = group.framework_address()
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    jax.distributed.initialize(
        address,
        group.hosts,
        group.index,
        cluster_detection_method="deactivate",  # It would ask a metadata server.
        coordinator_bind_address=address,
    )
