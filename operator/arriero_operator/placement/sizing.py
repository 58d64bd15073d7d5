"""Computes what one pod of a model needs on a given pool, with the runtime's own arithmetic."""

import math
from dataclasses import dataclass
from functools import cached_property

from arriero.planning import memory
from arriero.planning.facts import ModelFacts
from arriero_operator.api.records import Pool
from arriero_operator.api.spec import InvalidSpecError, Spec
from arriero_operator.objects import names
from arriero_operator.objects.patch import merge
from arriero_operator.objects.quantities import (
    DISK,
    GIB,
    MIB,
    Amounts,
    amounts,
    pod_requests,
    to_quantity,
)
from arriero_operator.placement.constraints import Constraints, constraints_of

CONTEXTS = 4  # A model fits when the KV cache holds this many full-length sequences.
USUAL_CONTEXT = 8192
ROUTER_REQUESTS = {"cpu": "250m", "memory": "512Mi"}

_MIN_OUTPUT_TOKENS = 1024  # Added to a long maxInputTokens, for the default context.
_SHARED_MEMORY_PER_DEVICE = GIB  # For collectives between devices.
_CPU_MARGIN = 1.05  # For bursts of large prompts and grammars.
_REQUEST_GRANULE = 16 * MIB


@dataclass(frozen=True)
class Size:
    backend: str
    weight_type: str
    context_tokens: int
    kv_tokens: int
    needed_bytes: int
    """The least memory on each accelerator, or for the process if it has none."""
    disk_bytes: int
    shared_memory_bytes: int
    requests: Amounts
    limits: Amounts

    @property
    def resources(self) -> names.Json:
        """The `resources` field of the runtime's container."""
        parts = {"requests": self.requests, "limits": self.limits}
        return {
            part: {resource: to_quantity(resource, n) for resource, n in numbers.items()}
            for part, numbers in parts.items()
            if numbers
        }


