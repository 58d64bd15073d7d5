"""OpenTelemetry spans over OTLP. Without an endpoint, the SDK is never imported."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from arriero import __version__

Attributes = dict[str, str | int]


class Tracing:
    def __init__(self, endpoint: str | None = None, service_name: str = "arriero") -> None:
        self._provider = None
        if endpoint:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            resource = Resource.create({"service.name": service_name})
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            exporter = OTLPSpanExporter(endpoint, not endpoint.startswith("https://"), timeout=5)
            self._provider.add_span_processor(BatchSpanProcessor(exporter))

    @contextmanager
    def span(self, name: str, headers: Mapping[str, str]) -> Iterator[Attributes]:
        """Continues the caller's trace. Put "error.type" in the attributes to mark a failure."""
        attributes: Attributes = {}
        if self._provider is None:
            yield attributes
            return

        from opentelemetry import propagate, trace

        tracer = self._provider.get_tracer("arriero", __version__)
        # Exceptions are not recorded, as their text may quote a prompt.
        span = tracer.start_span(name, propagate.extract(headers), trace.SpanKind.SERVER)
        try:
            yield attributes
        finally:
            span.set_attributes(attributes)
            if "error.type" in attributes:
                span.set_status(trace.StatusCode.ERROR)
            span.end()

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()
