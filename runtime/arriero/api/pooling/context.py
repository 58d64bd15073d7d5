"""The state of one HTTP request to an embedder or a reranker."""

import time

from arriero.api.http.base_context import BaseContext, Usage
from arriero.api.pooling.model import PoolingModel
from arriero.engine.pooling.job import Job, Vector
from arriero.model.pooling.config import Encoding


class PoolingContext(BaseContext):
    model: PoolingModel
    tokens = 0
    """Of all inputs, once they have been computed."""
    _inputs = 0

    @property
    def usage(self) -> Usage | None:
        return Usage(self.tokens, inputs=self._inputs) if self.is_complete else None

    @property
    def is_complete(self) -> bool:
        return self._inputs > 0

    async def pool(self, inputs: list[Encoding], priority: int) -> list[Vector]:
        """Runs the model. A disconnect cancels the route, which drops the inputs."""
        job = Job(inputs, priority)
        tokens = job.waiting_tokens
        self._submitted()
        results = await self.model.engine.run(job)
        self.tokens, self._inputs = tokens, len(inputs)
        self.model.metrics.observe_job(job, time.monotonic())
        return results
