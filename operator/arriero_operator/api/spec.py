"""The InferenceService's spec: the one source of the CRD's schema and of its validation."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal

import pydantic
from pydantic import Field
from pydantic.alias_generators import to_snake

from arriero.planning import aliases
from arriero.planning.backends import BACKEND_CHOICES, MAX_SLOTS, WEIGHT_TYPES
from arriero.planning.options import DEFAULT_LORA_RANKS, MAX_LORA_RANKS, TASK_CHOICES
from arriero_operator.api.adapters import Adapter, Adapters
from arriero_operator.api.hardware import HardwareOption
from arriero_operator.api.pod_template import PodTemplate
from arriero_operator.api.resources import Resources
from arriero_operator.api.schema import Model, Rule, cel_matches, matching, not_matching
from arriero_operator.api.sources import (
    GGUF_SOURCE,
    OBJECT_NAME,
    PRINTABLE,
    STORED_SOURCE,
    Source,
    claim_and_path,
)
from arriero_operator.objects import names

if TYPE_CHECKING:
    BackendChoice = str
    TaskChoice = str
else:
    BackendChoice = Literal[BACKEND_CHOICES]
    TaskChoice = Literal[TASK_CHOICES]

_MODEL_FLAGS = "|".join(
    re.sub(r"\b-", "[-_]", flag)
    for flag in (*aliases.MODEL_FLAGS, *aliases.REPO_FLAGS, *aliases.FILE_FLAGS)
)
_MAX_INT32 = 2**31 - 1
_CONCURRENT_REQUESTS = 128  # The runtime's least default, and that of TGI's router.

NAME_TAKEN = "rename the adapter that has the name under which the model itself is served"
# The fields that an embedder or a reranker has no use for.
_FOR_GENERATION = (
    *("limits.maxTotalLoraRank", "model.adapters", "model.chatTemplate", "model.draft"),
    *("limits.kvCacheTokens", "limits.maxNewTokens", "tgiRouter"),
)
_ONLY_GENERATION = "it is only for a model that generates text"

ObjectName = Annotated[
    str,
    Field(max_length=253),
    matching(OBJECT_NAME, "must name an object: use lower-case letters, digits, '-' and '.'"),
]
Text = Annotated[
    str, Field(max_length=256), matching(f"{PRINTABLE}+", "must be one line, and not empty")
]
Count = Annotated[int, Field(ge=1, le=_MAX_INT32)]
Quantization = Annotated[
    str,
    Field(max_length=64),
    matching(f"(?i:{'|'.join(WEIGHT_TYPES)})", f"use one of {', '.join(WEIGHT_TYPES)}"),
]
Argument = Annotated[
    str,
    Field(max_length=4096),
    not_matching(
        "--((host|port|grpc-port)(=.*)?)?",
        "remove this argument: the operator sets the model, the address and the ports",
    ),
    not_matching(
        "--(hosts|host-index|coordinator)(=.*)?", "remove this argument, and set hosts in hardware"
    ),
    not_matching(f"({_MODEL_FLAGS})(=.*)?", "remove this argument, and set model.source"),
    not_matching("--lora-file(=.*)?", "remove this argument, and set model.adapters"),
    not_matching(
        "--api[-_]key([-_]file)?(=.*)?", "keep the key in a Secret, and name it in apiKeySecretRef"
    ),
]


class SecretKey(Model):
    name: ObjectName
    """The Secret, in this namespace."""
    key: Annotated[
        str,
        Field(max_length=253),
        matching("[-._a-zA-Z0-9]+", "must be a Secret's key: use letters, digits, '-', '_', '.'"),
    ] = "token"
    """The entry of the Secret that holds the value."""


class ConfigMapKey(Model):
    name: ObjectName
    """The ConfigMap, in this namespace."""
    key: Annotated[
        str,
        Field(max_length=253),
        matching(
            r"\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*",
            "must be a ConfigMap's key: use letters, digits, '-', '_', '.'",
        ),
    ]
    """The entry of the ConfigMap that holds the value."""


class ChatTemplate(Model):
    config_map_key_ref: ConfigMapKey
    """The template's Jinja text. A pod reads it once, as it starts."""


