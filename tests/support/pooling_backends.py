"""Starts any pooling backend in the test's own process, through its entrypoint."""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest

from arriero.backends.hardware import find_gpus
from arriero.backends.loading import LoadRequest, entrypoint_of
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.model.pooling.reading import pooling_config
from arriero.planning.backends import POOLING_BACKENDS
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan

_LLAMACPP = {"n_gpu_layers": None, "numa": "disabled", "disable_mmap": False, "use_mlock": False}


def on_each_device(*backends):
    """Each backend with the CPU, and with a GPU if there is one that it was built for."""
    found = []
    for name in backends:
        # Asking starts CUDA, before a backend on the CPU can hide the GPU.
        if find_gpus() and not entrypoint_of(POOLING_BACKENDS[name]).unavailable_reason("gpu"):
            found.append((name, "gpu"))
        found.append((name, "cpu"))
    return found


@contextlib.contextmanager
def running(model, backend, kind="cpu", weight_type=None, rope=None, trusted=False, **limits):
    cache = Cache()
    checkpoint = open_checkpoint(str(model), cache, None, rope)
    options = PlanOptions(backend, weight_type, limits=RequestedLimits(**limits))
    plan = make_plan(read_facts(checkpoint), Hardware(kind), options)
    own = {name: _LLAMACPP[name] for name in plan.backend.options}
    request = LoadRequest(checkpoint, cache, 1, own, trusted, None, print, pytest.fail)
    with mock.patch.dict(os.environ):
        config = pooling_config(checkpoint, plan.task)
        started = entrypoint_of(plan.backend).load_pooling(plan, request, config)
    with contextlib.closing(started):
        yield started


def pooled(backend, inputs):
    """[inputs, dimensions]."""
    results = backend.pool(inputs)
    assert {result.typecode for result in results} == {"f"}
    return np.array(results)
