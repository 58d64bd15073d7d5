"""The few calls that the operator makes to the API server, on plain JSON. They block."""

import json
from typing import Any

import urllib3
from kubernetes.client.api_client import ApiClient
from kubernetes.client.exceptions import ApiException

from arriero_operator import names
from arriero_operator.names import Json

TIMEOUT_SECONDS = (10, 30)
_COLLECTIONS = {
    names.KIND: (f"/apis/{names.API_VERSION}", names.PLURAL),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "Event": ("/api/v1", "events"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
    "Pod": ("/api/v1", "pods"),
    "Service": ("/api/v1", "services"),
}


class ApiError(Exception):
    def __init__(self, code: int | None, message: str) -> None:
        super().__init__(message)
        self.code = code  # None when no answer came.

    @property
    def is_refusal(self) -> bool:
        """Whether the server judged the request, so that sending it again will not help."""
        return self.code in (400, 403, 422)


class Kube:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    def get(self, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return self._request("GET", f"{_path(kind, namespace)}/{name}")
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def find(self, kind: str, namespace: str | None = None, selector: str = "") -> list[Json]:
        found = self._request("GET", _path(kind, namespace), {"labelSelector": selector})
        return list(found["items"])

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
        try:
            response = client.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
            data = response.read()
        except (urllib3.exceptions.HTTPError, ApiException) as error:
            raise ApiError(None, f"The API server did not answer: {error}") from error
        if not 200 <= response.status < 300:
            raise ApiError(response.status, _message(response.status, data))
        return dict(json.loads(data))


def _path(kind: str, namespace: str | None) -> str:
    group, plural = _COLLECTIONS[kind]
    return f"{group}/namespaces/{namespace}/{plural}" if namespace else f"{group}/{plural}"


def _message(code: int, data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        return f"The API server answered with status {code}."
