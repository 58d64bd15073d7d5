"""The gateway's /metrics. They are read from the models, so a deleted one leaves no series."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from arriero_gateway.catalog import Catalog

CONTENT_TYPE = "text/plain; version=0.0.4"

_PREFIX = "arriero_gateway"


class Metrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._registry = prometheus.CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        labels = ["model"]
        ended = CounterMetricFamily(f"{_PREFIX}_requests", "Ended", labels=[*labels, "status"])
        retries = CounterMetricFamily(f"{_PREFIX}_retries", "After a lost replica", labels=labels)
        held = GaugeMetricFamily(f"{_PREFIX}_held_requests", "Without a replica", labels=labels)
        up = GaugeMetricFamily(f"{_PREFIX}_replicas", "That take requests", labels=labels)
        for model in self._catalog.models():
            for status, count in model.statuses.items():
                ended.add_metric([model.id, str(status)], count)
            retries.add_metric([model.id], model.retries)
            held.add_metric([model.id], model.held)
            up.add_metric([model.id], len(model.replicas.up))
        yield from (ended, retries, held, up)
        failing = self._catalog.failing_watches()
        yield GaugeMetricFamily(f"{_PREFIX}_failing_watches", "Of the API server", value=failing)
