import pytest

from tests.support.process import Serving


@pytest.fixture(scope="session")
def f16(smollm, cache_dir, tmp_path_factory):
    """`arriero serve` on an F16 conversion of the real model."""
    prefix = tmp_path_factory.mktemp("uds") / "s"
    options = ["--dtype=float16", f"--cache-dir={cache_dir}", f"--uds-path={prefix}"]
    with Serving(smollm, "--served-model-name=smollm", *options) as server:
        server.socket = f"unix://{prefix}-0"
        yield server