class Draft(Model):
    source: Source
    """As model.source. An hf:// source is pinned, and read with model.tokenSecretRef."""

    @property
    def claim_and_path(self) -> tuple[str, str] | None:
        return claim_and_path(self.source)


class ModelSpec(Model):
    source: Source
    """hf://repo[:Q4_K_M|/file.gguf], pvc://, s3://, gs://, az://, oci:// or an https:// GGUF."""
    revision: Text | None = None
    """The branch, tag or commit of an hf:// source. It is resolved once, and pinned."""
    token_secret_ref: SecretKey | None = None
    """The Hugging Face token, for a gated or private model, adapter or base on the Hub."""
    served_name: Text | None = None
    """The model's name in the APIs. Defaults to this resource's name."""
    quantization: Quantization | None = None
    """The weight type that safetensors are converted to, such as Q4_K_M, or int8 on JAX."""
    chat_template: ChatTemplate | None = None
    """A chat template that replaces the model's own."""
    draft: Draft | None = None
    """A small model with the same vocabulary, which proposes tokens for speculative decoding."""
    task: TaskChoice | None = None
    """What to serve the model for. With auto, the default, the model's own files decide."""
    adapters: Adapters | None = None
    """LoRA adapters. Even an empty list reserves their memory. Edits need no restart."""

    rules = (
        Rule(
            f"!has(self.quantization) || !{cel_matches('self.source', GGUF_SOURCE)}",
            lambda self: not self.quantization or not re.fullmatch(GGUF_SOURCE, self.source),
            "remove quantization: a GGUF source is served with the weights that it has",
        ),
        Rule(
            "!has(self.revision) || self.source.startsWith('hf://')",
            lambda self: not self.revision or self.source.startswith("hf://"),
            "remove revision: only an hf:// source has one",
        ),
        Rule(
            # A claim or a store may hold an adapter, whose base is on the Hub.
            "!has(self.tokenSecretRef) || has(self.adapters) || !self.source.startsWith('https:')"
            " || (has(self.draft) && self.draft.source.startsWith('hf://'))",
            lambda self: (
                not self.token_secret_ref
                or self.adapters is not None  # For those to come, which then need no restart.
                or not self.source.startswith("https:")
                or (self.draft and self.draft.source.startswith("hf://"))
            ),
            "remove tokenSecretRef: the token is for the Hub, and not for an https:// source",
        ),
        Rule(
            "!has(self.adapters) || !has(self.servedName)"
            " || self.adapters.all(adapter, adapter.name != self.servedName)",
            lambda self: all(adapter.name != self.served_name for adapter in self.adapters or ()),
            NAME_TAKEN,
        ),
    )

    @property
    def claim_and_path(self) -> tuple[str, str] | None:
        """The parts of a pvc:// source."""
        return claim_and_path(self.source)

    @property
    def sources(self) -> list[str]:
        return [self.source, self.draft.source] if self.draft else [self.source]


class Limits(Model):
    max_input_tokens: Count | None = None
    """The longest prompt."""
    max_total_tokens: Count | None = None
    """The longest prompt and answer together. At most the model's own context length."""
    max_new_tokens: Count | None = None
    """The longest answer."""
    max_batch_size: Annotated[int, Field(ge=1, le=MAX_SLOTS)] | None = None
    """How many sequences a replica generates at once. llama.cpp allows up to 256."""
    max_concurrent_requests: Count | None = None
    """How many requests a replica holds, running or waiting, before it refuses more."""
    kv_cache_tokens: Count | None = None
    """The KV cache that hardware must have room for. Default: one context, and four if it can."""
    max_total_lora_rank: Annotated[int, Field(ge=1, le=MAX_LORA_RANKS)] | None = None
    """What the ranks of model.adapters may sum to, which reserves their memory. Default: 128."""

    @property
    def concurrent_requests(self) -> int | None:
        """maxConcurrentRequests, or what a batch needs if that is more than the usual default."""
        batch = self.max_batch_size or 0
        return self.max_concurrent_requests or (batch if batch > _CONCURRENT_REQUESTS else None)

    rules = (
        Rule(
            "!has(self.kvCacheTokens) || !has(self.maxTotalTokens)"
            " || self.maxTotalTokens <= self.kvCacheTokens",
            lambda self: (
                None in (self.kv_cache_tokens, self.max_total_tokens)
                or self.max_total_tokens <= self.kv_cache_tokens
            ),
            "make kvCacheTokens at least maxTotalTokens, so that one full context fits",
        ),
        Rule(
            "!has(self.maxInputTokens) || !has(self.maxTotalTokens)"
            " || self.maxInputTokens < self.maxTotalTokens",
            lambda self: (
                None in (self.max_input_tokens, self.max_total_tokens)
                or self.max_input_tokens < self.max_total_tokens
            ),
            "make maxInputTokens less than maxTotalTokens, to leave room for an answer",
        ),
    )


