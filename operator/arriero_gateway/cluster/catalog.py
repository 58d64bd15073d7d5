"""Joins InferenceServices, their Deployments and their EndpointSlices into models."""

import logging
from collections.abc import Iterator, Sequence

import aiohttp

from arriero_gateway.catalog import Model, Target
from arriero_gateway.cluster.model import ClusterModel, Workload
from arriero_gateway.cluster.naming import Naming
from arriero_gateway.cluster.reflector import Reflector
from arriero_gateway.errors import GatewayError
from arriero_operator.kube.client import Kube
from arriero_operator.kube.login import connect
from arriero_operator.objects import names
from arriero_operator.objects.names import Json, Key

logger = logging.getLogger(__name__)


class ClusterCatalog:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession, default_namespace: str) -> None:
        self._kube, self._session = kube, session
        self._models: dict[Key, ClusterModel] = {}
        self._naming = Naming(self._models, default_namespace)
        self._reflectors: list[Reflector] = []
        # These four are keyed by the name that a model's Deployment and Service share.
        self._model_of_child: dict[Key, ClusterModel] = {}
        self._workloads: dict[Key, Workload] = {}
        self._groups: dict[Key, Workload] = {}
        self._urls: dict[Key, dict[Key, list[str]]] = {}
        self._service_of_slice: dict[Key, Key] = {}

    @classmethod
    async def watching(
        cls, session: aiohttp.ClientSession, namespaces: Sequence[str] | None, default: str
    ) -> "ClusterCatalog":
        """Returns once every kind has synced, as until then a model could seem not to exist."""
        catalog = cls(connect(namespaces), session, default)
        handlers = {
            names.KIND: catalog.resource_changed,
            "Deployment": catalog.deployment_changed,
            "EndpointSlice": catalog.slice_changed,
        }
        scopes: Sequence[str | None] = namespaces or [None]
        catalog._reflectors = [
            Reflector(kind, at, on) for kind, on in handlers.items() for at in scopes
        ]
        for reflector in catalog._reflectors:
            await reflector.synced.wait()
        return catalog

    def resolve(self, name: object, task: str | None = None) -> Target:
        if task and name is None:
            return self._naming.only_model_for(task)
        target = self._naming.resolve(name)
        # TGI's router drops our header, and takes any `model` for the name of an adapter.
        if (
            isinstance(target.model, ClusterModel)
            and target.model.has_router
            and target.model.adapters
        ):
            message = f"{target.model.id} has adapters behind tgiRouter; use its own Service."
            raise GatewayError(400, message, param="model")
        return target

    def models(self) -> list[Model]:
        return [self._models[key] for key in sorted(self._models)]

    def failing_watches(self) -> int:
        return sum(reflector.is_failing for reflector in self._reflectors)

    def resource_changed(self, key: Key, body: Json | None) -> None:
        child, model = (key[0], names.child_name(key[1])), self._models.get(key)
        if model and (body is None or body["metadata"]["uid"] != model.owner["uid"]):
            self._models.pop(key).update(None, ())
        is_new = key not in self._models
        if body and is_new:
            self._models[key] = ClusterModel(self._kube, self._session, body["metadata"])
        self._groups.pop(child, None)
        if body:
            self._describe(self._models[key], body, is_new)
            if groups := Workload.from_multi_host(body):
                self._groups[child] = groups
        self._refresh(child)

    def deployment_changed(self, key: Key, body: Json | None) -> None:
        self._workloads.pop(key, None)
        if body:
            self._workloads[key] = Workload.read(body)
        self._refresh(key)

    def slice_changed(self, key: Key, body: Json | None) -> None:
        if service := self._service_of_slice.pop(key, None):
            del self._urls[service][key]
            if not self._urls[service]:
                del self._urls[service]
        if body:
            service = key[0], body["metadata"]["labels"].get("kubernetes.io/service-name", "")
            self._service_of_slice[key] = service
            self._urls.setdefault(service, {})[key] = list(_ready_urls(body))
        if service:
            self._refresh(service)

    def _describe(self, model: ClusterModel, body: Json, is_new: bool) -> None:
        listed = body["spec"].get("model", {}).get("adapters", ())
        model.set_key(body["spec"].get("apiKeySecretRef"))
        model.has_router = "tgiRouter" in body["spec"]
        model.task = body.get("status", {}).get("task")
        previous, model.adapters = model.adapters, [a["name"] for a in listed]
        if is_new or model.adapters != previous:
            for clash in self._naming.clashes(model):
                logger.warning(clash)

    def _refresh(self, child: Key) -> None:
        workload = self._groups.get(child) or self._workloads.get(child)
        name = workload and workload.metadata["annotations"][names.OWNER_KEY]
        owner = self._models.get((child[0], name)) if name else None
        if owner and names.child_name(owner.owner["name"]) != child[1]:
            owner = None  # This Deployment is only a copy of the model's.
        if (previous := self._model_of_child.pop(child, None)) and previous is not owner:
            previous.update(None, ())
        if owner:
            self._model_of_child[child] = owner
            slices = self._urls.get(child, {}).values()
            owner.update(workload, sorted({url for urls in slices for url in urls}))


def _ready_urls(body: Json) -> Iterator[str]:
    ports = [port.get("port") for port in body.get("ports") or () if port.get("name") == "http"]
    form = {"IPv4": "http://{}:{}", "IPv6": "http://[{}]:{}"}.get(body["addressType"])
    for endpoint in body.get("endpoints") or ():
        if form and any(ports) and endpoint.get("conditions", {}).get("ready", True):
            yield form.format(endpoint["addresses"][0], ports[0])
