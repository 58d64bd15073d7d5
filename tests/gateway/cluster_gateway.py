"""The gateway in this process, with a cluster's catalog that the test fills in."""

import asyncio
import threading

import httpx2
from aiohttp.test_utils import TestServer

from arriero_gateway.app import Gateway
from arriero_gateway.cluster.catalog import ClusterCatalog
from arriero_gateway.replicas import new_session
from arriero_gateway.settings import Settings
from tests.gateway.test_catalog import deploy


def declare(catalog, model_id, adapters=(), task="generate"):
    namespace, name = model_id.split("/")
    spec = {"model": {"adapters": [{"name": each} for each in adapters]}}
    deploy(catalog, namespace, name, "127.0.0.1", spec=spec, status={"task": task})
    return catalog.resolve(model_id).model


class ClusterGateway:
    def __init__(self, **settings):
        self._settings = Settings(**settings)

    def serve(self, model_id, urls, **options):
        """Sets a model's replicas, and returns the model."""

        async def update():
            model = declare(self._catalog, model_id, **options)
            model.replicas.update(urls)
            return model

        return self._call(update())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _start(self):
        self._session = new_session()
        self._catalog = ClusterCatalog(None, self._session, "home")
        gateway = Gateway(self._catalog, self._settings)
        self.buffers, self._server = gateway._buffers, TestServer(gateway.app)
        await self._server.start_server()

    async def _stop(self):
        for model in self._catalog.models():
            model.replicas.update(())
        await self._server.close()
        await self._session.close()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._start())
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{self._server.port}", timeout=60)
        return self

    def __exit__(self, *_):
        self.http.close()
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
