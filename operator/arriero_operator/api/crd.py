"""Generates the CustomResourceDefinition from the typed spec and status. See `make crds`."""

import sys

import yaml

from arriero_operator.api.schema import VALIDATIONS
from arriero_operator.api.spec import NAME_TAKEN, Spec
from arriero_operator.api.status import Status
from arriero_operator.objects import names
from arriero_operator.objects.names import Json

HEADER = "# Generated from operator/arriero_operator by `make crds`. Do not edit.\n"
_READY = '.status.conditions[?(@.type=="Ready")]'
COLUMNS = [
    {"name": "Model", "type": "string", "jsonPath": ".status.source"},  # The spec's may be signed.
    {"name": "Hardware", "type": "string", "jsonPath": ".status.placement.hardware"},
    {"name": "Backend", "type": "string", "jsonPath": ".status.placement.backend"},
    {"name": "Ready", "type": "string", "jsonPath": f"{_READY}.status"},
    {"name": "Reason", "type": "string", "jsonPath": f"{_READY}.reason"},
    {"name": "Replicas", "type": "string", "jsonPath": ".status.replicaSummary"},
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Task", "type": "string", "jsonPath": ".status.task", "priority": 1},
    {"name": "URL", "type": "string", "jsonPath": ".status.url", "priority": 1},
    {"name": "Message", "type": "string", "jsonPath": f"{_READY}.message", "priority": 1},
]
# Only a rule at the top sees the resource's name, which is the default of model.servedName.
_ADAPTER_NAMES = {
    "rule": "!has(self.spec.model.adapters) || has(self.spec.model.servedName)"
    " || self.spec.model.adapters.all(adapter, adapter.name != self.metadata.name)",
    "message": NAME_TAKEN,
    "fieldPath": ".spec.model.adapters",
}


def structural(node: Json, definitions: Json) -> Json:
    """Rewrites pydantic's JSON Schema into the subset that Kubernetes takes."""
    node = dict(node)
    if "anyOf" in node:
        # Only optional fields make unions. In Kubernetes they are absent, never null.
        (present,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
        node = present | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    for unwanted in ("$defs", "title", "propertyNames"):
        node.pop(unwanted, None)
    if isinstance(values := node.pop("additionalProperties", None), dict):
        node["additionalProperties"] = structural(values, definitions)
    if "exclusiveMinimum" in node:  # Here it is a flag, as in older JSON Schema.
        node["minimum"] = node.pop("exclusiveMinimum") + 1
    # Only scalar defaults are stored, so that objects are not littered with empty sections.
    if not isinstance(node.get("default"), str | int):
        node.pop("default", None)
    if "properties" in node:
        fields = node["properties"].items()
        node["properties"] = {name: structural(field, definitions) for name, field in fields}
    if "items" in node:
        node["items"] = structural(node["items"], definitions)
    return node


def _drop_defaults(node: Json) -> None:
    node.pop("default", None)
    for child in (*node.get("properties", {}).values(), *filter(None, [node.get("items")])):
        _drop_defaults(child)


def build() -> Json:
    spec, status = (
        structural(schema, schema["$defs"])
        for schema in (Spec.model_json_schema(), Status.model_json_schema())
    )
    _drop_defaults(status)  # Or a stored status would never equal the one that we write.
    # kstatus takes an object with no status for a healthy one. This makes a new one "in progress".
    status["default"] = {"observedGeneration": -1}
    schema = {
        "description": "A language model, served over OpenAI-style HTTP and TGI's shard gRPC API.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {"description": "The model, and how to serve it.", **spec},
            "status": status,
        },
        VALIDATIONS: [_ADAPTER_NAMES],
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names.PLURAL}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": names.KIND,
                "plural": names.PLURAL,
                "singular": names.KIND.lower(),
                "shortNames": ["aisvc"],
            },
            "versions": [
                {
                    "name": names.VERSION,
                    "served": True,
                    "storage": True,
                    "additionalPrinterColumns": COLUMNS,
                    "subresources": {"status": {}, "scale": scale},
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def to_yaml() -> str:
    return HEADER + yaml.dump(build(), Dumper=_Dumper, sort_keys=False, width=100)


if __name__ == "__main__":
    sys.stdout.write(to_yaml())
