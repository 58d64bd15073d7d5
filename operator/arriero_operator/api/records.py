"""The inspected model and its placement, as stored in the status and in a child's annotations."""

import json
from datetime import datetime
from typing import Literal

import pydantic

from arriero.planning.facts import ModelFacts, Task
from arriero_operator.api.schema import Model
from arriero_operator.objects import names


class Record(Model):
    # Unknown fields are ignored, so that a later release's records still parse after a downgrade.
    # The map is atomic, as server-side apply would turn an emptied map into null, which is invalid.
    model_config = pydantic.ConfigDict(
        extra="ignore", json_schema_extra={"x-kubernetes-map-type": "atomic"}
    )


class KvGroup(Record):
    layers: pydantic.PositiveInt
    """The number of layers that cache the same."""
    kv_heads: pydantic.PositiveInt
    """The number of key and value heads in each."""
    key_size: pydantic.PositiveInt
    """The dimension of a key, or of the latent in latent attention."""
    value_size: pydantic.NonNegativeInt
    """The dimension of a value, or 0 in latent attention."""
    window: pydantic.PositiveInt | None = None
    """The most tokens that one attends to, in sliding-window or chunked attention."""


_NEWER_FACTS = (
    *("task", "lora_rank", "kv_groups", "state_bytes", "multimodal", "unused_bytes"),
    "torch_only",
)


class Inspected(Record):
    inspected_for: str = ""
    """A digest of the source and the revision that were asked for."""
    format: Literal["safetensors", "gguf"]
    """How the weights are stored."""
    architecture: str
    """The model's family."""
    revision: str | None = None
    """The Hub commit that every replica serves."""
    parameters: pydantic.PositiveInt
    """The number of parameters."""
    weight_type: str
    """The type that the weights are stored in."""
    weight_bytes: pydantic.PositiveInt
    """The size of the weights as stored, in bytes."""
    layers: pydantic.PositiveInt
    """The number of transformer layers."""
    hidden_size: pydantic.PositiveInt
    """The model's hidden size."""
    intermediate_size: pydantic.PositiveInt
    """The intermediate size of the feed-forward network."""
    heads: pydantic.PositiveInt
    """The number of query heads."""
    kv_heads: pydantic.PositiveInt
    """The number of key and value heads."""
    head_dim: pydantic.PositiveInt
    """The dimension of an attention head."""
    vocab_size: pydantic.PositiveInt
    """The number of tokens in the vocabulary."""
    context_length: pydantic.PositiveInt
    """The longest sequence that the model can use."""
    served_context_length: pydantic.PositiveInt | None = None
    """The longest sequence on llama.cpp and JAX, where a sliding window shortens it."""
    rope_scaling: str = "none"
    """The type of RoPE scaling."""
    kv_bytes_per_token: int | None = None
    """The bytes of KV cache that one token takes, at 16 bits."""
    experts: pydantic.PositiveInt | None = None
    """The number of experts in each layer of a mixture of experts."""
    llamacpp_only: str | None = None
    """A feature of the GGUF that only llama.cpp implements."""
    native_kernels: bool | None = None
    """Whether the native backend can run the model."""
    task: Task | None = None
    """What the model's files say that it is for. If not set, it generates text."""
    lora_rank: pydantic.PositiveInt | None = None
    """Set if the source is a LoRA adapter. The other facts, but for revision, are its base's."""
    kv_groups: list[KvGroup] | None = None
    """What the layers cache for each token, unless all have the heads above and no window."""
    state_bytes: pydantic.PositiveInt | None = None
    """The size of the recurrent layers' state for one sequence, in bytes."""
    multimodal: str | None = None
    """The family of a multimodal checkpoint. It is served as text only, by its language model."""
    unused_bytes: pydantic.NonNegativeInt | None = None
    """The size of the tensors that are downloaded and never loaded, in bytes."""
    torch_only: str | None = None
    """A feature of the model that torch has and torch-xla lacks."""
    runs_on: dict[str, list[str]] | None = None
    """The backends that can run the model on each kind of device, the automatic choice first."""

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts.from_report(self.model_dump())

    def as_report(self) -> str:
        """For `arriero check`. The newer facts appear only if set, so a running Job is kept."""
        unset = {name for name in _NEWER_FACTS if getattr(self, name) is None}
        return json.dumps(self.model_dump(exclude={"inspected_for", "draft", "runs_on", *unset}))


class InspectedModel(Inspected):
    draft: Inspected | None = None
    """The same facts about the draft model."""

    @property
    def draft_facts(self) -> ModelFacts | None:
        return self.draft.facts if self.draft else None

    def with_draft(self, draft: Inspected | None) -> "InspectedModel":
        return self.model_copy(update={"draft": draft and Inspected(**draft.model_dump())})


class Requirement(Record):
    key: str
    """A node label."""
    operator: Literal["In", "Gt"]
    """How the label is compared with the values, as in a node affinity."""
    values: list[str]
    """The values to compare it with."""


