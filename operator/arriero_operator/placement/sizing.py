"""Computes what one pod of a model needs on a given pool, from its plan."""

import contextlib
import math
from dataclasses import dataclass
from functools import cached_property

from arriero.planning.backends import BACKENDS, ImageVariant
from arriero.planning.draft import check_rewinds, check_vocab_size
from arriero.planning.errors import OptionError, PlanError
from arriero.planning.facts import ModelFacts, Task
from arriero.planning.hardware import USABLE_DEVICE_SHARE
from arriero.planning.memory import whole_granules
from arriero.planning.options import ExpectedPlan, PlanOptions
from arriero.planning.plan import Plan
from arriero.planning.reports import Reason
from arriero.planning.tasks import check_task, task_of
from arriero_operator.api.records import Departure, Pool
from arriero_operator.api.spec import InvalidSpecError, Spec
from arriero_operator.api.wording import in_spec_terms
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
from arriero_operator.placement.planning import (
    context_tokens,
    departure_key,
    extends_context,
    hardware_of,
    longest_input,
    plan_for,
    plan_id,
    plan_key,
    roomiest_pooling,
)

CONTEXTS = 4  # Hardware whose KV cache holds this many full-length sequences is preferred.
ROUTER_REQUESTS = {"cpu": "250m", "memory": "512Mi"}

_SHARED_MEMORY_PER_DEVICE = GIB  # For collectives between devices.
_CPU_MARGIN = 1.05  # For bursts of large prompts and grammars.
_REQUEST_GRANULE = 16 * MIB
_ADAPTER_DISK_BYTES = 2 * 4  # For each weight: float32, in a version and the one that replaces it.
_PAGE_BYTES = 4096  # The kernel rounds a memory limit down to whole pages.
# Each runtime image when unpacked: estimated from its installed packages, and rounded up.
_IMAGE_BYTES: dict[ImageVariant, int] = {
    "cpu": 1 * GIB,
    "cuda": 9 * GIB,  # Measured: 7.6 before llama.cpp's CUDA kernels.
    "tpu": 2 * GIB,
    "xla": 8 * GIB,
}


