"""Reads a model's load from its replicas' own metrics.

Those cover every gateway's requests and the model's own Service, and none that lacked the key.
"""

import asyncio
import re
from typing import NamedTuple

import aiohttp

from arriero_gateway.catalog import Model
from arriero_gateway.scaling import Reading

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MAX_BYTES = 1 << 20
# TGI's names, which its router has too.
_SERIES = re.compile(
    rb"^tgi_(queue_size|batch_current_size|batch_inference_count)(?:{.*})? (\d[\d.e+]{0,24})$", re.M
)
_MAX_LOAD = 1e6


class _Sample(NamedTuple):
    load: float
    steps: float


class Meter:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._steps: dict[str, float] = {}

    async def read(self) -> Reading:
        replicas = self._model.replicas
        urls, complete = replicas.up, 0 < len(replicas.up) == len(replicas.urls)
        samples = zip(urls, await asyncio.gather(*map(self._sample, urls)), strict=True)
        answers = {url: sample for url, sample in samples if sample}
        # A short request may come and go between two readings, but it leaves its steps.
        before, self._steps = self._steps, {url: sample.steps for url, sample in answers.items()}
        active = any(steps != before.get(url, 0) for url, steps in self._steps.items())
        load = self._model.held + sum(sample.load for sample in answers.values())
        return Reading(load, active, complete and len(answers) == len(urls))

    async def _sample(self, url: str) -> _Sample | None:
        session, text = self._model.replicas.session, b""
        try:
            async with session.get(
                f"{url}/metrics", timeout=_TIMEOUT, allow_redirects=False
            ) as got:
                while len(text) < _MAX_BYTES and (data := await got.content.readany()):
                    text += data
            series = [(name.endswith(b"size"), float(n)) for name, n in _SERIES.findall(text)]
        except (aiohttp.ClientError, OSError, ValueError):
            return None
        load, steps = (sum(n for is_load, n in series if is_load == want) for want in (True, False))
        return _Sample(min(load, _MAX_LOAD), steps) if got.status == 200 else None