class Pool(Record):
    kind: Literal["tpu", "gpu", "cpu"]
    """The kind of device."""
    type: str | None = None
    """The device's short name, such as v5e or l4, if it has one."""
    count: int = 0
    """Accelerators for each replica."""
    hosts: int = 1
    """Pods for each replica. Its accelerators are spread evenly over them."""
    topology: str | None = None
    """The shape of the TPU slice."""
    fraction: Literal["slice", "share"] | None = None
    """Set for a MIG slice of a GPU, or a share of one."""
    resource: str | None = None
    """The name under which pods request the devices."""
    device_memory_bytes: int | None = None
    """Each device's memory."""
    labels: dict[str, str] = {}
    """The node labels that identify these devices."""
    absent_labels: list[str] = []
    """Labels that the nodes must not have."""
    match_type: bool = False
    """Whether any platform's label for the type matches, so that a node can be provisioned."""
    requirements: list[Requirement] | None = None
    """This platform's own terms for the type. With them, no other platform's are used."""
    node_selector: dict[str, str] = {}
    """The nodeSelector of the hardware option."""
    millicores: int | None = None
    """The CPU request of a pod that has no accelerator, in millicores."""
    counts_disk: bool = True
    """Whether the nodes let pods request ephemeral storage."""
    requests_image: bool | None = None
    """Whether the disk request includes the image, so that an autoscaler leaves room for it."""
    platform: str | None = None
    """Whose scheduling rules the pods follow, such as gke. Not set by earlier releases."""
    architecture: str | None = None
    """The processor that the nodes must have, with Linux. Not set by earlier releases."""
    contexts: int | None = None
    """How many full contexts the KV cache must hold, if not the usual four."""

    @property
    def per_host(self) -> int:
        return self.count // self.hosts

    @property
    def ways(self) -> int:
        """The tensor-parallel size: how many ways the model is split."""
        return self.count or self.hosts

    @property
    def is_slice(self) -> bool:
        """Whether a replica's nodes must be those of one TPU slice."""
        return self.kind == "tpu" and self.hosts > 1

    @property
    def id(self) -> str:
        """A digest that running pods carry. If a release changed it, they would seem moved."""
        where = self.labels, self.match_type and self.type, self.node_selector
        hosts = [self.hosts] if self.hosts > 1 else []
        # A CPU's pod requests memory for its contexts, so with fewer it fits other nodes.
        contexts = [self.contexts] if self.contexts and self.kind == "cpu" else []
        return names.digest([self.kind, self.resource, self.count, *hosts, *where, *contexts])

    def __str__(self) -> str:
        what = f"{self.count} x {self.type or self.kind} {self.fraction or ''}".rstrip()
        return ("cpu" if self.kind == "cpu" else what) + f" on {self.hosts} hosts" * (
            self.hosts > 1
        )


class PassedOver(Record):
    option: str
    """A hardware option, or devices that it allows."""
    reason: str
    """Why the model is not there."""


class GivenUp(Record):
    pool: str
    """A digest of the pool."""
    nodes: str
    """A digest of the pool's nodes that seemed to have room. It is retried when they change."""
    time: datetime
    """When the pool was given up. It is also retried an hour after this."""


class Departure(Record):
    backend: str
    """The backend that the pods reported they can run."""
    weight_type: str
    """The weight type that the pods reported they can serve."""
    reason: str
    """What the operator had planned, and why the pods could not follow that."""
    key: str
    """A digest of the pool, the plan and the pod's arguments. Changing them ends the departure."""


class Placement(Record):
    hardware: str | None = None
    """What each replica runs on, in short."""
    backend: str | None = None
    """The backend that runs the model."""
    weight_type: str | None = None
    """The type that the weights are served in."""
    departure: Departure | None = None
    """Set if the backend or the weight type is not what the operator first planned."""
    other_departures: list[Departure] | None = None
    """Departures seen on other pools or with other specs. Kept until the service is Ready."""
    context_tokens: int | None = None
    """The longest prompt and answer together, or the longest input to embed or rerank."""
    kv_cache_tokens: int | None = None
    """The size of a replica's KV cache, in tokens. An estimate where it fills an accelerator."""
    needed_bytes: int | None = None
    """The least memory that the model needs on each accelerator, or in each pod on a CPU."""
    requests: dict[str, str] = {}
    """What the runtime's container requests."""
    pool: Pool | None = None
    """The nodes and devices that were chosen."""
    passed_over: list[PassedOver] = []
    """What was not chosen, and why."""
    waiting: bool = False
    """Whether the pool is full. If so, the service moves as soon as another pool has room."""
    given_up: list[GivenUp] = []
    """Pools on which the pods stayed unschedulable."""
    basis: str = ""
    """A digest of the spec fields and model facts that the placement depends on."""
    replace: str = ""
    """A digest of the arriero.dev/replace annotation when this placement was made."""
