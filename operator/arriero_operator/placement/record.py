"""What is remembered of a model and of its placement, in the status and on the Deployment."""

import dataclasses
from datetime import datetime
from typing import Literal

import pydantic

from arriero.planning.facts import ModelFacts
from arriero_operator import names
from arriero_operator.schema import Model


class Record(Model):
    # What a later release wrote must still open after a rollback.
    # Applied field by field, a map that becomes empty would turn into null, which is refused.
    model_config = pydantic.ConfigDict(
        extra="ignore", json_schema_extra={"x-kubernetes-map-type": "atomic"}
    )


class InspectedModel(Record):
    inspected_for: str = ""
    """A digest of the source and the revision that were asked for."""
    format: Literal["safetensors", "gguf"]
    """How the weights are stored."""
    architecture: str
    """The model's family."""
    revision: str | None = None
    """The Hub commit that every replica serves."""
    parameters: pydantic.PositiveInt
    """How many weights there are."""
    weight_type: str
    """The type that they are stored in."""
    weight_bytes: pydantic.PositiveInt
    """Their size in that type."""
    layers: pydantic.PositiveInt
    """Transformer layers."""
    hidden_size: pydantic.PositiveInt
    """The width of a layer."""
    intermediate_size: pydantic.PositiveInt
    """The width of its feed-forward network."""
    heads: pydantic.PositiveInt
    """Query heads."""
    kv_heads: pydantic.PositiveInt
    """Key and value heads."""
    head_dim: pydantic.PositiveInt
    """The size of a head."""
    vocab_size: pydantic.PositiveInt
    """Tokens in the vocabulary."""
    context_length: pydantic.PositiveInt
    """The longest sequence that the model can use."""
    served_context_length: pydantic.PositiveInt | None = None
    """The longest that the runtime serves, which a sliding window may make less."""
    rope_scaling: str = "none"
    """The type of RoPE scaling."""
    kv_bytes_per_token: int | None = None
    """What a token takes in the KV cache, at 16 bits."""

    @property
    def facts(self) -> ModelFacts:
        fields = self.model_dump(include={field.name for field in dataclasses.fields(ModelFacts)})
        fields["context_length"] = self.served_context_length or self.context_length
        return ModelFacts(**fields)


class Pool(Record):
    kind: Literal["tpu", "gpu", "cpu"]
    """The kind of device."""
    type: str | None = None
    """Its short name, if it has one."""
    count: int = 0
    """Accelerators for each replica."""
    hosts: int = 1
    """The pods of each replica, over which those are spread evenly."""
    topology: str | None = None
    """A TPU slice's."""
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
    """Any platform's label for the type is accepted, as a node may have to be made."""
    node_selector: dict[str, str] = {}
    """The hardware option's own."""
    millicores: int | None = None
    """The CPU that a pod was given, without an accelerator."""
    counts_disk: bool = True
    """Whether the nodes let pods request ephemeral storage."""

    @property
    def per_host(self) -> int:
        return self.count // self.hosts

    @property
    def ways(self) -> int:
        """That the model is split."""
        return self.count or self.hosts

    @property
    def is_slice(self) -> bool:
        """Whether a replica's nodes must be those of one TPU slice."""
        return self.kind == "tpu" and self.hosts > 1

    @property
    def id(self) -> str:
        """Running pods carry it, so it must not change between releases: they would seem moved."""
        where = self.labels, self.match_type and self.type, self.node_selector
        hosts = [self.hosts] if self.hosts > 1 else []
        return names.digest([self.kind, self.resource, self.count, *hosts, *where])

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
    """A digest of its nodes that seemed to have room. It is tried again when they change."""
    time: datetime
    """When. It is also tried again after an hour."""


class Placement(Record):
    hardware: str | None = None
    """What each replica runs on, in short."""
    backend: str | None = None
    """What runs the model there."""
    weight_type: str | None = None
    """The type that the weights are served in."""
    context_tokens: int | None = None
    """The longest prompt and answer together."""
    kv_cache_tokens: int | None = None
    """The KV cache of a replica."""
    needed_bytes: int | None = None
    """The least memory that the model needs on each device, or in each pod without one."""
    requests: dict[str, str] = {}
    """What the runtime's container requests."""
    pool: Pool | None = None
    """The nodes and devices that were chosen."""
    passed_over: list[PassedOver] = []
    """What was not chosen, and why."""
    waiting: bool = False
    """The pool has no room, and the service moves as soon as another has."""
    given_up: list[GivenUp] = []
    """Pools on which the pods stayed unschedulable."""
    basis: str = ""
    """A digest of all in the spec and the model that the choice depends on."""
    replace: str = ""
    """The arriero.dev/replace annotation that it answers."""