@dataclass(frozen=True)
class PlacementRequest:
    """The input to placement: one InferenceService's spec, and the facts of its model."""

    spec: Spec
    facts: ModelFacts
    replace: str = ""
    """A digest of the arriero.dev/replace annotation."""
    one_node: bool = False
    """Whether one of its claims can be mounted on only one node at a time."""

    def __post_init__(self) -> None:
        if self.facts.format == "gguf" and self.spec.model.quantization:
            raise InvalidSpecError("spec.model.quantization: remove it, as the source is GGUF.")
        if self.facts.format == "gguf" and self.spec.tgi_router:
            raise InvalidSpecError(
                "spec.tgiRouter: TGI's router cannot read a GGUF's tokenizer; use safetensors."
            )
        limits, own = self.spec.limits, self.facts.context_length
        extended = any(argument.startswith("--rope-") for argument in self.spec.args)
        if not extended and self.context_tokens > own:
            field = "maxTotalTokens" if limits.max_total_tokens else "maxInputTokens"
            raise InvalidSpecError(
                f"spec.limits.{field}: lower it, as the model's context is {own} tokens."
            )

    @cached_property
    def basis(self) -> str:
        """A digest of the inputs that the choice of a pool depends on."""
        spec = self.spec
        fields = {"hardware", "backend", "resources", "cache", "tgi_router"}
        pod_fields = ("nodeSelector", "affinity", "tolerations")
        return names.digest(
            [
                spec.model_dump(mode="json", include=fields, exclude_defaults=True),
                [spec.model.quantization, self.context_tokens, spec.limits.max_batch_size],
                [spec.template_spec.get(key) for key in pod_fields],
                [self.facts.format, self.facts.weight_bytes, self.facts.kv_bytes_per_token],
            ]
        )

    @cached_property
    def context_tokens(self) -> int:
        limits = self.spec.limits
        longest_prompt = limits.max_input_tokens or 0
        usual = min(
            max(USUAL_CONTEXT, longest_prompt + _MIN_OUTPUT_TOKENS), self.facts.context_length
        )
        return limits.max_total_tokens or max(usual, longest_prompt + 1)

    def backend(self, kind: memory.DeviceKind, hosts: int = 1) -> str:
        if self.spec.backend != "auto":
            return self.spec.backend
        facts, asked = self.facts, (self.spec.model.quantization or "").upper() or None
        return memory.default_backend(
            kind, facts.format == "gguf", facts.needs_transformers, asked, hosts
        )

    def weight_type(self, kind: memory.DeviceKind, hosts: int = 1) -> str:
        asked = self.spec.model.quantization
        return (
            asked.upper()
            if asked
            else memory.default_weight_type(self.facts, kind, self.backend(kind, hosts))
        )

    def unsupported_reason(self, kind: memory.DeviceKind, hosts: int = 1) -> str | None:
        """Why no hardware of this kind can serve the spec."""
        backend, asked = self.backend(kind, hosts), (self.spec.model.quantization or "").upper()
        if unfit := memory.UNFIT.get((backend, kind)):
            return unfit
        if self.facts.needs_transformers and not backend.startswith("torch"):
            return f"the {backend} backend lacks the architecture {self.facts.architecture}"
        if hosts > 1 and backend not in memory.GROUP_BACKENDS:
            return f"the {backend} backend cannot span hosts"
        if hosts > 1 and self.spec.tgi_router:
            return "a replica with tgiRouter cannot span hosts"
        if hosts > 1 and self.one_node:
            return "its claims must be ReadWriteMany or ReadOnlyMany to span hosts"
        types = memory.JAX_WEIGHT_TYPES if backend == "jax" else memory.TORCH_WEIGHT_TYPES
        if asked and (asked == "INT8" if backend == "llamacpp" else asked not in types[kind]):
            return f"the {backend} backend cannot serve the quantization {asked} there"
        return None

    def constraints(self, pool: Pool) -> Constraints:
        return constraints_of(pool, self.spec.template_spec)

    def pod_requests(self, size: Size) -> Amounts:
        """The whole pod's requests, with the router and whatever the podTemplate adds."""
        containers = [{"name": names.CONTAINER, "resources": size.resources}]
        if self.spec.tgi_router:
            containers.append({"name": names.ROUTER, "resources": {"requests": ROUTER_REQUESTS}})
        return pod_requests(merge({"containers": containers}, self.spec.template_spec))

    def size(self, pool: Pool) -> Size:
        """Sizes one pod for the pool. The caller checks that `needed_bytes` and requests fit."""
        facts, spec = self.facts, self.spec
        backend, weight_type = (
            self.backend(pool.kind, pool.hosts),
            self.weight_type(pool.kind, pool.hosts),
        )
        slots = spec.limits.max_batch_size or memory.DEFAULT_SLOTS
        converts = backend == "llamacpp" and facts.format == "safetensors"
        served = memory.stored_as(facts, weight_type)
        limits = amounts(spec.resources.limits.to_json())
        given = limits | amounts(spec.resources.requests.to_json())
        kv_tokens = memory.whole_granules(CONTEXTS * self.context_tokens)
        shared_memory = 0
        needs = memory.needs_on(served, backend, pool.kind, pool.ways, slots)
        if pool.device_memory_bytes:
            needed = math.ceil(needs.total(kv_tokens) / memory.USABLE_DEVICE_SHARE)
            budget = int(pool.device_memory_bytes * memory.USABLE_DEVICE_SHARE)
            shared_memory = _SHARED_MEMORY_PER_DEVICE * pool.per_host * (pool.count > 1)
            host = memory.host_bytes(facts, pool.kind, pool.per_host) + shared_memory
            host += needs.weights * (backend == "torch-xla")  # It loads on the host first.
            cpu = 1000 * (1 + pool.per_host)
        else:
            budget = given.get("memory", 0)
            if "memory" in limits:  # Shrink the KV cache to the limit, down to one sequence.
                least = memory.whole_granules(self.context_tokens)
                kv_tokens = max(least, min(kv_tokens, needs.tokens_within(limits["memory"])))
            needed = needs.total(kv_tokens)
            host, cpu = int(needed * _CPU_MARGIN), pool.millicores or 0
        useful = memory.whole_granules(slots * self.context_tokens)
        kv_tokens = max(kv_tokens, min(needs.tokens_within(budget), useful))

        disk = memory.disk_bytes(
            facts, served if converts else None, downloads=not spec.model.claim_and_path
        )
        computed = {"cpu": cpu, "memory": max(host, memory.conversion_bytes(facts) * converts)}
        if pool.counts_disk and not spec.cache:
            computed[DISK] = disk
        for resource in computed.keys() - {"cpu"}:
            computed[resource] += -computed[resource] % _REQUEST_GRANULE
        requests = {name: min(n, limits.get(name, n)) for name, n in computed.items()}
        requests |= amounts(spec.resources.requests.to_json())
        devices = {pool.resource: pool.per_host} if pool.resource else {}
        return Size(
            backend,
            weight_type,
            self.context_tokens,
            kv_tokens,
            needed,
            disk,
            shared_memory,
            requests | devices,
            limits | devices,
        )
