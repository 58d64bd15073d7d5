"""Lists and watches one kind of object on a thread. In an outage, the last known state is kept."""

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


class Reflector:
    def __init__(
        self, kind: str, namespace: str | None, on_change: Callable[[Key, Json | None], None]
    ) -> None:
        """`on_change` is called on the event loop, and with None for a deletion."""
        self.synced = asyncio.Event()
        self.is_failing = False
        self._query = kind, namespace, "" if kind == names.KIND else names.OWNER_KEY
        self._on_change = on_change
        self._keys: set[Key] = set()
        self._kube = Kube(ApiClient())  # A separate client, as a watch occupies its connection.
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._run, name=f"watch-{kind}", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                version = self._list()
                self.is_failing = False
                while True:
                    opened, previous = time.monotonic(), version
                    for event in self._kube.watch(*self._query, version):
                        body = event["object"]
                        version = body["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            self._dispatch(
                                key_of(body), None if event["type"] == "DELETED" else body
                            )
                    # Back off if a proxy keeps closing the watch immediately.
                    early = opened + _RETRY_SECONDS - time.monotonic()
                    if early > 0 and version == previous:
                        raise ConnectionError("the watch ended at once, with no event")
                    time.sleep(max(0, early))
            except Exception as error:  # The thread must survive any error.
                if not (isinstance(error, ApiError) and error.code == _EXPIRED):
                    self.is_failing = True
                    logger.warning("Could not watch %s objects: %s", self._query[0], error)
                time.sleep(_RETRY_SECONDS)

    def _list(self) -> str:
        missing, version = set(self._keys), ""
        for page in self._kube.pages(*self._query):
            version = page["metadata"]["resourceVersion"]
            for body in page["items"]:
                missing.discard(key_of(body))
                self._dispatch(key_of(body), body)
        for key in missing:
            self._dispatch(key, None)
        self._call_on_loop(self.synced.set)
        return version

    def _dispatch(self, key: Key, body: Json | None) -> None:
        (self._keys.add if body else self._keys.discard)(key)
        self._call_on_loop(lambda: self._on_change(key, body))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback)
