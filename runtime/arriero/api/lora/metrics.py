"""The gauge by which Gateway API's endpoint picker finds the replicas that run an adapter."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from arriero.api.lora.residents import Residents
from arriero.planning.adapters import MAX_ADAPTERS


class AdapterCollector(Collector):
    def __init__(self, residents: Residents) -> None:
        self._residents = residents

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily(
            "vllm:lora_requests_info",
            "The adapters that have requests. The value is a timestamp",
            labels=["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
        )
        names = self._residents.names
        lists = [
            ",".join(sorted({names[id] for id in ids}))
            for ids in self._residents.engine.adapters_in_use()
        ]
        gauge.add_metric([str(MAX_ADAPTERS), *lists], time.time())
        yield gauge
