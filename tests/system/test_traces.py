"""A collector on loopback receives real OTLP, in both of its protocols."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.fake_engine.fake_engine import expected_text
from tests.servers import HTTP, free_port, serve

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
HEADERS = {"traceparent": f"00-{TRACE}-{CALLER}-01", "X-Request-Id": "order-17"}


@contextmanager
def over_grpc(received):
    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}", {}
    finally:
        server.stop(0).wait()


@contextmanager
def over_http(received):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            protocol = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", protocol
        finally:
            server.shutdown()


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.mark.slow
@pytest.mark.parametrize("collector", [over_grpc, over_http])
def test_a_trace_spans_a_workers_death(model, collector):
    received, body = [], {"prompt": "private words", "max_tokens": 300, "temperature": 0}
    with (
        collector(received) as (endpoint, env),
        serve(model, "--otlp-traces-endpoint", endpoint, fake=True, env=env) as server,
        ThreadPoolExecutor() as pool,
    ):
        [worker] = server.ready_workers()
        reply = pool.submit(HTTP.post, f"{server.url}/generate", json=body, headers=HEADERS)
        server.wait_for(lambda: server.metrics()["generated_tokens"])
        os.kill(worker["pid"], signal.SIGKILL)
        assert reply.result().json()["text"] == expected_text("private words", 300)
        server.process.terminate()  # which sends what is left
        assert server.wait() == 0 and "Traceback" not in server.log

    batches = [scope.spans for export in received for each in export.resource_spans for scope in each.scope_spans]
    spans = sorted((span for batch in batches for span in batch), key=lambda span: span.start_time_unix_nano)
    assert [span.name for span in spans] == ["POST /generate", "llm_request", "queue", "prefill", "decode", "resume"]
    http, request, queue, prefill, decode, resume = spans
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert (http.parent_span_id.hex(), request.parent_span_id) == (CALLER, http.span_id)
    assert {span.parent_span_id for span in (queue, prefill, decode, resume)} == {request.span_id}
    assert queue.end_time_unix_nano <= prefill.start_time_unix_nano < prefill.end_time_unix_nano
    assert decode.start_time_unix_nano < resume.start_time_unix_nano < resume.end_time_unix_nano
    assert resume.end_time_unix_nano < decode.end_time_unix_nano
    assert attributes(resume)["paged.lost_worker"] == worker["endpoint"]
    assert 0 < attributes(resume)["paged.tokens_kept"] < 300
    assert attributes(request) == {
        "gen_ai.request.id": "order-17",
        "gen_ai.usage.prompt_tokens": 13,
        "gen_ai.usage.completion_tokens": 300,
        "paged.outcome": "completed",
    }
    assert "private" not in str(received)


@pytest.mark.slow
def test_a_trace_names_the_tenant_and_not_its_key(model, tmp_path):
    received = []
    tenants = tmp_path / "tenants.yaml"
    tenants.write_text("- {name: search, keys: [sesame]}")
    with (
        over_http(received) as (endpoint, env),
        serve(model, "--otlp-traces-endpoint", endpoint, "--tenants", tenants, fake=True, env=env) as server,
    ):
        assert server.post("/generate", key="sesame", prompt="Hi", max_tokens=3).is_success
        server.process.terminate()
        assert server.wait() == 0
    batches = [scope.spans for export in received for each in export.resource_spans for scope in each.scope_spans]
    [request] = (span for batch in batches for span in batch if span.name == "llm_request")
    assert attributes(request)["paged.tenant"] == "search" and "sesame" not in str(received)


@pytest.mark.slow
def test_a_collector_that_is_down_holds_up_nothing(model):
    with serve(model, "--otlp-traces-endpoint", f"grpc://127.0.0.1:{free_port()}", fake=True) as server:
        assert server.post("/generate", prompt="Hi", max_tokens=3).is_success
        server.process.terminate()
        assert server.wait(15) == 0 and "Traceback" not in server.log
