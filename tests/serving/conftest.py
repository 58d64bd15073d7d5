import contextlib

import pytest

from tests.support.jax_backend import PROGRAMS
from tests.support.libtpu import tripwire
from tests.support.process import Serving


@contextlib.contextmanager
def serving(model, folder, *flags, **options):
    flags = ["--served-model-name=smollm", f"--uds-path={folder}/s", *flags]
    with Serving(model, *flags, **options) as server:
        server.socket = f"unix://{folder}/s-0"
        yield server


@pytest.fixture(scope="session")
def f16(smollm, cache_dir, tmp_path_factory):
    """`arriero serve` on an F16 conversion of the real model."""
    flags = ["--dtype=float16", f"--cache-dir={cache_dir}"]
    with serving(smollm, tmp_path_factory.mktemp("uds"), *flags) as server:
        yield server


@pytest.fixture(scope="session")
def on_jax(smollm, tmp_path_factory):
    """`arriero serve` on JAX, with small steps so that there are few buckets to compile."""
    flags = ["--backend=jax", f"--cache-dir={PROGRAMS}", "--max-batch-size=8"]
    flags += ["--max-batch-prefill-tokens=32"]
    folder = tmp_path_factory.mktemp("uds")
    # Earlier tests may have set JAX_PLATFORMS, but the server must keep off libtpu by itself.
    env = {"JAX_LOG_COMPILES": "1", "JAX_PLATFORMS": ""} | tripwire(folder)
    with serving(smollm, folder, *flags, env=env, ready_seconds=800) as server:
        yield server


@pytest.fixture(scope="session")
def on_torch(smollm, cache_dir, tmp_path_factory):
    flags = ["--backend=torch", "--device=cpu", f"--cache-dir={cache_dir}"]
    with serving(smollm, tmp_path_factory.mktemp("uds"), *flags) as server:
        yield server


@pytest.fixture(scope="session", params=["f16", "on_jax", "on_torch"])
def real(request):
    """The real model on each backend."""
    return request.getfixturevalue(request.param)
