"""The gateway's /metrics. Series are built from the catalog, so a deleted model leaves none."""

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
        ended = CounterMetricFamily(
            f"{_PREFIX}_requests", "Finished requests", labels=[*labels, "status"]
        )
        retries = CounterMetricFamily(
            f"{_PREFIX}_retries", "Retries after a replica failed", labels=labels
        )
        held = GaugeMetricFamily(
            f"{_PREFIX}_held_requests", "Requests waiting for a ready replica", labels=labels
        )
        up = GaugeMetricFamily(
            f"{_PREFIX}_replicas", "Replicas that are ready and healthy", labels=labels
        )
        for model in self._catalog.models():
            for status, count in model.statuses.items():
                ended.add_metric([model.id, str(status)], count)
            retries.add_metric([model.id], model.retries)
            held.add_metric([model.id], model.held)
            up.add_metric([model.id], len(model.replicas.up))
        yield from (ended, retries, held, up)
        failing = self._catalog.failing_watches()
        yield GaugeMetricFamily(
            f"{_PREFIX}_failing_watches", "Kubernetes watches that are failing", value=failing
        )
