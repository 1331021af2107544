"""A long queue: who waits where, who goes first, and which workers may serve a request."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.fake_engine.fake_engine import expected_text
from tests.servers import Paged, Server, free_endpoint, serve
from tests.system.streams import Stream, busiest, check_all, raw_request, start_streams

ENDLESS = 24_000  # tokens: it outlasts the test, so whatever has to wait for it fails
ROOMY = "--max-model-len", 100_000


@contextmanager
def endless(server, prompts, **fields):
    """One request, once it is all queued or running."""
    total = sum(counts(server)) + prompts
    with raw_request(server, prompt=[f"endless {i}" for i in range(prompts)], max_tokens=ENDLESS, **fields) as client:
        server.wait_for(lambda: sum(counts(server)) == total)
        yield client


def counts(server):
    now = server.metrics()
    return now["running"], now["waiting"]


def test_a_worker_gets_a_few_spares_and_a_new_one_takes_work_at_once(cluster):
    server = cluster.server
    cluster.worker(0, "--max-num-seqs", 16, *ROOMY)
    with endless(server, 100):
        server.wait_for(lambda: cluster.by_worker("paged_waiting_requests") == [4, 0])
        server.wait_for(lambda: server.series("paged_parked_requests") == [80])
        cluster.worker(1, "--max-num-seqs", 128, *ROOMY)
        server.wait_for(lambda: cluster.by_worker("paged_running_requests") == [16, 84])  # the spares too


def test_a_batch_neither_blocks_a_chat_nor_fills_the_queue_against_it(model):
    """Each request may reach either of two frontend processes, so the worker must see to it."""
    flags = "--max-num-seqs", 16, "--max-queued-requests", 50, "--api-server-count", 2, *ROOMY
    with serve(model, *flags, fake=True) as server:
        server.wait_for(lambda: server.log.count("is ready") == 2)
        with endless(server, 1024):
            for _ in range(6):
                Stream(server, prompt="a chat", max_tokens=5).check()
            # A chat that comes before the batch has taken back the last one's place needs nothing to yield.
            (yields,) = server.series("paged_yields_total")
            assert 1 <= yields <= 6 and server.series("paged_resumes_total") == [0]
            others = [server.post("/v1/completions", prompt="a batch", n=50, max_tokens=1) for _ in range(20)]
            assert 429 in [reply.status_code for reply in others]


def test_the_batches_of_two_frontends_get_equal_shares(model):
    endpoint, body = free_endpoint(), {"prompt": ["endless"] * 100, "max_tokens": ENDLESS}
    with ExitStack() as stack:
        stack.enter_context(Paged("worker", model, "--bind", endpoint, "--max-num-seqs", 32, *ROOMY, fake=True))
        first, second = (stack.enter_context(Server("frontend", model, "--workers", endpoint)) for _ in range(2))
        stack.enter_context(raw_request(first.wait_ready(), **body))
        # It hears of that only in a heartbeat. Until then it takes the worker for empty, and would send more spares.
        second.wait_for(lambda: counts(second) == (32, 8))
        stack.enter_context(raw_request(second, **body))
        for server in first, second:  # 16 run, and 8 are spares
            server.wait_for(lambda server=server: server.series("paged_parked_requests") == [76])
        assert first.series("paged_yields_total") == [16] and second.series("paged_yields_total") == [0]


def test_more_batches_than_slots_take_turns_with_a_chat(model):
    with serve(model, "--max-num-seqs", 1, fake=True) as server, ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(raw_request(server, prompt=["batch"] * 1024, max_tokens=2))
        server.wait_for(lambda: server.metrics()["waiting"] > 4096)
        assert server.post("/generate", prompt="a chat", max_tokens=1).status_code == 200
        assert server.metrics()["requests_served"] == 1


def test_requests_start_by_priority_and_then_by_arrival(model):
    priorities = [3, 0, 5, -1, 0, 2, -7, 2]
    with serve(model, "--max-num-seqs", 1, "--log-format", "json", *ROOMY, fake=True) as server:
        with endless(server, 1):
            streams = []
            for priority in priorities:
                streams.append(Stream(server, prompt="wait", max_tokens=20, priority=priority))
                server.wait_for(lambda: server.metrics()["waiting"] == len(streams))
        check_all(streams)
        ids = [stream.response.headers["x-request-id"] for stream in streams]
        ended = [record.get("request_id") for record in map(json.loads, server.log.splitlines())]
        assert [ids.index(id) for id in ended if id in ids] == [6, 3, 1, 4, 5, 7, 0, 2]


@pytest.mark.parametrize("crowd", [[200], [1] * 24], ids=["one batch", "single requests"])
@pytest.mark.slow
def test_interrupted_streams_go_first_after_each_of_two_crashes(cluster, crowd):
    server, flags = cluster.server, ("--max-num-seqs", 8, *ROOMY)
    workers = [cluster.worker(0, *flags)]
    streams = start_streams(server, 2, max_tokens=ENDLESS)
    with ExitStack() as stack:
        for prompts in crowd:
            stack.enter_context(endless(server, prompts, priority=-1))
        for place in 1, 0:
            workers.append(cluster.worker(place, *flags))
            server.wait_for(lambda: counts(server)[0] == 16)
            workers.pop(0).kill()
            for stream in streams:
                stream.wait_for_more(50)
        for stream in streams:
            text = stream.hang_up().text()
            assert text == expected_text(stream.body["prompt"], len(text))


@pytest.mark.slow
def test_a_reply_is_as_long_as_the_largest_worker_allows(cluster):
    server = cluster.server
    large = cluster.worker(0, "--max-model-len", 200)
    cluster.worker(1, "--max-model-len", 64)
    check_all([Stream(server, prompt=f"fits {i}", max_tokens=100) for i in range(6)])
    assert cluster.by_worker("paged_prefix_query_tokens_total")[1] == 0

    open_ended = [Stream(server, prompt=f"grow {i}", max_tokens=1000) for i in range(6)]
    assert [stream.ended().text() for stream in open_ended] == [expected_text(f"grow {i}", 194) for i in range(6)]
    assert cluster.by_worker("paged_prefix_query_tokens_total")[1] > 0  # some started on the small one

    large.kill()
    server.wait_for(lambda: len(server.ready_workers()) == 1)
    meanwhile = Stream(server, prompt="fits", max_tokens=100)
    Stream(server, prompt="a short one passes it", max_tokens=10).check()
    cluster.worker(0, "--max-model-len", 200)
    meanwhile.check()


def test_choices_never_mix_weights_and_a_config_may_differ_harmlessly(cluster, tuned, tmp_path):
    resaved = shutil.copytree(tuned, tmp_path / "resaved")
    (resaved / "config.json").write_text('{"model_type": "llama", "transformers_version": "9.0", "use_cache": false}')
    cluster.worker(0)
    cluster.worker(1, model=resaved)
    seen = {}
    for i in range(6):
        reply = cluster.server.post("/v1/completions", prompt=f"mix {i}", n=4, temperature=0).json()
        (alphabet,) = {"a" if choice["text"].islower() else "A" for choice in reply["choices"]}
        assert seen.setdefault(reply["system_fingerprint"], alphabet) == alphabet
    assert sorted(seen.values()) == ["A", "a"]


@pytest.mark.slow
def test_a_resume_prefers_the_same_weights(model, tuned):
    endpoints = [free_endpoint() for _ in range(3)]
    with ExitStack() as stack:
        server = stack.enter_context(Server("frontend", model, "--workers", ",".join(endpoints)))
        *_, other = (
            stack.enter_context(Paged("worker", weights, "--bind", endpoint, fake=True))
            for weights, endpoint in zip((model, model, tuned), endpoints, strict=True)
        )
        server.wait_ready(3)
        other.process.suspend()  # so that it starts none of the streams, and then is the idle one
        server.wait_for(lambda: len(server.ready_workers()) == 2)
        streams = start_streams(server, 6, max_tokens=1200)
        other.process.resume()
        os.kill(busiest(server.wait_ready(3)), signal.SIGKILL)
        check_all(streams)
        assert server.metrics()["resumes"] == 3


@pytest.mark.slow
def test_a_request_in_waves_is_admitted_and_logged_once(model):
    choice = {"type": "choice", "criteria": dict.fromkeys(map(str, range(128)))}
    body = {
        "model": "jev-latest",
        "state": "x",
        "questions": {f"q{i}": choice | {"instructions": i * "?"} for i in (1, 2)},
    }
    flags = "--max-num-seqs", 4, "--max-queued-requests", 1, *ROOMY
    with serve(model, *flags, fake=True) as server, ThreadPoolExecutor() as threads:
        asked = threads.submit(server.post, "/v1/systemone", **body, priority=-1)
        server.wait_for(lambda: server.metrics()["waiting"])
        with ExitStack() as stack:
            while not asked.done():  # these get in between two waves, and would keep the next one out
                stack.enter_context(raw_request(server, prompt="crowd", n=8, max_tokens=40))
                server.metrics()
        assert asked.result().status_code == 200
        assert server.log.count(asked.result().headers["x-request-id"]) == 1
