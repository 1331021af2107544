"""Makes OpenTelemetry traces. Without a `Collector` every span is empty, and the SDK need not be installed.

FastAPI makes the span of the HTTP request, and continues its `traceparent`. No span holds a prompt or a reply.
"""

import os
import threading
from collections.abc import Hashable

from fastapi.telemetry import TelemetryConfig
from opentelemetry import trace

from paged_inference_engine.api import SetupError

# Probes and scrapes get no span. FastAPI's log records are off: they quote exceptions, which may quote a request.
HTTP_SPANS = TelemetryConfig(exclude=lambda scope: scope.get("method") != "POST", operation_spans=False, logs=False)
FLUSH_SECONDS = 2  # shutting down waits this long for a collector

_tracer = trace.get_tracer("paged")


class Collector:
    """Sends spans to a collector, in batches and from a thread. The SDK reads its own OTEL_* variables."""

    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise SetupError("--otlp-traces-endpoint needs paged-serving installed with its [otel] extra") from None
        protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
        if protocol not in ("grpc", "http/protobuf"):
            raise SetupError(f"traces cannot be sent as {protocol}: the OTLP protocol must be grpc or http/protobuf")
        is_plain = not endpoint.startswith("https://")
        exporter = OverGrpc(endpoint, insecure=is_plain) if protocol == "grpc" else OverHttp(endpoint)
        resource = Resource.create({"service.name": os.getenv("OTEL_SERVICE_NAME") or "paged"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(self._provider)

    def close(self) -> None:
        """Sends what is left, unless the collector is down: the SDK would keep trying for longer than we have."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)


class Trace:
    """Holds the spans of one generation: its phases one after another, and beside them a pause for each resume."""

    def __init__(self, request_id: str, *, tenant: str, model: str | None) -> None:
        self._whole = _tracer.start_span("llm_request", attributes={"gen_ai.request.id": request_id})
        if model:
            self._whole.set_attribute("gen_ai.request.model", model)
        if tenant:
            self._whole.set_attribute("paged.tenant", tenant)
        self._phase = self._start("queue")
        self.pauses: dict[Hashable, trace.Span] = {}  # by the choice that has lost its worker

    def enter(self, phase: str) -> None:
        self._phase.end()
        self._phase = self._start(phase)

    def pause(self, choice: Hashable, worker: str, tokens: int) -> None:
        self.carry_on(choice)
        span = self._start("resume")
        self.pauses[choice] = span
        span.set_attributes({"paged.lost_worker": worker, "paged.tokens_kept": tokens})

    def carry_on(self, choice: Hashable) -> None:
        if span := self.pauses.pop(choice, None):
            span.end()

    def end(self, outcome: str, prompt_tokens: int, completion_tokens: int, failed: bool) -> None:
        self._whole.set_attribute("paged.outcome", outcome)
        self._whole.set_attribute("gen_ai.usage.prompt_tokens", prompt_tokens)
        self._whole.set_attribute("gen_ai.usage.completion_tokens", completion_tokens)
        if failed:
            self._whole.set_status(trace.StatusCode.ERROR)
        for span in *self.pauses.values(), self._phase, self._whole:
            span.end()
        self.pauses.clear()

    def _start(self, name: str) -> trace.Span:
        if not self._whole.is_recording():
            return trace.INVALID_SPAN
        return _tracer.start_span(name, trace.set_span_in_context(self._whole))
