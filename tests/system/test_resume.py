"""Lost workers, lost links and poison, on the fake engine, whose every token depends on all that a resume carries."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fake_engine.fake_engine import SEEDS, expected_text
from tests.load import chaos
from tests.proxy import Proxy
from tests.servers import Paged, Server, free_endpoint, serve
from tests.system.streams import Stream, busiest, check_all, start_streams


@pytest.fixture(scope="module")
def linked(model):
    """A frontend and a worker, with a proxy between them."""
    endpoint = free_endpoint()
    with (
        Paged("worker", model, "--bind", endpoint, fake=True) as worker,
        Proxy(endpoint) as proxy,
        Server("frontend", model, "--workers", proxy.endpoint).wait_ready() as server,
    ):
        yield server, proxy, worker


def reset(server, proxy):
    """Once all is running again after the last time."""
    resumes = server.wait_for(lambda: (now := server.metrics())["running"] and now)["resumes"]
    proxy.reset()
    server.wait_for(lambda: server.metrics()["resumes"] > resumes)


def test_a_seed_that_the_client_left_open_is_kept(linked):
    server, proxy, _ = linked
    streams = [Stream(server, prompt="dice", max_tokens=150, temperature=1) for _ in range(12)]
    for stream in streams:
        stream.started()
    reset(server, proxy)
    texts = {stream.ended().text() for stream in streams}
    assert len(texts) > 1
    assert texts <= {expected_text("dice", 150, seed) for seed in range(SEEDS)}


def test_scoring_a_prompt_carries_on_from_where_it_was(linked):
    server, proxy, _ = linked
    with ThreadPoolExecutor() as threads:
        scored = {"echo": True, "logprobs": 0, "prompt_logprobs": 0}
        reply = threads.submit(server.post, "/v1/completions", prompt="x" * 4000, max_tokens=3, **scored)
        reset(server, proxy)
    scores = reply.result().json()["choices"][0]["logprobs"]["token_logprobs"]
    assert scores == [None, *range(-1, -4003, -1)]  # the fake engine's logprob is minus the position
    by_id = reply.result().json()["choices"][0]["prompt_logprobs"]
    assert [entry[str(ord("x"))]["logprob"] for entry in by_id[1:]] == scores[1:4000]


@pytest.mark.slow
def test_a_long_step_is_not_taken_for_a_death(linked):
    server, _, _ = linked
    resumes = server.metrics()["resumes"]
    Stream(server, prompt="slow step", max_tokens=5).check()
    assert server.metrics()["resumes"] == resumes


@pytest.mark.slow
def test_both_sides_notice_a_silent_network(linked):
    server, proxy, worker = linked
    streams = start_streams(server, 3, max_tokens=1200)
    proxy.blocked = True
    server.wait_for(lambda: server.get("/health").status_code == 503)
    assert server.get("/live").status_code == 200
    worker.wait_for_log("A frontend is gone; requests dropped: 3")
    proxy.blocked = False
    proxy.reset()
    check_all(streams)
    server.wait_idle()


@pytest.mark.slow
def test_requests_wait_for_a_worker_only_so_long(model):
    endpoint = free_endpoint()
    with Server("frontend", model, "--workers", endpoint, "--resume-timeout", 1.6) as server:
        early = server.wait_for(lambda: server.post("/generate", prompt="too early"))
        assert (early.status_code, early.headers["retry-after"]) == (503, "1")
        assert "no worker is ready" in server.get("/health").json()["error"]["message"]

        with Paged("worker", model, "--bind", endpoint, fake=True):
            (stream,) = start_streams(server.wait_ready(), 1, max_tokens=4000)
        server.wait_for(lambda: not server.ready_workers())
        structured = Stream(server, prompt="too late", structured_outputs={"regex": "a+"})
        late = server.post("/generate", prompt="too late")
        assert (late.status_code, late.headers["retry-after"]) == (503, "1")
        for waiting in stream, structured:
            assert waiting.error == "no worker became ready within 1.6 s"
            assert ": waiting" in waiting.lines
        assert stream.text() == expected_text("prompt 0", len(stream.text()))
        assert server.metrics()["workers"][0]["state"] == "down"
        assert server.series("paged_requests_total", outcome="unavailable") == [4]  # The early one counts too.


@pytest.mark.slow
def test_a_rolling_restart_fails_nothing(model):
    endpoints = free_endpoint(), free_endpoint()
    with (
        Paged("worker", model, "--bind", endpoints[0], fake=True) as first,
        Paged("worker", model, "--bind", endpoints[1], fake=True) as second,
        Server("frontend", model, "--workers", ",".join(endpoints), "--resume-timeout", 0).wait_ready(2) as server,
    ):
        streams = start_streams(server, 4, max_tokens=600)
        first.process.terminate()
        assert first.wait() == 0
        with Paged("worker", model, "--bind", endpoints[0], fake=True):
            server.wait_for(lambda: server.log.count("is ready") == 3)
            streams += start_streams(server, 4)
            second.process.terminate()
            assert second.wait() == 0
            check_all(streams)
        assert server.log.count("is gone (it is draining)") == 2 and "secret" not in server.log


@pytest.mark.slow
def test_a_stream_waits_for_a_worker_that_it_fits(model):
    large, small = free_endpoint(), free_endpoint()
    with (
        Paged("worker", model, "--bind", large, fake=True) as first,
        Paged("worker", model, "--bind", small, "--max-model-len", 64, fake=True),
        Server("frontend", model, "--workers", f"{large},{small}").wait_ready(2) as server,
    ):
        stream = Stream(server, prompt="x" * 100, max_tokens=300).started()
        first.kill()
        server.wait_for(lambda: server.series("paged_parked_requests") == [1])
        with Paged("worker", model, "--bind", large, fake=True):
            stream.check()


@pytest.mark.slow
def test_a_lone_worker_is_replaced_when_frozen_and_while_the_server_stops(model):
    with serve(model, "--step-timeout", 1, fake=True) as server:
        (stream,) = start_streams(server, 1, max_tokens=600)
        frozen = server.wait_for(lambda: server.metrics()["running"] and busiest(server))
        os.kill(frozen, signal.SIGSTOP)
        server.wait_for_log("worker 0 was frozen for 1 s")
        second = server.wait_for(lambda: [w["pid"] for w in server.ready_workers() if w["pid"] != frozen])[0]
        server.process.terminate()
        server.wait_for(lambda: all(each.laddr.port != server.port for each in server.process.net_connections()))
        os.kill(second, signal.SIGKILL)
        stream.check()
        assert server.wait() == 0


@pytest.mark.slow
def test_poison_fails_alone(model):
    """Its mates, running and queued, come from two frontend processes, so only the worker can keep it apart."""
    with serve(model, "--max-num-seqs", 4, "--api-server-count", 2, fake=True) as server:
        server.wait_for(lambda: server.log.count("is ready") == 2)
        running = start_streams(server, 3, max_tokens=300)
        poison = Stream(server, prompt="crash now", max_tokens=5, stream=False)
        server.wait_for_log("restarting")
        queued = [Stream(server, prompt=f"queued {i}", max_tokens=20) for i in range(8)]
        assert "this request crashed 3 workers while running alone" in poison.ended().lines[0]
        assert (poison.response.status_code, poison.response.headers["x-should-retry"]) == (500, "false")
        check_all(running + queued)
        server.wait_idle()
        delays = [line.rpartition(" in ")[2] for line in server.log.splitlines() if "restarting" in line]
        assert delays[:5] == ["0 s", "0.25 s", "0.5 s", "1 s", "2 s"]
        assert server.series("paged_requests_total", outcome="failed") == [1]


@pytest.mark.slow
def test_a_request_that_keeps_gaining_tokens_outlives_any_number_of_crashes(model):
    with Server("serve", model, "--dp", 3, fake=True).wait_ready(3) as server:
        (stream,) = start_streams(server, 1, max_tokens=600)
        for _ in range(6):
            worker = server.wait_for(lambda: next((w for w in server.ready_workers() if w["running"]), None))
            os.kill(busiest(server), signal.SIGKILL)
            server.wait_for(lambda dead=worker["pid"]: dead not in [w["pid"] for w in server.ready_workers()])
        stream.check()


def test_a_short_chaos_run():
    report = chaos.run(requests=300, faults=8, clients=300, largest_batch=128, seed=1)
    assert report["right"] >= 300 and report["resumes"] > 0
    assert chaos.problems(report) == [], report
