"""Prometheus metrics, under TGI's names and those that Gateway API's endpoint picker reads."""

from collections.abc import Iterator
from typing import Any, Literal, get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from arriero.engine.engine import Engine
from arriero.engine.request import Finish, Request
from arriero.engine.stats import StepStats
from arriero.errors import GenerationError, OverloadedError, RequestError
from arriero.net.budget import Budget

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [float(f"{0.0001 * 1.5**k:.4g}") for k in range(1, 36)]  # TGI's buckets.

FailureKind = Literal["validation", "overloaded", "template", "generation", "dropped"]


def failure_kind(error: BaseException) -> FailureKind:
    """How a shard call's error is counted."""
    if not isinstance(error, Exception):  # The call was cancelled.
        return "dropped"
    if isinstance(error, OverloadedError):
        return "overloaded"
    invalid = isinstance(error, RequestError) and not isinstance(error, GenerationError)
    return "validation" if invalid else "generation"


def _powers_of_two(limit: int) -> list[float]:
    return [1 << power for power in range((limit - 1).bit_length() + 1)]


class BaseMetrics:
    """Requests and steps, which every model has."""

    def __init__(self, engine_state: Collector, longest_input: int, slots: int) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = prometheus.CollectorRegistry()
        registry.register(engine_state)
        prometheus.ProcessCollector(registry=registry)
        self.budget = Budget(0)
        """The memory budget for requests, which `Server` sets."""
        for name, help_text, value in (
            ("arriero_request_memory_bytes", "Bytes held by requests", lambda: self.budget.used),
            ("arriero_request_memory_limit_bytes", "Budget for requests", lambda: self.budget.size),
        ):
            prometheus.Gauge(name, help_text, registry=registry).set_function(value)
        self._tgi_counters: list[bytes] = []
        counter, histogram = self._counter, self._histogram

        # A request counts once here and once as a success or failure, whatever its sequences.
        self.requests = counter("tgi_request_count", "Requests for the model")
        self._successes = counter("tgi_request_success", "Requests that succeeded")
        self._failures = counter("tgi_request_failure", "Requests that failed", "err")
        for kind in get_args(FailureKind):
            self._failures.labels(kind)

        self.validation = histogram("tgi_request_validation_duration", "Seconds to validate")
        self._duration = histogram("tgi_request_duration", "Seconds in the engine")
        self._queue = histogram("tgi_request_queue_duration", "Seconds until the first step")
        self._inference = histogram("tgi_request_inference_duration", "Seconds after queueing")
        self._input = histogram("tgi_request_input_length", "Prompt tokens", most=longest_input)

        self._by_method: tuple[Any, ...] = (
            counter("tgi_batch_inference_count", "Steps", "method"),
            counter("tgi_batch_inference_success", "Steps that succeeded", "method"),
            histogram("tgi_batch_inference_duration", "Seconds per step", "method"),
            histogram("tgi_batch_forward_duration", "Seconds in the backend", "method"),
        )
        # Looked up once, as this runs between two steps.
        self._prefill = [metric.labels("prefill") for metric in self._by_method]
        self._step_size = histogram("tgi_batch_next_size", "Sequences in a step", most=slots)

    def _counter(self, name: str, help_text: str, *labels: str) -> prometheus.Counter:
        if name.startswith("tgi_"):
            self._tgi_counters.append(name.encode())
        return prometheus.Counter(name, help_text, labels, registry=self.registry)

    def _histogram(
        self, name: str, help_text: str, *labels: str, most: int | None = None
    ) -> prometheus.Histogram:
        """Of seconds, or of counts up to `most`."""
        buckets = _SECONDS if most is None else _powers_of_two(most)
        registry = self.registry
        return prometheus.Histogram(name, help_text, labels, registry=registry, buckets=buckets)

    def count_success(self) -> None:
        self._successes.inc()

    def count_failure(self, kind: FailureKind, requests: int = 1) -> None:
        self._failures.labels(kind).inc(requests)

    def observe_durations(self, queue_seconds: float, inference_seconds: float) -> None:
        self._duration.observe(queue_seconds + inference_seconds)
        self._queue.observe(queue_seconds)
        self._inference.observe(inference_seconds)

    def _count_step(self, method: list[Any], size: int, total: float, forward: float) -> None:
        steps, successes, total_seconds, forward_seconds = method
        steps.inc()
        successes.inc()
        total_seconds.observe(total)
        forward_seconds.observe(forward)
        self._step_size.observe(size)

    def render(self) -> bytes:
        text = prometheus.generate_latest(self.registry)
        # TGI's counters have no suffix, and its dashboards query them so.
        for name in self._tgi_counters:
            text = text.replace(name + b"_total", name)
        return text


