"""One reply comes from one version of a model, while workers are replaced by those of another."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.fake_engine.fake_engine import expected_text
from tests.proxy import Proxy
from tests.servers import HTTP, Paged, Server, free_endpoint
from tests.system.cluster import Cluster
from tests.system.streams import Stream, start_streams

ENDLESS = 24_000  # This many tokens outlast any test.
ROOMY = "--max-model-len", 100_000


def fingerprints(stream):
    return {event["system_fingerprint"] for event in stream.events if "error" not in event}


def is_all_from_the_first_version(stream):
    text = stream.text()
    return text == expected_text(stream.body["prompt"], len(text)) and len(fingerprints(stream)) == 1


def test_a_draining_worker_finishes_what_only_it_can_and_takes_nothing_new(cluster, tuned):
    """Some of the stream's choices are still queued in the frontend, and only the new worker's context fits it all."""
    server = cluster.server
    old = cluster.worker(0, "--max-num-seqs", 1, "--max-model-len", 96)
    stream = Stream(server, prompt="old", n=5, max_tokens=200).started()
    old.process.terminate()
    server.wait_for_log("requests that only it can finish: 1")
    newcomer = Stream(server, prompt="new", max_tokens=5)
    cluster.worker(1, model=tuned)
    assert newcomer.ended().text() == expected_text("new", 5, alphabet="A")
    assert [stream.ended().text(index) for index in range(5)] == [expected_text("old", 93)] * 5
    assert len(fingerprints(stream)) == 1
    assert old.wait(10) == 0  # It does not sit out its 25 s.
    assert server.metrics()["resumes"] == 0


def test_a_draining_worker_hands_over_as_soon_as_the_same_weights_are_ready(cluster):
    server = cluster.server
    old = cluster.worker(0, "--shutdown-timeout", 600, *ROOMY)
    (stream,) = start_streams(server, 1, max_tokens=ENDLESS)
    old.process.terminate()
    server.wait_for_log("requests that only it can finish: 1")
    stream.wait_for_more(20)
    assert server.get("/health").status_code == 503
    cluster.worker(1, *ROOMY)
    assert old.wait(10) == 0
    stream.wait_for_more(20)
    assert is_all_from_the_first_version(stream.hang_up())


def test_a_link_that_is_reset_during_a_drain_is_made_again(model):
    endpoint = free_endpoint()
    with (
        Paged("worker", model, "--bind", endpoint, "--shutdown-timeout", 600, *ROOMY, fake=True) as worker,
        Proxy(endpoint) as proxy,
        Server("frontend", model, "--workers", proxy.endpoint, "--resume-timeout", 5).wait_ready() as server,
    ):
        (stream,) = start_streams(server, 1, max_tokens=ENDLESS)
        worker.process.terminate()
        server.wait_for_log("requests that only it can finish: 1")
        proxy.reset()
        server.wait_for(lambda: server.log.count("requests that only it can finish: 1") == 2, 10)
        stream.wait_for_more(20)
        assert server.get("/health").status_code == 503
        assert is_all_from_the_first_version(stream.hang_up())
        assert worker.wait(10) == 0


@pytest.mark.parametrize("ending", ["kill", pytest.param("terminate", marks=pytest.mark.slow)])
def test_with_only_other_weights_left_a_stream_fails_and_a_whole_reply_starts_over(model, tuned, ending):
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        cluster = Cluster(stack, model, "--resume-timeout", 0.5)
        server = cluster.server
        new = cluster.start_worker(1, model=tuned, env={"FAKE_STEP_SECONDS": "0"})
        new.process.suspend()
        old = cluster.worker(0, "--shutdown-timeout", 0.3, env={"FAKE_STEP_SECONDS": "0.02"})
        body = {"prompt": ["x" * 4090, "long"], "max_tokens": 2000, "temperature": 0}  # The first has six tokens.
        whole = threads.submit(server.post, "/v1/completions", **body)
        server.wait_for(lambda: sum(server.series("paged_generated_tokens_total")) > 20)
        (stream,) = start_streams(server, 1, max_tokens=2000)
        new.process.resume()
        server.wait_ready(2)
        getattr(old.process, ending)()

        assert "with the weights that began this reply" in stream.error
        assert is_all_from_the_first_version(stream)
        server.wait_for_log(stream.error)
        reply = whole.result().json()
        texts = [expected_text("x" * 4090, 6, alphabet="A"), expected_text("long", 2000, alphabet="A")]
        assert [choice["text"] for choice in reply["choices"]] == texts
        assert reply["usage"]["completion_tokens"] == 2006
        assert reply["system_fingerprint"] not in fingerprints(stream)


def test_a_chat_that_moves_before_its_first_token_names_only_the_weights_that_answer(cluster, tuned):
    server = cluster.server
    old = cluster.worker(0)
    old.process.suspend()
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0, "stream": True}
    with HTTP.stream("POST", f"{server.url}/v1/chat/completions", json=body) as reply:
        old.process.kill()
        cluster.worker(1, model=tuned)
        chunks = [json.loads(line.removeprefix("data: ")) for line in reply.iter_lines() if "{" in line]
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks).isupper()
    assert len({chunk["system_fingerprint"] for chunk in chunks}) == 1


@pytest.mark.slow
def test_a_frontend_uses_another_version_only_if_it_takes_nothing_that_differs_from_its_own(model, tuned, tmp_path):
    newer = shutil.copytree(tuned, tmp_path / "newer")
    (newer / "chat_template.jinja").write_text("{{ messages[-1].content }}!")
    (newer / "generation_config.json").write_text('{"temperature": 0.6}')
    template = "--chat-template", model / "chat_template.jinja"
    endpoint = free_endpoint()
    with (
        Paged("worker", newer, "--bind", endpoint, fake=True),
        Server("frontend", model, "--workers", endpoint) as plain,
        Server("frontend", model, "--workers", endpoint, *template) as half,
        Server("frontend", model, "--workers", endpoint, *template, "--generation-config", "vllm") as free,
    ):
        for server, difference in (plain, "chat template and sampling defaults"), (half, "sampling defaults"):
            reason = f"differs from ours in its {difference}: start a frontend on that version"
            server.wait_for_log(reason)
            assert reason in server.get("/health").text
            assert server.post("/generate", prompt="Hi").status_code == 503
        assert free.wait_ready().post("/generate", prompt="Hi").status_code == 200
