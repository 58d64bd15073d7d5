"""Follows one kind of object, on a thread. While the API server is away, what is known stands."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable

from kubernetes.client.api_client import ApiClient

from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.kube.store import key_of
from arriero_operator.objects import names
from arriero_operator.objects.names import Json, Key

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_EXPIRED = 410


class Watch:
    def __init__(
        self, kind: str, namespace: str | None, changed: Callable[[Key, Json | None], None]
    ) -> None:
        """`changed` is called on the event loop, and with None for a deletion."""
        self.listed = asyncio.Event()
        self.is_failing = False
        self._where = kind, namespace, "" if kind == names.KIND else names.OWNER_KEY
        self._changed = changed
        self._keys: set[Key] = set()
        self._kube = Kube(ApiClient())  # Its own, as a watch keeps its connection.
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._run, name=f"watch-{kind}", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                version = self._list()
                self.is_failing = False
                while True:
                    opened, before = time.monotonic(), version
                    for event in self._kube.watch(*self._where, version):
                        body = event["object"]
                        version = body["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            self._tell(key_of(body), None if event["type"] == "DELETED" else body)
                    # A proxy may close a watch at once, and the next one too.
                    early = opened + _RETRY_SECONDS - time.monotonic()
                    if early > 0 and version == before:
                        raise ConnectionError("the watch ended at once, with no event")
                    time.sleep(max(0, early))
            except Exception as error:  # Whatever it was, a watch must not end.
                if not (isinstance(error, ApiError) and error.code == _EXPIRED):
                    self.is_failing = True
                    logger.warning("Could not watch %s objects: %s", self._where[0], error)
                time.sleep(_RETRY_SECONDS)

    def _list(self) -> str:
        missing, version = set(self._keys), ""
        for page in self._kube.pages(*self._where):
            version = page["metadata"]["resourceVersion"]
            for body in page["items"]:
                missing.discard(key_of(body))
                self._tell(key_of(body), body)
        for key in missing:
            self._tell(key, None)
        self._soon(self.listed.set)
        return version

    def _tell(self, key: Key, body: Json | None) -> None:
        (self._keys.add if body else self._keys.discard)(key)
        self._soon(lambda: self._changed(key, body))

    def _soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback)
