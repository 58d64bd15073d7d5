"""libtpu asks a cloud's metadata server about the machine, so tests keep watch on it."""

import subprocess
import sys

# With these it asks nothing, and neither do JAX and torch_xla.
NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
TRIPPED = "The tripwire in libtpu's place was loaded."

_LIBRARY = f"""
#include <cstdio>
static int said = std::fputs("{TRIPPED}\\n", stderr);
"""
_PACKAGE = """
def get_library_path():
    return __path__[0] + "/tripwire.so"
"""


def without_network():
    """Words to put before a command, where this user may make a namespace."""
    words = ["unshare", "--net"]
    return words * (subprocess.run([*words, "true"], capture_output=True).returncode == 0)


def tripwire(folder):
    """Variables under which the frameworks find, as libtpu, a library that only prints TRIPPED.

    Without it, a test that libtpu is never loaded would pass wherever libtpu is not installed.
    """
    package = folder / "libtpu"
    package.mkdir()
    (package / "__init__.py").write_text(_PACKAGE)
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", package / "tripwire.so"]
    subprocess.run(command, input=_LIBRARY, text=True, check=True)
    # The real package, once imported, exports its own path, which the frameworks prefer.
    return {"PYTHONPATH": folder, "TPU_LIBRARY_PATH": package / "tripwire.so"}


def trips(code, env):
    """Whether a Python program loads the tripwire. It has no use as a TPU, so the program fails."""
    command = [*without_network(), "env", *(f"{k}={v}" for k, v in (NO_CLOUD | env).items())]
    done = subprocess.run([*command, sys.executable, "-c", code], capture_output=True, text=True)
    return TRIPPED in done.stderr
