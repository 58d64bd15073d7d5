"""Makes this process behave as if llama-cpp-python were not installed."""

import contextlib
import sys

import pytest


@contextlib.contextmanager
def without_llamacpp():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("library", "model", "quantizer"):  # They must be imported again, and fail.
            patch.delitem(sys.modules, f"arriero.backends.llamacpp.{name}", raising=False)
        for name in ("llama_cpp", "llama_cpp.llama_cpp"):
            patch.setitem(sys.modules, name, None)
        yield