@dataclass(frozen=True)
class Size:
    plan: Plan
    can_start: bool
    """Whether the plan meets the limits, and its memory has room for at least one sequence."""
    image: ImageVariant
    kv_tokens: int
    """0 for an embedder or a reranker."""
    default_step_kv_tokens: int
    """`kv_tokens` with no larger steps, as in the runtime of release 0.1."""
    fixes_kv_cache: bool
    """Whether the pod is given `kv_tokens`. If not, it fills the memory that it measures."""
    needed_bytes: int
    """The least memory on each accelerator, or for the process if it has none."""
    disk_bytes: int
    unrequested_image_bytes: int
    """The disk that the image takes on a node, beyond what `requests` has for it."""
    shared_memory_bytes: int
    requests: Amounts
    limits: Amounts

    @property
    def context_tokens(self) -> int:
        return self.plan.context_tokens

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
    replace_digest: str = ""
    """A digest of the arriero.dev/replace annotation."""
    one_node: bool = False
    """Whether one of its claims can be mounted on only one node at a time."""
    departures: tuple[Departure, ...] = ()
    """What pods have reported, on any pool. Each applies only where its key matches."""
    draft_facts: ModelFacts | None = None
    architecture: str = "amd64"
    """The processor that the images are built for."""
    platform: str | None = None
    """One of `platforms.PLATFORMS`, or None to tell it from the nodes."""
    cache_label: str | None = None
    """The key of the label on nodes whose cache has the model."""

    def __post_init__(self) -> None:
        if self.facts.format == "gguf" and self.spec.model.quantization:
            raise InvalidSpecError("spec.model.quantization: remove it, as the source is GGUF.")
        if self.facts.format == "gguf" and self.spec.tgi_router:
            raise InvalidSpecError(
                "spec.tgiRouter: TGI's router cannot read a GGUF's tokenizer; use safetensors."
            )
        if self.facts.lora_rank and self.spec.tgi_router:
            raise InvalidSpecError(
                "spec.tgiRouter: TGI's router cannot find the tokenizer of an adapter's base; "
                "serve the base, and list the adapter in model.adapters."
            )
        try:
            check_task(self.facts, self._task_option)
            if self.pools:
                self.spec.check_pooling(self.task)
            if self.draft_facts:
                check_vocab_size(self.facts, self.draft_facts)
                check_rewinds(self.facts, self.draft_facts)
        except PlanError as error:
            raise InvalidSpecError(in_spec_terms(error.parts)) from None
        limits, own = self.spec.limits, self.facts.context_length
        if self.pools:
            if (longest_input(limits) or 0) > own:
                field = "maxInputTokens" if limits.max_input_tokens else "maxTotalTokens"
                raise InvalidSpecError(
                    f"spec.limits.{field}: lower it, as the model takes {own} tokens at most."
                )
        elif not extends_context(self.spec) and context_tokens(limits, own) > own:
            field = "maxTotalTokens" if limits.max_total_tokens else "maxInputTokens"
            raise InvalidSpecError(
                f"spec.limits.{field}: lower it, as the model's context is {own} tokens."
            )
        if limits.kv_cache_tokens and context_tokens(limits, own) > limits.kv_cache_tokens:
            raise InvalidSpecError(
                "spec.limits.kvCacheTokens: raise it above maxInputTokens, so that a prompt fits."
            )

    @property
    def _task_option(self) -> PlanOptions:
        return PlanOptions(task=self.spec.task)

    @property
    def task(self) -> Task:
        return task_of(self.facts, self._task_option)

    @property
    def pools(self) -> bool:
        """Whether it embeds or reranks."""
        return self.task != "generate"

    @cached_property
    def basis(self) -> str:
        """A digest of the inputs that the choice of a pool depends on."""
        spec = self.spec
        fields = {"hardware", "backend", "resources", "cache", "tgi_router"}
        context = context_tokens(spec.limits, self.facts.windowed_context_length)
        pod_fields = ("nodeSelector", "affinity", "tolerations")
        limits = [context, spec.limits.max_batch_size, *filter(None, [spec.limits.kv_cache_tokens])]
        models = filter(None, [self.facts, self.draft_facts])
        # These count only where they are set, so that what earlier releases stored stays valid.
        pooling = self.pools and [self.task, longest_input(spec.limits)]
        ranks = spec.lora_ranks + (self.facts.lora_rank or 0)
        return names.digest(
            [
                spec.model_dump(mode="json", include=fields, exclude_defaults=True),
                [spec.model.quantization, *limits],
                [spec.template_spec.get(key) for key in pod_fields],
                *([each.format, each.weight_bytes, each.kv_bytes_per_token] for each in models),
                *filter(None, [pooling, ranks]),
            ]
        )

    def plan(self, pool: Pool) -> Plan:
        """The spec's plan on the pool, before any departure. Raises `PlanError`."""
        key = pool.kind, pool.type, pool.count, pool.hosts
        if key not in self._plans:
            self._plans[key] = self._plan_for(pool)
        return self._plans[key]

    def _plan_for(self, pool: Pool, departure: Departure | None = None) -> Plan:
        return plan_for(self.spec, self.facts, hardware_of(pool), departure, self.draft_facts)

    @cached_property
    def _plans(self) -> dict[object, Plan]:
        return {}

    def plan_error(self, pool: Pool) -> PlanError | None:
        """Why the pool's devices cannot serve the spec, however much memory they have."""
        try:
            self.plan(pool)
        except PlanError as error:
            return error
        return None

    def departure_on(self, pool: Pool) -> Departure | None:
        if not self.departures:
            return None
        key = departure_key(plan_key(self.spec, pool, self.plan(pool)), self.replace_digest)
        return next((departure for departure in self.departures if departure.key == key), None)

    def expected_plan(self, pool: Pool) -> ExpectedPlan:
        """What the pods are told to run, and what the status shows."""
        plan, departure = self.plan(pool), self.departure_on(pool)
        backend = departure.backend if departure else plan.backend.name
        told_id = plan_id(plan_key(self.spec, pool, plan), departure)
        return ExpectedPlan(backend, (departure or plan).weight_type, pool.kind, told_id)

    def _plan_to_size(self, pool: Pool) -> tuple[Plan, bool]:
        """The plan after any departure, and whether it can meet the spec's limits."""
        departure = self.departure_on(pool)
        # A newer runtime, or a podTemplate's own model, may report what we cannot size.
        if departure and departure.backend in BACKENDS:
            try:
                return self._plan_for(pool, departure), True
            except OptionError as error:
                return self.plan(pool), error.reason is not Reason.LIMIT_EXCEEDED
        return self.plan(pool), True

    def constraints(self, pool: Pool) -> Constraints:
        return constraints_of(pool, self.spec.template_spec)

    def pod_requests(self, size: Size) -> Amounts:
        """The whole pod's requests, with the router and whatever the podTemplate adds."""
        containers = [{"name": names.CONTAINER, "resources": size.resources}]
        if self.spec.tgi_router:
            containers.append({"name": names.ROUTER, "resources": {"requests": ROUTER_REQUESTS}})
        return pod_requests(merge({"containers": containers}, self.spec.template_spec))

    def _most_memory(self, pool: Pool) -> int | None:
        """What a plan may grow into, if the device or the spec bounds that."""
        if pool.device_memory_bytes:
            return int(pool.device_memory_bytes * USABLE_DEVICE_SHARE)
        parts = self.spec.resources.requests, self.spec.resources.limits
        given = (amounts(part.to_json()).get("memory") for part in parts)
        return min((n - n % _PAGE_BYTES for n in given if n), default=None)

    def size(self, pool: Pool) -> Size:
        """Sizes one pod for the pool. The caller checks that `needed_bytes` and requests fit."""
        spec = self.spec
        plan, can_start = self._plan_to_size(pool)
        limits = amounts(spec.resources.limits.to_json())
        if plan.pools and not pool.contexts:
            plan = roomiest_pooling(plan, spec.limits, self._most_memory(pool))
        needs, context = plan.needs, plan.context_tokens
        asked, shared_memory = spec.limits.kv_cache_tokens, 0
        kv_tokens = whole_granules(asked or (pool.contexts or CONTEXTS) * context)
        if pool.device_memory_bytes:
            needed = math.ceil(needs.total(kv_tokens) / USABLE_DEVICE_SHARE)
            budget = int(pool.device_memory_bytes * USABLE_DEVICE_SHARE)
            can_start &= needs.tokens_within(budget) >= context
            shared_memory = _SHARED_MEMORY_PER_DEVICE * pool.per_host * (pool.count > 1)
            host, cpu = plan.host_bytes() + shared_memory, 1000 * (1 + pool.per_host)
        else:
            budget = amounts(spec.resources.requests.to_json()).get("memory", 0)
            if "memory" in limits:  # Shrink the KV cache to the limit, down to one sequence.
                limit = limits["memory"] - limits["memory"] % _PAGE_BYTES
                budget = min(budget or limit, limit)
                can_start &= needs.tokens_within(limit) >= context
                least = whole_granules(asked or context)
                kv_tokens = max(least, min(kv_tokens, needs.tokens_within(limit)))
            needed = needs.total(kv_tokens)
            host, cpu = int(needed * _CPU_MARGIN), pool.millicores or 0
        useful = whole_granules(plan.options.limits.slots * context)
        kv_tokens = max(kv_tokens, min(needs.tokens_within(budget), useful))
        # Measured free memory is safer than our estimate, except on a GPU that pods share.
        fixes_kv_cache = not plan.support.fills_memory or pool.fraction == "share"
        if plan.pools:
            kv_tokens, fixes_kv_cache = 0, True
        default_step_kv_tokens = kv_tokens
        if not fixes_kv_cache:
            with contextlib.suppress(PlanError):  # The caller rejects a pool that is too small.
                fits = [each.kv_cache_tokens for each in plan.fits(budget)]
                kv_tokens, default_step_kv_tokens = fits[0], fits[-1]

        draft_claim = spec.model.draft and spec.model.draft.claim_and_path
        # An adapter on a claim may name a base on the Hub.
        downloads = not spec.model.claim_and_path or bool(self.facts.lora_rank)
        disk = plan.disk_bytes(downloads, downloads_draft=not draft_claim)
        disk += plan.lora_ranks * self.facts.lora_parameters_per_rank * _ADAPTER_DISK_BYTES
        computed = {"cpu": cpu, "memory": max(host, plan.conversion_bytes())}
        image = self.plan(pool).support.image  # A departure keeps the image that reported it.
        for_image = _IMAGE_BYTES[image] if pool.requests_image and disk else 0
        if pool.counts_disk and not spec.cache:
            computed[DISK] = disk + for_image
        for resource in computed.keys() - {"cpu"}:
            computed[resource] += -computed[resource] % _REQUEST_GRANULE
        requests = {name: min(n, limits.get(name, n)) for name, n in computed.items()}
        requests |= amounts(spec.resources.requests.to_json())
        for_image = min(for_image, max(0, requests.get(DISK, 0) - disk))  # The spec may lower it.
        devices = {pool.resource: pool.per_host} if pool.resource else {}
        return Size(
            plan,
            can_start,
            image,
            kv_tokens,
            default_step_kv_tokens,
            fixes_kv_cache,
            needed,
            disk,
            _IMAGE_BYTES[image] - for_image,
            shared_memory,
            requests | devices,
            limits | devices,
        )
