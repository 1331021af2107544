"""What a frontend turns away, how it tells of that, and what clients cannot use up."""

import json
import resource
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.servers import HTTP, Paged, Server, free_endpoint
from tests.system.streams import start_streams

SECRET = "my-diary"
LIVE = b"GET /live HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def worker(model):
    endpoint = free_endpoint()
    with Paged("worker", model, "--bind", endpoint, "--max-model-len", 100_000, fake=True):
        yield endpoint


@pytest.fixture(scope="module")
def server(model, worker):
    flags = "--workers", worker, "--log-format", "json", "--allowed-hosts", "frontend,*.corp.example"
    with Server("frontend", model, *flags).wait_ready() as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=20)


def read_to_end(client):
    """Returns all that the server sends before it closes. A timeout here is the failure."""
    received = b""
    with suppress(ConnectionResetError):
        while chunk := client.recv(65536):
            received += chunk
    return received


def refusals(server, reason):
    [count] = server.series("paged_refusals_total", reason=reason)
    return count


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LocalHost.:80", "app.localhost", socket.gethostname()),
        *("0.0.0.0:8000", "10.1.2.3", "[::1]:8000"),
        *("frontend:8000", "llm.corp.example"),
    ],
)
def test_a_keyless_server_answers_under_local_names_addresses_and_listed_names(server, host):
    assert server.get("/metrics", headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["site.example", "localhost.site.example", "127.0.0.1.site.example:80", "notlocalhost", "xcorp.example"]
)
def test_a_keyless_server_refuses_other_names(server, host):
    headers = {"host": host}
    replies = [server.get(path, headers=headers) for path in ("/", "/metrics", "/v1/models")]
    replies.append(HTTP.post(f"{server.url}/generate", json={"prompt": "Hi"}, headers=headers))
    assert all(reply.status_code == 403 and "--allowed-hosts" in reply.text for reply in replies)
    assert server.get("/live", headers=headers).status_code == 200


def chat(**fields):
    return {"json": {"messages": [{"role": "user", "content": SECRET}]} | fields}


def from_a_page(media_type):
    return {"content": json.dumps({"prompt": SECRET}), "headers": {"origin": "null", "content-type": media_type}}


@pytest.mark.parametrize(
    ("path", "options", "status", "facts"),
    [
        ("/generate", {"headers": {"host": SECRET}}, 403, {"reason": "foreign_host"}),
        ("/generate", from_a_page("text/plain; application/json"), 415, {"reason": "cross_site"}),
        ("/generate", from_a_page(""), 415, {"reason": "cross_site"}),
        ("/generate", from_a_page("multipart/form-data"), 415, {"reason": "cross_site"}),
        ("/generate", {"files": {"file": SECRET}}, 400, {"reason": "bad_body"}),
        ("/v1/audio/transcriptions", {"files": {"file": SECRET}}, 404, {"reason": "unknown_path"}),
        (f"/{SECRET}", {}, 404, {"reason": "unknown_path"}),
        ("/v1/models", {}, 405, {"reason": "wrong_method"}),
        ("/v1/embeddings", {}, 400, {"reason": "unsupported_route", "route": "/v1/embeddings"}),
        ("/generate", {"content": SECRET}, 400, {"reason": "bad_body"}),
        ("/generate", {"content": f'{{"{SECRET}": 1e999}}'}, 400, {"reason": "bad_body"}),
        ("/generate", {"content": "{" * 100_001}, 413, {"reason": "body_too_large"}),
        ("/generate", {"headers": {"cookie": SECRET * 9000}}, 431, {"reason": "headers_too_large"}),
        ("/v1/chat/completions", chat(model=SECRET), 404, {"reason": "unknown_model"}),
        ("/v1/chat/completions", chat(logit_bias={SECRET: 1}), 400, {"reason": "bad_field", "field": "logit_bias"}),
        ("/v1/chat/completions", chat(n=0), 400, {"field": "n", "rule": "greater_than_equal"}),
        ("/generate", {"json": {"prompt": SECRET * 13_000}}, 400, {"reason": "prompt_too_long"}),
    ],
)
def test_a_refusal_is_logged_once_with_its_reason_and_counted(server, path, options, status, facts):
    reason = facts.get("reason", "bad_field")
    before = refusals(server, reason)
    reply = HTTP.post(server.url + path, **options)
    assert reply.status_code == status
    records = map(json.loads, server.log.splitlines())
    [record] = [each for each in records if each.get("request_id") == reply.headers["x-request-id"]]
    assert record.items() >= (facts | {"message": "Request refused", "status": status}).items()
    assert refusals(server, reason) == before + 1
    assert SECRET not in server.log


