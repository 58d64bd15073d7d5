"""Starts the native backend."""

from arriero.backends.loading import Entrypoint, Loaded, LoadRequest
from arriero.backends.native import library
from arriero.backends.pooling.contract import PoolingBackend
from arriero.model.pooling.config import PoolingConfig
from arriero.planning.hardware import DeviceKind
from arriero.planning.plan import Plan


class Native(Entrypoint):
    def unavailable_reason(self, kind: DeviceKind) -> str | None:
        if not library.PATH.exists():
            return "Arriero was installed without its kernels, which need Linux and a C compiler"
        if not library.usable_kernels():
            return "the native kernels need AVX2, or NEON with dot products"
        return None

    def check_memory(self, plan: Plan, memory_bytes: int) -> None:
        plan.with_least_weights().fit(memory_bytes)

    def load(self, plan: Plan, request: LoadRequest) -> Loaded:
        from arriero.backends.native import loader

        tokenizer, template = request.load_tokenizer()
        backend = loader.load(request.checkpoint, request.cache, plan, request.threads)
        return Loaded(backend, tokenizer, template)

    def load_pooling(
        self, plan: Plan, request: LoadRequest, config: PoolingConfig
    ) -> PoolingBackend:
        from arriero.backends.native import pooling_loader

        return pooling_loader.load(request.checkpoint, request.cache, plan, config, request.threads)