class Metrics(BaseMetrics):
    """Those of a model that generates text."""

    def __init__(self, model_name: str, engine: Engine, max_total_tokens: int) -> None:
        most, counter, histogram = max_total_tokens, self._counter, self._histogram
        super().__init__(_EngineCollector(model_name, engine), most, engine.capacity.slots)
        engine.on_step = self._observe_step
        self._cached = counter("arriero_prompt_tokens_cached", "Prompt tokens that were reused")
        self._drafts = counter("arriero_draft_tokens", "Draft tokens proposed")
        self._accepted = counter("arriero_draft_tokens_accepted", "Draft tokens accepted")
        self._per_token = histogram("tgi_request_mean_time_per_token_duration", "Seconds per token")
        self._first = histogram("arriero_time_to_first_token_seconds", "Seconds to first token")
        self._output = histogram("tgi_request_generated_tokens", "Output tokens", most=most)
        self._limit = histogram("tgi_request_max_new_tokens", "Output limit", most=most)
        self._decode = [metric.labels("decode") for metric in self._by_method]

    def observe_sequence(self, request: Request, finish: Finish) -> None:
        self._cached.inc(finish.cached_tokens)
        self.observe_durations(finish.queue_seconds, finish.inference_seconds)
        self._per_token.observe(finish.inference_seconds / max(1, finish.generated_tokens))
        self._first.observe(finish.first_token_seconds)
        self._input.observe(len(request.prompt))
        self._output.observe(finish.generated_tokens)
        self._limit.observe(request.max_new_tokens)

    def _observe_step(self, stats: StepStats) -> None:
        method = self._prefill if stats.prefill else self._decode
        self._count_step(method, stats.sequences, stats.total_seconds, stats.forward_seconds)
        if stats.drafts:
            self._drafts.inc(stats.drafts)
            self._accepted.inc(stats.accepted_drafts)


def load_gauges(
    model_name: str, unit: str, waiting: int, running: int, kv_usage: float
) -> Iterator[Metric]:
    """What the gateway's autoscaler and the endpoint picker read."""
    yield GaugeMetricFamily("tgi_queue_size", f"Waiting {unit}", waiting)
    yield GaugeMetricFamily("tgi_batch_current_size", f"Running {unit}", running)
    for name, help_text, value in (
        ("vllm:num_requests_waiting", f"Waiting {unit}", waiting),
        ("vllm:num_requests_running", f"Running {unit}", running),
        ("vllm:kv_cache_usage_perc", "KV cache usage, from 0 to 1", kv_usage),
    ):
        gauge = GaugeMetricFamily(name, help_text, labels=["model_name"])
        gauge.add_metric([model_name], value)
        yield gauge


class _EngineCollector(Collector):
    """Reads the engine's latest snapshot, so a scrape never waits for a step."""

    def __init__(self, model_name: str, engine: Engine) -> None:
        self._model_name = model_name
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats, capacity = self._engine.stats, self._engine.capacity
        # Requests that arrived during this step are not in the snapshot yet.
        waiting = max(0, self._engine.in_flight - stats.running)
        kv_usage = stats.held_tokens / capacity.total_tokens
        yield from load_gauges(self._model_name, "sequences", waiting, stats.running, kv_usage)
        for name, help_text, value in (
            ("tgi_batch_current_max_tokens", "KV tokens in use", stats.held_tokens),
            ("tgi_batch_max_total_tokens", "KV cache size in tokens", capacity.total_tokens),
            ("arriero_prefix_cache_tokens", "KV tokens kept for reuse", stats.cached_tokens),
            ("arriero_host_cache_tokens", "Evicted KV tokens in host memory", stats.host_tokens),
        ):
            yield GaugeMetricFamily(name, help_text, value)
        yield CounterMetricFamily("arriero_preemptions", "Preempted sequences", stats.preemptions)
        shape = GaugeMetricFamily(
            "vllm:cache_config_info",
            "The KV cache's shape",
            labels=["block_size", "num_gpu_blocks"],
        )
        pages = capacity.total_tokens // capacity.page_tokens
        shape.add_metric([str(capacity.page_tokens), str(pages)], 1)
        yield shape
