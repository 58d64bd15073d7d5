"""What a request's model name means. A name never leads out of its namespace."""

from collections.abc import Iterator, Mapping

from arriero_gateway.catalog import ADAPTER_SEPARATOR, Target
from arriero_gateway.cluster.model import ClusterModel
from arriero_gateway.errors import GatewayError
from arriero_operator.objects.names import Key

_MAX_SHOWN = 5  # Ids in one message.


class Naming:
    def __init__(self, models: Mapping[Key, ClusterModel], default_namespace: str) -> None:
        self._models, self._default_namespace = models, default_namespace

    def resolve(self, name: object) -> Target:
        if not isinstance(name, str) or not name:
            message = "Give model as namespace/name, in the body or, with no body, in the query."
            raise GatewayError(400, message, param="model")
        namespace, qualified, local = name.partition("/")
        if (
            not qualified or ADAPTER_SEPARATOR in namespace
        ):  # The slash is an adapter's, as in a:b/c.
            namespace, local = self._default_namespace, name
        if target := self._by_id(namespace, local):
            return target
        targets = self._by_adapter_name(namespace, local)
        if len(targets) == 1:
            return targets[0]
        if targets:
            message = f"Several adapters are named {local}; give one's id: {_ids(targets)}."
            raise GatewayError(400, message, "model_ambiguous", "model", "Several adapters match")
        message = f"There is no model {f'{namespace}/{local}'[:320]}; GET /v1/models lists them."
        raise GatewayError(404, message, "model_not_found", "model", "There is no such model")

    def only_model_for(self, task: str) -> Target:
        """Only in the default namespace, or any tenant could attract others' texts and keys."""
        models = self._in(self._default_namespace)
        targets = [Target(model) for model in models if model.task == task]
        if len(targets) == 1:
            return targets[0]
        found = f"several models ({_ids(targets)})" if targets else "no model"
        raise GatewayError(
            400,
            f"The namespace {self._default_namespace} has {found} for the task {task}; name one "
            f"in the URL, as in /models/NAMESPACE/NAME/{task}, or as model in the body or query.",
            param="model",
        )

    def clashes(self, model: ClusterModel) -> Iterator[str]:
        """A sentence for each name that `model` shares with another model's adapter, or its own."""
        namespace = model.owner["namespace"]
        for name in dict.fromkeys([model.owner["name"], *model.adapters]):
            adapters, first = self._by_adapter_name(namespace, name), self._by_id(namespace, name)
            if len(adapters) + bool(first) > 1:
                meaning = f"means {first.id}" if first else "is ambiguous"
                yield f"{namespace}/{name} {meaning}, so name {_ids(adapters)} in full."

    def _by_id(self, namespace: str, name: str) -> Target | None:
        service, has_adapter, adapter = name.partition(ADAPTER_SEPARATOR)
        model = self._models.get((namespace, service))
        if model and (not has_adapter or adapter in model.adapters):
            return Target(model, adapter or None)
        return None

    def _by_adapter_name(self, namespace: str, name: str) -> list[Target]:
        return [Target(model, name) for model in self._in(namespace) if name in model.adapters]

    def _in(self, namespace: str) -> Iterator[ClusterModel]:
        return (model for key, model in self._models.items() if key[0] == namespace)


def _ids(targets: list[Target]) -> str:
    ids = sorted(target.id for target in targets)
    return ", ".join(ids[:_MAX_SHOWN] + ["..."] * (len(ids) > _MAX_SHOWN))
