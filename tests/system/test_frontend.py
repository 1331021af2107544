"""A frontend's process: slow clients, a full queue, several workers, counters, logs and shutting down."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

from tests.fake_engine.fake_engine import expected_text
from tests.servers import HTTP, Paged, Server, free_endpoint, serve
from tests.system.streams import Stream, busiest, check_all, raw_request, start_streams


@pytest.fixture(scope="module")
def small(model):
    flags = "--max-num-seqs", 2, "--max-queued-requests", 2, "--client-timeout", 1, "--max-model-len", 100_000
    with serve(model, *flags, "--log-format", "json", "--link-secret", "hush-hush", fake=True) as server:
        yield server


def test_a_full_queue_gives_429_and_hang_ups_empty_it(small):
    clients = []
    for streamed in True, False, True, False:
        clients.append(raw_request(small, prompt="hold", max_tokens=50_000, stream=streamed))
        small.wait_for(lambda: (now := small.metrics())["running"] + now["waiting"] == len(clients))
    refused = small.post("/generate", prompt="one too many", stream=True)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert small.metrics()["running"] == 2
    for client in clients:
        client.close()
    small.wait_idle()
    assert small.series("paged_requests_total", outcome="cancelled") == [4]
    assert small.series("vllm:request_success_total", finished_reason="abort") == [4]
    assert small.post("/v1/completions", prompt="more than the queue holds", n=8).status_code == 200


@pytest.mark.parametrize(
    "part",
    [
        b"",
        b"POST /generate HTTP/1.1\r\nHo",
        b'POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"pro',
        b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\nGET /li",
    ],
)
def test_half_a_request_is_dropped(small, part):
    with socket.create_connection(("127.0.0.1", small.port), timeout=20) as client:
        client.sendall(part)
        assert small.post("/generate", prompt="others go on", max_tokens=1).status_code == 200
        with suppress(ConnectionResetError):
            while client.recv(4096):  # a timeout here is the failure
                pass


@pytest.mark.slow
def test_a_client_that_never_reads_is_dropped(model):
    flags = "--client-timeout", 0.5, "--max-model-len", 1_000_000, "--max-num-seqs", 8
    with (
        serve(model, *flags, fake=True, env={"FAKE_STEP_SECONDS": "0"}) as server,
        raw_request(server, prompt="deaf", max_tokens=900_000, n=4, logprobs=1, stream=True),
    ):
        check_all(start_streams(server, 2))
        server.wait_for_log("Request cancelled")
        server.wait_idle()


def test_a_stop_string_ends_the_work_and_the_count(small):
    text = expected_text("stop me", 40)
    reply = small.post("/generate", prompt="stop me", max_tokens=50_000, temperature=0, stop=[text[30:]]).json()
    assert (reply["text"], reply["finish_reason"], reply["usage"]["completion_tokens"]) == (text[:30], "stop", 40)
    assert 0 <= reply["timings"]["queued"] <= reply["timings"]["first_token"] and reply["timings"]["per_token"] > 0
    small.wait_idle()


def test_a_clients_request_id_is_kept_if_it_is_one_word(small):
    def reply_to(id):
        return HTTP.post(f"{small.url}/generate", json={"prompt": "Hi", "max_tokens": 1}, headers={"X-Request-Id": id})

    kept = reply_to("Root=1-a_b")
    assert kept.headers["x-request-id"] == kept.json()["request_id"] == "Root=1-a_b"
    assert '"request_id": "Root=1-a_b"' in small.log
    for unusable in "a resumes=9", "x" * 201, "é".encode():
        assert len(reply_to(unusable).headers["x-request-id"]) == 24


def test_logs_carry_the_request_id_and_no_prompt_or_secret(small):
    replies = [small.post("/generate", prompt="my diary" * times, max_tokens=3) for times in (1, 13_000)]
    assert [reply.status_code for reply in replies] == [200, 400]
    records = {record.get("request_id"): record for record in map(json.loads, small.log.splitlines())}
    done, refused = (records[reply.headers["x-request-id"]] for reply in replies)
    assert (done["message"], done["completion_tokens"], refused["message"]) == (
        "Request completed",
        3,
        "Request refused",
    )
    assert "my diary" not in small.log and "hush-hush" not in small.log
    assert not any("hush-hush" in " ".join(child.cmdline()) for child in small.process.children())


@pytest.mark.slow
def test_only_workers_load_torch(tiny):
    with serve(tiny) as server:
        assert server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2
        ).is_success
        processes = [server.process, *server.process.children()]
        with_torch = [process.pid for process in processes if any("libtorch" in m.path for m in process.memory_maps())]
        assert with_torch == [server.ready_workers()[0]["pid"]]


def test_routing_follows_load_and_shared_prefixes(model):
    def looked_up():
        return server.series("paged_prefix_query_tokens_total")

    with Server("serve", model, "--dp", 2, fake=True).wait_ready(2) as server:
        for turn in range(1, 7):
            server.post("/generate", prompt="a long conversation. " * 10 * turn, max_tokens=1)
        assert sorted(looked_up()) == [0, 210 * 21]
        with raw_request(server, prompt="a long conversation. " * 10, n=16, max_tokens=3000):
            server.wait_for(lambda: server.metrics()["running"] == 16)
            assert [worker["running"] for worker in server.ready_workers()] == [8, 8]  # a popular prefix spreads


@pytest.mark.slow
def test_counters_add_up_over_frontend_processes_and_outlive_all_processes(model):
    with serve(model, "--api-server-count", 2, fake=True) as server:
        frontends = [child for child in server.process.children() if "frontend" in child.cmdline()]
        for paused in frontends:  # so that each of the two serves three requests
            paused.suspend()
            server.wait_ready()
            check_all(start_streams(server, 3, max_tokens=10))
            paused.resume()
        frontends[0].kill()
        os.kill(server.wait_ready().ready_workers()[0]["pid"], signal.SIGKILL)
        server.wait_for(lambda: server.log.count("is warm") == 2)
        for _ in range(4):
            assert server.metrics()["requests_served"] == 6
            assert server.series("paged_generated_tokens_total") == [60]
            assert (
                server.series("paged_prompt_tokens_total") == server.series("paged_prefix_query_tokens_total") == [48]
            )
            assert server.series("paged_queue_time_seconds_count") == [6]
            assert server.series("paged_time_to_first_token_seconds_count") == [6]
            assert server.series("paged_time_between_tokens_seconds_bucket", le="120.0") == [54]
        assert server.series("paged_time_between_tokens_seconds_sum")[0] > 0


@pytest.mark.slow
def test_frontends_share_a_worker_and_stop_gracefully(model):
    endpoint = free_endpoint()
    command = "frontend", model, "--workers", endpoint
    with (
        Paged("worker", model, "--bind", endpoint, fake=True) as worker,
        Server(*command, "--shutdown-timeout", 3) as leaving,
        Server(*command) as dying,
    ):
        short, long = start_streams(leaving.wait_ready(), 1, 100) + start_streams(leaving, 1, 4000)
        with raw_request(dying.wait_ready(), prompt="orphan", max_tokens=4000):
            leaving.process.terminate()
            short.check()
            assert long.error == "the server is shutting down"
            assert leaving.wait() == 0
            assert busiest(dying) == worker.process.pid
            dying.kill()
            worker.wait_for_log("A frontend is gone; requests dropped: 1")


def test_a_stream_that_holds_text_back_is_kept_alive(small):
    text = expected_text("held", 400)  # two seconds of it
    stream = Stream(small, prompt="held", max_tokens=400, stop=text + "!").ended()
    assert stream.text() == text and ": waiting" in stream.lines


@pytest.mark.slow
def test_system_one_keeps_only_a_few_waves_of_its_prompts(model):
    choice = {"type": "choice", "criteria": dict.fromkeys(map(str, range(128)))}
    questions = {f"q{i}": choice | {"instructions": f"Which {i}?"} for i in range(30)}
    with serve(model, "--max-model-len", 8000, fake=True, env={"FAKE_STEP_SECONDS": "0.05"}) as server:
        (frontend,), peak = (child for child in server.process.children() if "frontend" in child.cmdline()), 0
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(
                server.post, "/v1/systemone", model="jev-latest", state="x" * 7000, questions=questions
            )
            while wait([reply], 0.05).not_done:
                peak = max(peak, frontend.memory_info().rss)
        assert reply.result().is_success and peak < 220 * 2**20  # all 30 waves would add 215 MB
