"""Validates the parts of spec.podTemplate that the operator reads.

The API server validates the rest, on the Deployment.
"""

from typing import Annotated, Any

import pydantic

from arriero_operator.objects.names import Json
from arriero_operator.objects.patch import merge
from arriero_operator.objects.quantities import pod_requests

_MAX_DEPTH = 32


class _Expression(pydantic.BaseModel):
    key: str
    operator: str
    values: list[str] = []


class _Term(pydantic.BaseModel):
    match_expressions: list[_Expression] = pydantic.Field([], alias="matchExpressions")
    match_fields: list[_Expression] = pydantic.Field([], alias="matchFields")


class _Required(pydantic.BaseModel):
    terms: list[_Term] = pydantic.Field([], alias="nodeSelectorTerms")


class _NodeAffinity(pydantic.BaseModel):
    required: _Required = pydantic.Field(
        _Required(), alias="requiredDuringSchedulingIgnoredDuringExecution"
    )


class _Affinity(pydantic.BaseModel):
    node: _NodeAffinity = pydantic.Field(_NodeAffinity(), alias="nodeAffinity")
    pod: dict[str, list[Json]] = pydantic.Field({}, alias="podAffinity")


class _Spec(pydantic.BaseModel):
    node_selector: dict[str, str] = pydantic.Field({}, alias="nodeSelector")
    tolerations: list[Json] = []
    affinity: _Affinity = _Affinity()
    volumes: list[Json] = []
    containers: list[Json] = []
    init_containers: list[Json] = pydantic.Field([], alias="initContainers")


class _Metadata(pydantic.BaseModel, extra="forbid"):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Template(pydantic.BaseModel, extra="forbid"):
    metadata: _Metadata = _Metadata()
    spec: _Spec = _Spec()


def _depth(value: object) -> int:
    level, depth = [value], 0
    while level := [
        child
        for item in level
        if isinstance(item, dict | list)
        for child in (item.values() if isinstance(item, dict) else item)
    ]:
        depth += 1
    return depth


def _checked(template: Json) -> Json:
    if _depth(template) > _MAX_DEPTH:
        raise ValueError(f"nest it no more than {_MAX_DEPTH} deep")
    _Template.model_validate(template)
    try:
        pod_requests(merge({}, template.get("spec", {})))
    except (AttributeError, TypeError):
        raise ValueError("write resources as requests and limits, each a map") from None
    return template


_STRINGS = {"type": "object", "additionalProperties": {"type": "string"}}
PodTemplate = Annotated[
    dict[str, Any],
    pydantic.AfterValidator(_checked),
    # The whole PodSpec would make the CRD too large for `kubectl apply`.
    pydantic.WithJsonSchema(
        {
            "type": "object",
            "properties": {
                "metadata": {
                    "description": "Labels and annotations for the pods.",
                    "type": "object",
                    "properties": {
                        "labels": {"description": "Extra labels for the pods.", **_STRINGS},
                        "annotations": {
                            "description": "Extra annotations for the pods.",
                            **_STRINGS,
                        },
                    },
                },
                "spec": {
                    "description": "Any fields of a PodSpec.",
                    "type": "object",
                    "x-kubernetes-preserve-unknown-fields": True,
                },
            },
        }
    ),
]