def test_a_request_for_the_model_has_one_outcome_wherever_it_is_refused(server):
    def invalid():
        return server.series("paged_requests_total", outcome="invalid")[0]

    before = invalid()
    for body in {"prompt": None}, {"prompt": [9999]}, {"prompt": "Hi", "structured_outputs": {"regex": "("}}:
        assert server.post("/generate", **body).status_code == 400
    assert server.post("/unknown").status_code == 404
    assert invalid() == before + 3


@pytest.mark.parametrize(
    "request_bytes",
    [
        LIVE + b"a: b\r\n" * 300 + b"\r\n",
        LIVE + b"a: b\r\n" * 2**18,
        LIVE + b"a: " + b"b" * 2**20,
        b"GET /" + b"a" * 2**20,
        b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n" + b"a: b\r\n" * 25_000,
    ],
    ids=["many", "endless", "one long", "a long URL", "trailers"],
)
def test_headers_are_refused_as_soon_as_they_pass_their_bound(server, request_bytes):
    with connect(server) as client:
        client.sendall(request_bytes)
        assert read_to_end(client).startswith(b"HTTP/1.1 431 ")


def test_each_request_of_a_connection_may_have_large_headers(server):
    request = LIVE + b"a: b\r\n" * 200 + b"cookie: " + b"c" * 60_000 + b"\r\n"
    with connect(server) as client:
        client.sendall((request + b"\r\n") * 3 + request + b"connection: close\r\n\r\n")
        assert read_to_end(client).count(b"200 OK") == 4


def test_a_pipeline_is_bounded_and_a_hang_up_ends_its_first_request(server):
    body = b'{"prompt": "Hi", "max_tokens": 90000}'
    long_request = b"POST /generate HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with connect(server) as client:
        client.sendall(long_request + LIVE + b"\r\n")
        server.wait_for(lambda: server.metrics()["running"])
    server.wait_idle()
    with connect(server) as client:
        client.sendall(long_request + (LIVE + b"\r\n") * 33)
        assert read_to_end(client) == b""
    server.wait_idle()


def test_a_stream_that_ends_in_an_error_is_logged_with_its_reason(model):
    endpoint = free_endpoint()
    with (
        Paged("worker", model, "--bind", endpoint, fake=True) as worker,
        Server("frontend", model, "--workers", endpoint, "--resume-timeout", 0) as server,
    ):
        [stream] = start_streams(server.wait_ready(), 1, max_tokens=4000)
        worker.kill()
        assert "no worker" in stream.error
        server.wait_for_log("status=503 reason=unavailable route=/v1/completions")
        assert server.series("paged_requests_total", outcome="unavailable") == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change the limits of a running process")
def test_idle_connections_leave_descriptors_for_a_link_and_room_for_clients(model):
    endpoint = free_endpoint()
    command = "worker", model, "--bind", endpoint
    with ExitStack() as stack:
        first_worker = stack.enter_context(Paged(*command, fake=True))
        server = stack.enter_context(Server("frontend", model, "--workers", endpoint, "--client-timeout", 600))
        server.wait_ready().process.rlimit(resource.RLIMIT_NOFILE, (200, 200))
        [stream] = start_streams(server, 1, max_tokens=400)
        for _ in range(220):
            stack.enter_context(connect(server))
        server.wait_for(lambda: server.process.num_fds() > 110, 30)
        stream.wait_for_more(10)  # by then it would have accepted the rest
        first_worker.process.suspend()
        assert server.process.num_fds() < 150
        first_worker.kill()
        server.wait_for_log("the connection was lost")
        for _ in range(20):  # these would take what the lost link has freed
            stack.enter_context(connect(server))
        stack.enter_context(Paged(*command, fake=True))
        stream.check()
        assert server.get("/live").status_code == 200
        assert refusals(server, "too_many_connections") > 0
        assert "Too many open files" not in server.log


@pytest.mark.tools
def test_half_a_tls_handshake_is_dropped_at_the_client_timeout(model, worker, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -days 1"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), *names.split()], cwd=tmp_path, check=True, capture_output=True)
    flags = "--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem", "--client-timeout", 1
    with Server("frontend", model, "--workers", worker, *flags, cwd=tmp_path) as server:
        server.wait_for_log("Ready at")
        with connect(server) as client:
            client.sendall(b"\x16\x03\x01\x02\x00\x01")  # the start of a ClientHello
            assert read_to_end(client) == b""
        server.wait_for_log("reason=tls_handshake")
        trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        assert httpx.get(f"https://127.0.0.1:{server.port}/live", verify=trust, trust_env=False).status_code == 200
