"""Starts the torch and torch-xla backends."""

import logging
from importlib.util import find_spec

from arriero.backends.loading import Entrypoint, Loaded, LoadRequest
from arriero.backends.pooling.contract import PoolingBackend
from arriero.backends.torch.devices.start import start_torch, why_no_cuda
from arriero.extras import how_to_install
from arriero.model.pooling.config import PoolingConfig
from arriero.planning.hardware import DeviceKind
from arriero.planning.plan import Plan

log = logging.getLogger(__name__)


class Torch(Entrypoint):
    def unavailable_reason(self, kind: DeviceKind) -> str | None:
        if kind != "gpu":
            return None
        if not (find_spec("torch") and find_spec("transformers")):
            return f"the torch extra is not installed ({how_to_install('torch')})"
        return why_no_cuda()

    def load(self, plan: Plan, request: LoadRequest) -> Loaded:
        device = start_torch(plan.backend.name, plan.hardware.kind, request.threads)
        from arriero.backends.torch import loader

        group = request.group
        on_lost = group.end if group else request.on_lost
        settings = loader.TorchSettings(request.threads, request.trust_remote_code, on_lost, group)
        log.info("Threads: %d", request.threads)
        tokenizer, template = request.load_tokenizer()
        backend = loader.load(request.checkpoint, request.cache, plan, device, settings)
        return Loaded(backend, tokenizer, template)

    def load_pooling(
        self, plan: Plan, request: LoadRequest, config: PoolingConfig
    ) -> PoolingBackend:
        device = start_torch(plan.backend.name, plan.hardware.kind, request.threads)
        from arriero.backends.torch.pooling import loader

        log.info("Threads: %d", request.threads)
        return loader.load(plan, request, config, device)
