"""An InferenceService as the gateway sees it, and the loop that scales it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

import aiohttp
import pydantic

from arriero_gateway.catalog import Model
from arriero_gateway.cluster.api_key import ApiKey
from arriero_gateway.errors import GatewayError
from arriero_gateway.load_scraper import LoadScraper
from arriero_gateway.replicas import Replicas
from arriero_gateway.scaling import ScalingPolicy
from arriero_gateway.settings import NAME
from arriero_operator.api.spec import Autoscaling
from arriero_operator.kube import drift
from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.objects import names
from arriero_operator.objects.names import Json

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1


@dataclass(frozen=True)
class Workload:
    """The object that has a model's replica count: its Deployment, or the InferenceService.

    The autoscaling settings come from the same object, so its resourceVersion makes a write that
    was based on outdated settings fail.
    """

    kind: str
    metadata: Json
    replicas: int
    autoscaling: Autoscaling | None

    @classmethod
    def read(cls, body: Json) -> "Workload":
        metadata, autoscaling = body["metadata"], None
        annotations = metadata.get("annotations", {})
        with contextlib.suppress(KeyError, pydantic.ValidationError):
            autoscaling = Autoscaling.model_validate_json(annotations[names.AUTOSCALING_KEY])
        kept = {key: metadata[key] for key in ("name", "namespace", "resourceVersion")}
        kept["ownerReferences"] = metadata.get("ownerReferences", [])
        kept["annotations"] = {names.OWNER_KEY: annotations.get(names.OWNER_KEY)}
        return cls("Deployment", kept, body["spec"]["replicas"], autoscaling)

    @classmethod
    def from_multi_host(cls, resource: Json) -> "Workload | None":
        """A multi-host model has no Deployment. Its count is in the InferenceService's status."""
        metadata, spec, status = resource["metadata"], resource["spec"], resource.get("status", {})
        if status.get("placement", {}).get("pool", {}).get("hosts", 1) == 1:
            return None
        replicas, autoscaling = spec.get("replicas", 1), None
        with contextlib.suppress(KeyError, pydantic.ValidationError):
            autoscaling = Autoscaling.model_validate(spec["autoscaling"])
            replicas = autoscaling.clamp(status.get(names.WANTED_GROUPS, 1))
        kept = {key: metadata[key] for key in ("name", "namespace", "resourceVersion")}
        kept["annotations"] = {names.OWNER_KEY: metadata["name"]}
        return cls(names.KIND, kept, replicas, autoscaling)


class ClusterModel(Model):
    def __init__(self, kube: Kube, session: aiohttp.ClientSession, metadata: Json) -> None:
        created = int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp())
        super().__init__(f"{metadata['namespace']}/{metadata['name']}", Replicas(session), created)
        self.owner = {key: metadata[key] for key in ("name", "namespace", "uid")}
        self.task: str | None = None
        self.has_router = False
        self._kube = kube
        self._key: ApiKey | None = None
        self._workload: Workload | None = None
        self._autoscaler: asyncio.Task[None] | None = None
        self._wake = asyncio.Event()

    def set_key(self, reference: Json | None) -> None:
        if reference != (self._key and self._key.reference):
            namespace = self.owner["namespace"]
            self._key = ApiKey(self._kube, namespace, reference) if reference else None

    def update(self, workload: Workload | None, urls: Collection[str]) -> None:
        if workload and not drift.is_owned({"metadata": workload.metadata}, self.owner):
            workload = None
        self._workload = workload
        self.replicas.update(urls if workload else ())
        if workload and workload.autoscaling:
            self._autoscaler = self._autoscaler or asyncio.create_task(self._autoscale())
            self._wake_if_at_zero()
        elif self._autoscaler:
            self._autoscaler.cancel()
            self._autoscaler = None

    async def check_key(self, headers: Mapping[str, str]) -> None:
        if self._key:
            await self._key.check(headers)

    def check_replica_expected(self) -> None:
        if self._workload is None:
            raise GatewayError(503, f"{self.id} is not deployed; see its status for the reason.")
        if not (self._workload.replicas or self._workload.autoscaling):
            raise GatewayError(503, f"{self.id} is stopped; set its replicas, or autoscaling.")

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        with super().holding():
            self._wake_if_at_zero()
            yield

    def _wake_if_at_zero(self) -> None:
        if self.held and self._workload and not self._workload.replicas:
            self._wake.set()

    async def _autoscale(self) -> None:
        policy, scraper = ScalingPolicy(), LoadScraper(self)
        while True:
            self._wake.clear()
            try:
                await self._scale(policy, scraper)
            except Exception as error:  # The loop must survive, or the model could stay at zero.
                # After a conflict, the watch is about to deliver the newer object.
                if not (isinstance(error, ApiError) and error.code == 409):
                    logger.warning("Could not scale %s: %s", self.id, error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._wake.wait()

    async def _scale(self, policy: ScalingPolicy, scraper: LoadScraper) -> None:
        reading, workload = await scraper.read(), self._workload
        if not (workload and workload.autoscaling):
            return
        current = workload.replicas
        wanted = policy.decide(time.monotonic(), workload.autoscaling, current, reading)
        if not wanted and self._key and await self._key.blocks_scale_to_zero(bool(current)):
            wanted = 1  # No request could scale it up from zero.
        if wanted != current:
            await asyncio.to_thread(
                self._kube.scale, workload.kind, workload.metadata, wanted, NAME
            )
            logger.info("Scaled %s from %d to %d.", self.id, current, wanted)
