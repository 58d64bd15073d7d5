"""The operator's and the gateway's few calls to the API server, on plain JSON. They block."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import urllib3
from kubernetes.client.api_client import ApiClient
from kubernetes.client.exceptions import ApiException

from arriero_operator.objects import names
from arriero_operator.objects.names import Json

TIMEOUT_SECONDS = (10, 30)
PAGE_SIZE = 250
_WATCH_SECONDS = 60
_MERGE_PATCH = "application/merge-patch+json"
# Each kind's group, version and plural.
RESOURCES = {
    names.KIND: (names.GROUP, names.VERSION, names.PLURAL),
    "ConfigMap": ("", "v1", "configmaps"),
    "ControllerRevision": ("apps", "v1", "controllerrevisions"),
    "DaemonSet": ("apps", "v1", "daemonsets"),
    "Deployment": ("apps", "v1", "deployments"),
    "EndpointSlice": ("discovery.k8s.io", "v1", "endpointslices"),
    "Event": ("", "v1", "events"),
    "Job": ("batch", "v1", "jobs"),
    "Lease": ("coordination.k8s.io", "v1", "leases"),
    "Namespace": ("", "v1", "namespaces"),
    "LimitRange": ("", "v1", "limitranges"),
    "NetworkPolicy": ("networking.k8s.io", "v1", "networkpolicies"),
    "Node": ("", "v1", "nodes"),
    "PersistentVolumeClaim": ("", "v1", "persistentvolumeclaims"),
    "Pod": ("", "v1", "pods"),
    "PodDisruptionBudget": ("policy", "v1", "poddisruptionbudgets"),
    "ReplicaSet": ("apps", "v1", "replicasets"),
    "ResourceQuota": ("", "v1", "resourcequotas"),
    "Secret": ("", "v1", "secrets"),
    "Service": ("", "v1", "services"),
    "StatefulSet": ("apps", "v1", "statefulsets"),
}


class ApiError(Exception):
    def __init__(self, code: int | None, message: str) -> None:
        super().__init__(message)
        self.code = code  # None if there was no response.

    @property
    def is_refusal(self) -> bool:
        """Whether the server rejected the request itself, so that a retry will not help."""
        # Server-side apply answers a misspelt field with 500.
        return self.code in (400, 403, 422) or "failed to create typed patch" in str(self)


class Kube:
    def __init__(self, client: ApiClient, timeout: tuple[int, int] = TIMEOUT_SECONDS) -> None:
        self._client, self._timeout = client, timeout
        self.may_write: Callable[[], bool] = lambda: True
        """Asked before each write, as a leader's term may end in the middle of a reconcile."""
        self.requests: Counter[str] = Counter()
        """The number of requests made, by HTTP method."""

    def separate(self, timeout: tuple[int, int]) -> "Kube":
        """A client of the same cluster, with its own connections and counts."""
        return Kube(ApiClient(self._client.configuration), timeout)

    def get(self, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return self._request("GET", f"{_path(kind, namespace)}/{name}")
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def pages(
        self, kind: str, namespace: str | None = None, selector: str = "", fields: str = ""
    ) -> Iterator[Json]:
        """Yields the pages of one consistent list."""
        query = {"labelSelector": selector, "fieldSelector": fields, "limit": str(PAGE_SIZE)}
        while True:
            page = self._request("GET", _path(kind, namespace), query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def watch(self, kind: str, namespace: str | None, selector: str, since: str) -> Iterator[Json]:
        """Yields events for a minute, so that a silently dead connection is soon noticed."""
        query = {"labelSelector": selector, "resourceVersion": since, "watch": "true"}
        query |= {"allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        timeout = TIMEOUT_SECONDS[0], _WATCH_SECONDS + 15
        with self._call("GET", _path(kind, namespace), query, timeout=timeout) as response:
            for line in response.response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code"), event["object"].get("message", ""))
                yield event

    def scale(self, kind: str, metadata: Json, replicas: int, manager: str) -> None:
        """Sets the replicas of a Deployment or a ReplicaSet, or an InferenceService's groups.

        If `metadata` has a resourceVersion, this fails with 409 when the object has changed since.
        """
        path = f"{_path(kind, metadata['namespace'])}/{metadata['name']}"
        body: Json = {"metadata": {"resourceVersion": metadata.get("resourceVersion", "")}}
        if kind == names.KIND:
            path, body["status"] = f"{path}/status", {names.WANTED_GROUPS: replicas}
        else:
            path, body["spec"] = f"{path}/scale", {"replicas": replicas}
        self._request("PATCH", path, {"fieldManager": manager}, body, _MERGE_PATCH)

    def create(self, body: Json) -> Json:
        return self._request("POST", _path(body["kind"], body["metadata"]["namespace"]), body=body)

    def apply(
        self,
        body: Json,
        *,
        force: bool,
        subresource: str = "",
        manager: str = names.OPERATOR,
        dry_run: bool = False,
    ) -> Json:
        """Server-side apply. With `force`, our fields are taken back from whoever changed them."""
        metadata = body["metadata"]
        path = f"{_path(body['kind'], metadata['namespace'])}/{metadata['name']}/{subresource}"
        query = {"fieldManager": manager, "force": str(force).lower()}
        if dry_run:
            query["dryRun"] = "All"
        # The server parses this as YAML, which lacks JSON's escapes for surrogate pairs.
        text = json.dumps(body, ensure_ascii=False).encode()
        return self._request("PATCH", path.rstrip("/"), query, text, "application/apply-patch+yaml")

    def overwrite(self, body: Json) -> Json:
        """Sends a JSON merge patch, which unlike an apply replaces whole lists."""
        path = f"{_path(body['kind'], body['metadata']['namespace'])}/{body['metadata']['name']}"
        return self._request("PATCH", path, None, body, _MERGE_PATCH)

    def replace_template(self, body: Json, stale: Iterable[str] = ()) -> Json:
        """Replaces the pod template, even fields others own, and drops `stale` annotations."""
        path = f"{_path(body['kind'], body['metadata']['namespace'])}/{body['metadata']['name']}"
        steps = [
            {"op": "test", "path": "/metadata/uid", "value": body["metadata"]["uid"]},
            {"op": "replace", "path": "/spec/template", "value": body["spec"]["template"]},
        ]
        pointers = (f"/metadata/annotations/{key.replace('/', '~1')}" for key in stale)
        steps += [{"op": "remove", "path": pointer} for pointer in pointers]
        return self._request("PATCH", path, None, steps, "application/json-patch+json")

    def delete(self, kind: str, metadata: Json) -> None:
        """Deletes the object with this uid, and its pods. It is no error if it is already gone."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": metadata["uid"]}}
        try:
            path = f"{_path(kind, metadata['namespace'])}/{metadata['name']}"
            self._request("DELETE", path, body=options)
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Json | list[Json] | bytes | None = None,
        content_type: str = "application/json",
    ) -> Json:
        with self._call(method, path, query, body, content_type) as response:
            return dict(json.loads(response.read()))

    @contextlib.contextmanager
    def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Json | list[Json] | bytes | None = None,
        content_type: str = "application/json",
        timeout: tuple[int, int] | None = None,
    ) -> Iterator[Any]:
        if method != "GET" and not self.may_write():
            raise ApiError(None, "The operator writes nothing until it has renewed its Lease.")
        client: Any = self._client  # Its generic request methods have no annotations.
        request = client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        self.requests[method] += 1
        try:
            response = client.call_api(*request, _request_timeout=timeout or self._timeout)
            if not 200 <= response.status < 300:
                raise ApiError(response.status, _message(response.status, response.read()))
            yield response
        except (urllib3.exceptions.HTTPError, ApiException) as error:
            raise ApiError(None, f"The API server did not answer: {error}") from error


def _path(kind: str, namespace: str | None) -> str:
    group, version, plural = RESOURCES[kind]
    root = f"/apis/{group}/{version}" if group else f"/api/{version}"
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"


def _message(code: int, data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        return f"The API server answered with status {code}."
