"""Starts the JAX backend."""

import logging
import os

from arriero.backends.jax.devices import start_jax
from arriero.backends.loading import Entrypoint, Loaded, LoadRequest
from arriero.planning.plan import Plan

log = logging.getLogger(__name__)


class Jax(Entrypoint):
    def load(self, plan: Plan, request: LoadRequest) -> Loaded:
        # XLA would start a thread for each of the host's cores, whatever the CPU quota.
        os.environ["NPROC"] = str(request.threads)
        devices = start_jax(plan.hardware.kind, request.group)
        from arriero.backends.jax import loader

        log.info("Threads: %d", request.threads)
        tokenizer, template = request.load_tokenizer()
        backend = loader.load(request.checkpoint, request.cache, plan, devices, group=request.group)
        return Loaded(backend, tokenizer, template)
