"""The few calls that the operator makes to the API server, on plain JSON. They block."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import urllib3
from kubernetes.client.api_client import ApiClient
from kubernetes.client.exceptions import ApiException

from arriero_operator import names
from arriero_operator.names import Json

TIMEOUT_SECONDS = (10, 30)
PAGE_SIZE = 250
# Each kind's group, version and plural.
RESOURCES = {
    names.KIND: (names.GROUP, names.VERSION, names.PLURAL),
    "Deployment": ("apps", "v1", "deployments"),
    "Event": ("", "v1", "events"),
    "Job": ("batch", "v1", "jobs"),
    "Node": ("", "v1", "nodes"),
    "PersistentVolumeClaim": ("", "v1", "persistentvolumeclaims"),
    "Pod": ("", "v1", "pods"),
    "PodDisruptionBudget": ("policy", "v1", "poddisruptionbudgets"),
    "Service": ("", "v1", "services"),
}


class ApiError(Exception):
    def __init__(self, code: int | None, message: str) -> None:
        super().__init__(message)
        self.code = code  # None when no answer came.

    @property
    def is_refusal(self) -> bool:
        """Whether the server judged the request, so that sending it again will not help."""
        # Server-side apply answers a misspelt field with 500.
        return self.code in (400, 403, 422) or "failed to create typed patch" in str(self)


class Kube:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self.requests: Counter[str] = Counter()
        """By method."""

    def get(self, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return self._request("GET", f"{_path(kind, namespace)}/{name}")
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def pages(self, kind: str, namespace: str | None = None, selector: str = "") -> Iterator[Json]:
        """Of one consistent list."""
        query = {"labelSelector": selector, "limit": str(PAGE_SIZE)}
        while True:
            page = self._request("GET", _path(kind, namespace), query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def create(self, body: Json) -> Json:
        return self._request("POST", _path(body["kind"], body["metadata"]["namespace"]), body=body)

    def apply(self, body: Json, *, force: bool, subresource: str = "") -> Json:
        """Server-side apply. With `force`, our fields are taken back from whoever changed them."""
        metadata = body["metadata"]
        path = f"{_path(body['kind'], metadata['namespace'])}/{metadata['name']}/{subresource}"
        query = {"fieldManager": names.OPERATOR, "force": str(force).lower()}
        # The server parses this as YAML, which lacks JSON's escapes for surrogate pairs.
        text = json.dumps(body, ensure_ascii=False).encode()
        return self._request("PATCH", path.rstrip("/"), query, text, "application/apply-patch+yaml")

    def overwrite(self, body: Json) -> Json:
        """A merge patch, which replaces lists whole."""
        path = f"{_path(body['kind'], body['metadata']['namespace'])}/{body['metadata']['name']}"
        return self._request("PATCH", path, None, body, "application/merge-patch+json")

    def delete(self, kind: str, metadata: Json) -> None:
        """That very object, with its pods. One that is gone already is no error."""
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
        body: Json | bytes | None = None,
        content_type: str = "application/json",
    ) -> Json:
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
            response = client.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
            data = response.read()
        except (urllib3.exceptions.HTTPError, ApiException) as error:
            raise ApiError(None, f"The API server did not answer: {error}") from error
        if not 200 <= response.status < 300:
            raise ApiError(response.status, _message(response.status, data))
        return dict(json.loads(data))


def _path(kind: str, namespace: str | None) -> str:
    group, version, plural = RESOURCES[kind]
    root = f"/apis/{group}/{version}" if group else f"/api/{version}"
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"


def _message(code: int, data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        return f"The API server answered with status {code}."
