"""Pausing, resuming and resetting the prefix cache, and the logprobs that trainers ask for."""

import math
import os
import signal
from contextlib import ExitStack

import pytest

from tests.servers import Paged, Server, free_endpoint, serve
from tests.system.streams import Stream, check_all

KEY = "sesame"
SHORT = {"prompt": "Hi", "max_tokens": 3}


def is_paused(server):
    return server.get("/is_paused").json()["is_paused"]


def generated(server):
    return server.metrics()["generated_tokens"]


def wait_for_heartbeats(server, stream):
    """Waits for two more of the comments that a silent stream gets about every second."""

    def comments():
        return sum(line.startswith(":") for line in stream.lines)

    wanted = comments() + 2
    server.wait_for(lambda: comments() >= wanted)


def test_with_no_admin_key_the_routes_say_how_to_turn_them_on(model):
    with Server("frontend", model, "--workers", free_endpoint()) as server:
        server.wait_for(lambda: server.get("/live").is_success)
        for path in "/pause", "/resume", "/reset_prefix_cache":
            reply = server.post(path, "any key")
            assert reply.status_code == 403 and "--admin-key" in reply.json()["error"]["message"]
        assert server.series("paged_refusals_total", reason="not_admin") == [3]


@pytest.mark.slow
def test_a_pause_holds_every_frontend_s_requests_through_restarts_and_fails_none(model):
    endpoints = [free_endpoint(), free_endpoint()]
    with ExitStack() as stack:

        def start_worker(place):
            return stack.enter_context(Paged("worker", model, "--bind", endpoints[place], fake=True))

        def start_frontend():
            return stack.enter_context(Server("frontend", model, "--workers", ",".join(endpoints), "--admin-key", KEY))

        first, second = start_frontend(), start_frontend()
        first.wait_for(lambda: first.get("/live").is_success)
        assert first.post("/pause", KEY).status_code == 503 and not is_paused(first)
        workers = [start_worker(0), start_worker(1)]
        first.wait_ready(2)
        second.wait_ready(2)
        assert first.post("/pause").status_code == first.post("/pause", "wrong").status_code == 403
        assert first.post("/pause?mode=abort", KEY).status_code == 400 and not is_paused(first)

        streams = [Stream(second, prompt=f"open {i}", max_tokens=400).started() for i in range(4)]
        assert first.post("/pause", KEY).json() == {"status": "paused"}
        second.wait_for(lambda: is_paused(second))
        at_pause = generated(second)
        streams.append(Stream(second, **SHORT))
        wait_for_heartbeats(second, streams[-1])
        assert generated(second) == at_pause and second.get("/health").is_success

        # Only the second frontend is left to remember the pause.
        for process in *workers, first:
            process.kill()
        replacement = start_worker(0)
        second.wait_for(lambda: [worker["pid"] for worker in second.ready_workers()] == [replacement.process.pid])
        third = start_frontend().wait_ready()
        wait_for_heartbeats(second, streams[-1])
        assert is_paused(third) and generated(second) == at_pause

        assert third.post("/resume", KEY).json() == {"status": "resumed"}
        check_all(streams)
        assert not is_paused(second)


@pytest.mark.slow
def test_a_paused_request_neither_times_out_nor_takes_the_blame_when_workers_die(model):
    """Outside a pause, the first restart would outlast its patience, and the fifth death would fail it."""
    with serve(model, "--admin-key", KEY, "--resume-timeout", 0.1, fake=True) as server:

        def ready_pids():
            return {worker["pid"] for worker in server.ready_workers()}

        assert server.post("/pause", KEY).is_success
        stream = Stream(server, **SHORT)
        killed = set()
        for _ in range(5):
            server.wait_for(lambda: server.series("paged_waiting_requests") == [1], seconds=20)
            [pid] = ready_pids()
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
            server.wait_for(lambda: ready_pids() - killed)
        assert server.post("/resume", KEY).is_success
        stream.check()


@pytest.fixture(scope="module")
def real(tiny):
    flags = "--device", "cpu", "--dtype", "float32", "--api-server-count", 2, "--max-logprobs", -1
    with serve(tiny, *flags, "--admin-key", KEY) as server:
        server.wait_for(lambda: server.log.count("is ready") == 2)
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "is_reset"),
    [("/reset_prefix_cache", True), ("/pause", True), ("/pause?mode=keep", False), ("/pause?clear_cache=false", False)],
)
def test_after_a_reset_nothing_older_is_found_and_the_cache_fills_again(real, path, is_reset):
    def cached():
        reply = real.post("/v1/completions", prompt=[7] * 40, max_tokens=1)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    assert real.post(path, KEY).is_success and real.post("/resume", KEY).is_success
    assert [cached(), cached()] == [0 if is_reset else 32, 32]


@pytest.mark.slow
def test_a_pause_in_the_middle_of_a_real_reply_does_not_change_it(real):
    body = {"prompt": [5, 6, 7], "max_tokens": 100, "ignore_eos": True, "return_token_ids": True}
    whole = real.post("/v1/completions", temperature=0, **body).json()["choices"][0]["token_ids"]
    real.post("/pause", KEY)
    stream = Stream(real, **body)
    real.wait_for(lambda: real.metrics()["waiting"])
    for path in ["/resume", "/pause"] * 3 + ["/resume"]:
        assert real.post(path, KEY).is_success
    assert [token for piece in stream.ended().pieces() for token in piece["token_ids"]] == whole


@pytest.mark.slow
def test_a_whole_distribution_can_be_asked_for(real):
    fields = {"logprobs": 1024, "echo": True, "return_tokens_as_token_ids": True}
    reply = real.post("/v1/completions", prompt=list(range(100)), max_tokens=2, ignore_eos=True, **fields)
    _, *positions = reply.json()["choices"][0]["logprobs"]["top_logprobs"]
    assert len(positions) == 101
    for top in positions:
        assert top.keys() == {f"token_id:{id}" for id in range(300)}
        assert sum(map(math.exp, top.values())) == pytest.approx(1, abs=1e-4)
