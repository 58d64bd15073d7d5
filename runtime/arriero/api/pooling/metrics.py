"""The metrics of an embedder or a reranker. Its load is in requests, as the autoscaler's is."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from arriero.api.metrics import BaseMetrics, load_gauges
from arriero.engine.pooling.core import PoolingStepStats
from arriero.engine.pooling.engine import PoolingEngine
from arriero.engine.pooling.job import Job


class PoolingMetrics(BaseMetrics):
    def __init__(self, model_name: str, engine: PoolingEngine) -> None:
        capacity, collector = engine.capacity, _EngineCollector(model_name, engine)
        super().__init__(collector, capacity.sequence_tokens, capacity.step_inputs)
        engine.on_step = self._observe_step
        self._inputs = self._counter("arriero_pooled_inputs", "Inputs that were computed")
        self._tokens = self._counter("arriero_pooled_tokens", "Tokens that were computed")

    def observe_job(self, job: Job, ended_at: float) -> None:
        started_at = job.started_at or ended_at
        self.observe_durations(started_at - job.submitted_at, ended_at - started_at)
        for each in job.inputs:
            self._input.observe(len(each.tokens))

    def _observe_step(self, stats: PoolingStepStats) -> None:
        self._count_step(self._prefill, stats.inputs, stats.total_seconds, stats.forward_seconds)
        self._inputs.inc(stats.inputs)
        self._tokens.inc(stats.tokens)


class _EngineCollector(Collector):
    def __init__(self, model_name: str, engine: PoolingEngine) -> None:
        self._model_name = model_name
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        running = engine.started
        yield from load_gauges(self._model_name, "requests", engine.in_flight - running, running, 0)
        pending = engine.pending_inputs
        yield GaugeMetricFamily("arriero_pending_inputs", "Inputs with no result yet", pending)
