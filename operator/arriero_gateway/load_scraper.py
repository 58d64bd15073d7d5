"""Reads a model's load from its replicas' own metrics.

These count requests through every gateway pod and through the model's own Service, and omit
requests with a wrong API key.
"""

import asyncio
import re
from typing import NamedTuple

import aiohttp

from arriero_gateway.catalog import Model
from arriero_gateway.scaling import LoadReading

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MAX_BYTES = 1 << 20
# TGI's metric names, which both the runtime and TGI's router export.
_SERIES = re.compile(
    rb"^tgi_(queue_size|batch_current_size|batch_inference_count)(?:{.*})? (\d[\d.e+]{0,24})$", re.M
)
_MAX_LOAD = 1e6


class _Sample(NamedTuple):
    load: float
    steps: float


class LoadScraper:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._steps: dict[str, float] = {}

    async def read(self) -> LoadReading:
        replicas = self._model.replicas
        urls, complete = replicas.up, 0 < len(replicas.up) == len(replicas.urls)
        samples = zip(urls, await asyncio.gather(*map(self._sample, urls)), strict=True)
        responses = {url: sample for url, sample in samples if sample}
        # The step counter reveals a request that started and finished between two scrapes.
        previous = self._steps
        self._steps = {url: sample.steps for url, sample in responses.items()}
        active = any(steps != previous.get(url, 0) for url, steps in self._steps.items())
        load = self._model.held + sum(sample.load for sample in responses.values())
        return LoadReading(load, active, complete and len(responses) == len(urls))

    async def _sample(self, url: str) -> _Sample | None:
        session, text = self._model.replicas.session, b""
        try:
            async with session.get(
                f"{url}/metrics", timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                while len(text) < _MAX_BYTES and (data := await response.content.readany()):
                    text += data
            series = [(name.endswith(b"size"), float(n)) for name, n in _SERIES.findall(text)]
        except (aiohttp.ClientError, OSError, ValueError):
            return None
        load, steps = (sum(n for is_load, n in series if is_load == want) for want in (True, False))
        return _Sample(min(load, _MAX_LOAD), steps) if response.status == 200 else None
