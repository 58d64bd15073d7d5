"""Which nodes a pod may run on. The same values go into the pod and into our own search."""

from dataclasses import dataclass

from arriero_operator.api import accelerators
from arriero_operator.api.records import Pool
from arriero_operator.objects.names import Json
from arriero_operator.placement.nodes import Labels, Node

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TOLERATIONS: dict[str, list[Json]] = {
    "tpu": [{"key": accelerators.TPU_RESOURCE, "operator": "Exists"}],
    "gpu": [
        {"key": accelerators.GPU_RESOURCE, "operator": "Exists"},
        {"key": "sku", "operator": "Equal", "value": "gpu"},  # AKS's convention.
    ],
    "cpu": [],
}


@dataclass(frozen=True)
class Constraints:
    selector: Labels
    terms: list[Json]
    """The terms of the required node affinity. One must hold, if there are any."""
    tolerations: list[Json]

    def selects(self, node: Node) -> bool:
        return self.selector.items() <= node.labels.items() and (
            not self.terms or any(_term_holds(term, node) for term in self.terms)
        )

    def untolerated_taint(self, node: Node) -> str | None:
        for taint in node.taints:
            if not any(_tolerates(toleration, taint) for toleration in self.tolerations):
                return str(taint["key"])
        return None


def constraints_of(pool: Pool, template: Json) -> Constraints:
    """`template` is the spec of the user's podTemplate. Its rules and the pool's both apply."""
    required = template.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    theirs = required.get("nodeSelectorTerms", [])
    selector = dict(pool.labels)
    common = [{"key": key, "operator": "DoesNotExist"} for key in pool.absent_labels]
    for key, value in (*pool.node_selector.items(), *template.get("nodeSelector", {}).items()):
        if selector.setdefault(key, value) != value:
            common.append(_is_in(key, value))  # On a conflict both apply, so no node matches.
    ours = [common + term for term in (_type_terms(pool.type) if pool.match_type else [[]])]
    terms = [
        term | {"matchExpressions": [*expressions, *term.get("matchExpressions", ())]}
        for expressions in ours
        for term in theirs or [{}]
    ]
    tolerations = [*TOLERATIONS[pool.kind], *template.get("tolerations", ())]
    return Constraints(selector, terms if any(ours) else theirs, tolerations)


def _type_terms(name: str | None) -> list[list[Json]]:
    """One affinity term for each platform, as we cannot tell which will provision the node."""
    gpu, card = accelerators.GPUS[name or ""], accelerators.card_name(name or "")
    terms = []
    if gpu.gke:
        whole = [accelerators.GKE_PARTITION, accelerators.GKE_SHARING]
        absent = [{"key": key, "operator": "DoesNotExist"} for key in whole]
        terms.append([_is_in(accelerators.GKE_GPU, *gpu.gke), *absent])
    for prefix in accelerators.AWS_GPU_PREFIXES:
        least = {"key": f"{prefix}memory", "operator": "Gt", "values": [str(gpu.mebibytes - 1)]}
        terms.append([_is_in(f"{prefix}name", card), least])
    if card == name:  # Azure's label does not tell the sizes of a card apart.
        terms.append([_is_in(accelerators.AZURE_GPU, card.upper())])
    if gpu.products:
        terms.append([_is_in(accelerators.PRODUCT, *gpu.products)])
    return terms


def _is_in(key: str, *values: str) -> Json:
    return {"key": key, "operator": "In", "values": list(values)}


def _term_holds(term: Json, node: Node) -> bool:
    fields = {"metadata.name": node.name}
    return all(_holds(each, node.labels) for each in term.get("matchExpressions", ())) and all(
        _holds(each, fields) for each in term.get("matchFields", ())
    )


def _holds(expression: Json, labels: Labels) -> bool:
    value, values = labels.get(expression["key"]), expression.get("values", [])
    match expression["operator"]:
        case "In" | "NotIn" as operator:
            return bool((value in values) == (operator == "In"))
        case "Exists" | "DoesNotExist" as operator:
            return bool((value is not None) == (operator == "Exists"))
        case "Gt" | "Lt" as operator if value and values and (value + values[0]).isdecimal():
            difference = int(value) - int(values[0] or 0)
            return difference > 0 if operator == "Gt" else difference < 0
    return False


def _tolerates(toleration: Json, taint: Json) -> bool:
    if toleration.get("effect") not in (None, "", taint["effect"]):
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key") in (None, "", taint["key"])
    return (toleration.get("key"), toleration.get("value", "")) == (taint["key"], taint["value"])