class Cache(Model):
    claim_name: ObjectName
    """A PersistentVolumeClaim in this namespace."""


class SecretName(Model):
    name: ObjectName
    """The Secret, in this namespace."""


class Toleration(Model):
    key: Annotated[str, Field(max_length=317)] | None = None
    """The taint's key. With operator Exists and no key, every taint is tolerated."""
    operator: Literal["Equal", "Exists"] | None = None
    """Equal, the default, compares the value too."""
    value: Annotated[str, Field(max_length=63)] | None = None
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Without one, every effect is tolerated."""
    toleration_seconds: int | None = None
    """How long a running pod stays after its node gets a NoExecute taint."""


class Rollout(Model):
    strategy: Literal["Auto", "Surge", "Replace"] = "Auto"
    """Surge starts a new pod first. Replace stops an old one first. Auto surges if it fits."""


class TgiRouter(Model):
    image: Annotated[
        str, Field(max_length=512), matching("[!-~]+", "must be an image reference, with no spaces")
    ]
    """An image that has text-generation-router on its PATH."""


class Autoscaling(Model):
    min_replicas: Annotated[int, Field(ge=0, le=_MAX_INT32)] = 1
    """The fewest replicas. With 0, an idle model stops until the gateway gets a request."""
    max_replicas: Count
    """The most replicas that the gateway may scale to."""
    target_concurrency: Count = 16
    """The number of running and waiting requests per replica that the gateway aims for."""
    idle_seconds: Count = 300
    """How long a replica must have been unneeded before it is stopped."""

    rules = (
        Rule(
            "self.minReplicas <= self.maxReplicas",
            lambda self: self.min_replicas <= self.max_replicas,
            "make maxReplicas at least minReplicas",
        ),
    )

    def clamp(self, replicas: int) -> int:
        return min(max(replicas, self.min_replicas), self.max_replicas)


def _is_set(spec: "Spec", path: str) -> bool:
    value: object = spec
    for field in path.split("."):
        value = getattr(value, to_snake(field))
    return value is not None


def _only_for_generation(path: str) -> Rule:
    steps = ["limits", path] if path.startswith("limits.") else [path]
    is_set = " && ".join(f"has(self.{step})" for step in steps)
    return Rule(
        f"!(has(self.model.task) && self.model.task in ['embed', 'rerank'] && {is_set})",
        lambda self: not (self.model.task in ("embed", "rerank") and _is_set(self, path)),
        f"remove {path}: {_ONLY_GENERATION}, and model.task says otherwise",
    )


class Spec(Model):
    model: ModelSpec
    """What to serve."""
    hardware: list[HardwareOption] = Field([], max_length=16)
    """Options in order of preference. Default: tpu, gpu, and cpu if no accelerator could fit."""
    backend: BackendChoice = "auto"
    """What runs the model. With auto, it is chosen by the hardware and the model."""
    limits: Limits = Limits()
    """Bounds on requests. The runtime chooses those that are not given."""
    replicas: Annotated[int, Field(ge=0, le=_MAX_INT32)] = 1
    """How many copies serve the model. Also set through the scale subresource."""
    autoscaling: Autoscaling | None = None
    """Has the gateway scale the pods by their load. Then replicas is ignored."""
    api_key_secret_ref: SecretKey | None = None
    """The keys, one a line, of which HTTP and gRPC clients must send one. Edits need no restart."""
    credentials_secret_ref: SecretName | None = None
    """A Secret of variables for an object store, such as AWS_ACCESS_KEY_ID, or a registry login."""
    service_account_name: ObjectName | None = None
    """The pods' ServiceAccount, which gives them a cloud identity. Its token is not mounted."""
    priority_class_name: ObjectName | None = None
    """The pods' PriorityClass."""
    tolerations: list[Toleration] = Field([], max_length=64)
    """Taints that the pods tolerate, beside the usual ones of GPU and TPU nodes."""
    cache: Cache | None = None
    """A volume that keeps downloads and conversions from one pod to the next."""
    resources: Resources = Resources()
    """The runtime container's requests and limits."""
    rollout: Rollout = Rollout()
    """How pods are replaced when the spec changes."""
    tgi_router: TgiRouter | None = None
    """Runs TGI's own router in the pod, which then takes all traffic."""
    args: list[Argument] = Field([], max_length=64)
    """More flags for `arriero serve`. They override those that the other fields set."""
    pod_template: PodTemplate | None = None
    """A strategic-merge patch for the pods. Arriero's container is named runtime."""

    rules = (
        Rule(
            "!has(self.autoscaling) || self.autoscaling.targetConcurrency < (has(self.limits)"
            " && has(self.limits.maxConcurrentRequests) ? self.limits.maxConcurrentRequests"
            " : has(self.limits) && has(self.limits.maxBatchSize)"
            f" && self.limits.maxBatchSize > {_CONCURRENT_REQUESTS} ? self.limits.maxBatchSize"
            f" : {_CONCURRENT_REQUESTS})",
            lambda self: (
                not self.autoscaling
                or self.autoscaling.target_concurrency
                < (self.limits.concurrent_requests or _CONCURRENT_REQUESTS)
            ),
            "make autoscaling.targetConcurrency less than limits.maxConcurrentRequests "
            f"(unless set, {_CONCURRENT_REQUESTS} or a larger limits.maxBatchSize), "
            "or no load could ever exceed it",
        ),
        Rule(
            "!has(self.model.draft) || !has(self.hardware)"
            " || self.hardware.all(option, !has(option.hosts) || option.hosts == 1)",
            lambda self: not self.model.draft or all((o.hosts or 1) == 1 for o in self.hardware),
            "remove model.draft or hardware's hosts: a model with a draft cannot span hosts",
        ),
        Rule(
            "!has(self.model.chatTemplate) || !has(self.tgiRouter)",
            lambda self: not (self.model.chat_template and self.tgi_router),
            "remove model.chatTemplate or tgiRouter: TGI's router renders the model's own template",
        ),
        Rule(
            f"!has(self.tgiRouter) || !{cel_matches('self.model.source', STORED_SOURCE)}",
            lambda self: not (self.tgi_router and re.fullmatch(STORED_SOURCE, self.model.source)),
            "remove tgiRouter: TGI's router reads a tokenizer only from hf:// or pvc://",
        ),
        Rule(
            f"!has(self.credentialsSecretRef) || {cel_matches('self.model.source', STORED_SOURCE)}"
            " || (has(self.limits) && has(self.limits.maxTotalLoraRank))"
            " || has(self.model.adapters) || (has(self.model.draft)"
            f" && {cel_matches('self.model.draft.source', STORED_SOURCE)})",
            lambda self: (
                not self.credentials_secret_ref
                or self.lora_ranks
                or any(re.fullmatch(STORED_SOURCE, source) for source in self.model.sources)
            ),
            "remove credentialsSecretRef: it is for s3://, gs://, az:// and oci:// sources, "
            "and a Hub token goes in model.tokenSecretRef "
            "(to keep it for adapters to come, set limits.maxTotalLoraRank)",
        ),
        *map(_only_for_generation, _FOR_GENERATION),
    )

    @property
    def task(self) -> str:
        """model.task, unless `args` override it. Placement must size what the pods will run."""
        flags = aliases.as_our_flags(self.args)
        given = [flag.removeprefix("--task=") for flag in flags if flag.startswith("--task=")]
        return given[-1] if given and given[-1] in TASK_CHOICES else self.model.task or "auto"

    def check_pooling(self, task: str) -> None:
        """For a model that turns out to embed or rerank, which only its inspection tells."""
        for path in _FOR_GENERATION:
            if _is_set(self, path):
                raise InvalidSpecError(
                    f"spec.{path}: remove it, as {_ONLY_GENERATION}, and the task is {task}."
                )

    @property
    def lora_ranks(self) -> int:
        """The room for model.adapters. The limit alone will do, as tools may drop an empty list."""
        is_listed = self.model.adapters is not None
        return self.limits.max_total_lora_rank or DEFAULT_LORA_RANKS * is_listed

    @property
    def most_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas

    def as_scaled(self, deployment: names.Json | None, resource: names.Json) -> "Spec":
        """This spec with the gateway's replica count, if it is autoscaled. The first count is 1."""
        if not self.autoscaling:
            return self
        groups = resource.get("status", {}).get(names.WANTED_GROUPS, 1)
        count = deployment["spec"]["replicas"] if deployment else groups
        return self.model_copy(update={"replicas": self.autoscaling.clamp(count)})

    @property
    def pod_patch(self) -> names.Json:
        """The podTemplate, with the fields that stand for parts of it."""
        template = self.pod_template or {}
        theirs = template.get("spec") or {}
        fields = {"service_account_name", "priority_class_name"}
        pod = self.model_dump(by_alias=True, include=fields, exclude_none=True) | theirs
        if own := [toleration.to_json() for toleration in self.tolerations]:
            pod["tolerations"] = [*own, *theirs.get("tolerations", ())]
        return template | {"spec": pod}

    @property
    def template_spec(self) -> names.Json:
        return dict(self.pod_patch["spec"])

    @property
    def claims(self) -> set[str]:
        """The PersistentVolumeClaims that the pods mount."""
        return self._own_claims | self.adapter_claims

    @property
    def adapter_claims(self) -> set[str]:
        """Those that they mount only for adapters."""
        return {each.claim for each in self.model.adapters or () if each.claim} - self._own_claims

    def with_adapter_claims(self, claims: Collection[str]) -> "Spec":
        """This spec with all that pods need to know of model.adapters: which claims to mount."""
        adapters = [Adapter(name=names.digest(c), source=f"pvc://{c}") for c in sorted(claims)]
        model = self.model.model_copy(update={"adapters": adapters})
        return self.model_copy(update={"model": model})

    @property
    def _own_claims(self) -> set[str]:
        claims = {self.cache.claim_name} if self.cache else set()
        for model in (self.model, self.model.draft):
            if model and (parts := model.claim_and_path):
                claims.add(parts[0])
        return claims

    def for_inspection(self, draft: bool = False) -> "Spec":
        """This spec with one model, as `arriero inspect` reads one: its own, or else its draft."""
        changes: dict[str, object] = {"draft": None, "adapters": None}
        if draft and self.model.draft:
            changes |= {"source": self.model.draft.source, "revision": None}
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})


class InvalidSpecError(Exception):
    """The message names the field and the remedy."""


def parse_spec(raw: object, *, allow_custom_pods: bool = True) -> Spec:
    try:
        spec = Spec.model_validate(raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(str(part) for part in ("spec", *first["loc"]))
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            message = "remove this field, or upgrade the operator to a version that has it"
        raise InvalidSpecError(f"{field}: {message}.") from None
    custom = {"args": spec.args, "podTemplate": spec.pod_template, "tgiRouter": spec.tgi_router}
    for field, value in custom.items():
        if value and not allow_custom_pods:
            raise InvalidSpecError(f"spec.{field}: remove it, as custom pods are turned off here.")
    return spec
