"""The InferenceService's status. Docstrings become the descriptions in the CRD."""

from typing import Annotated, Literal

from pydantic import Field

from arriero.planning.facts import Task
from arriero_operator.api.adapters import AdapterStatus
from arriero_operator.api.records import InspectedModel, Placement
from arriero_operator.api.schema import Model, keyed_by


class Condition(Model):
    type: str
    """Ready, Reconciling, Stalled, ModelResolved, Placed, Available or AdaptersReady."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause of the status, as one CamelCase word."""
    message: str
    """The cause of the status, as a human-readable message."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})]
    """When the status last changed."""


class Status(Model):
    """The state of the service, as the operator last observed it."""

    observed_generation: int = -1
    """The generation of the spec that this describes, or -1 before the first reconcile."""
    conditions: list[Condition] = Field([], json_schema_extra=keyed_by("type"))
    """Exactly one of Ready, Reconciling and Stalled is True."""
    phase: str | None = None
    """For people: how far the slowest new replica is ("Downloading 43%"), or Ready's reason."""
    source: str | None = None
    """model.source, without the query of a URL."""
    task: Task | None = None
    """What the model is served for: model.task, or else what its own files say."""
    adapters: list[AdapterStatus] | None = None
    """The state of each of model.adapters."""
    url: str | None = None
    """The URL of the HTTP API, inside the cluster."""
    model: InspectedModel | None = None
    """The facts about the model that the inspect Job read."""
    placement: Placement | None = None
    """Where the model runs, and why there."""
    replicas: int | None = None
    """How many replicas exist. A replica is one pod, or a group of them."""
    ready_replicas: int | None = None
    """How many replicas serve requests, of this spec or an earlier one."""
    replica_summary: str | None = None
    """For people: how many replicas serve, of how many are wanted, such as "1/2"."""
    wanted_groups: int | None = None
    """Under autoscaling, how many replicas the gateway asks for, if they span hosts."""
    selector: str | None = None
    """A label selector for one pod of each replica, for autoscalers."""
