"""Several models on one port. On the fake engine, each answers in an alphabet of its own."""

import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests.clef import tiny_clef
from tests.fake_engine.fake_engine import expected_text, summary
from tests.paged.batches import request, text_of, whole_lines
from tests.retrievers import fake_model
from tests.servers import HTTP, Paged, Server, bearer, byte_model, free_endpoint
from tests.system.streams import Stream
from tests.system.test_adapters import fake_adapter

CONFIG = """
models:
  - vectors
  - model: lower
    served-model-name: [small, alias]
    max-model-len: 100
  - model: upper
    served-model-name: large
    lora-modules: signs=signs
    max-logprobs: 50
    return-tokens-as-token-ids: true
"""
TENANTS = "[{name: all, keys: [key], admin: true}, {name: some, keys: [some-key], models: [large]}]"
HELLO = {"prompt": "Hi", "max_tokens": 5, "temperature": 0}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    fake_model(folder / "vectors", "Pooling")
    byte_model(folder / "lower")
    byte_model(folder / "upper", alphabet="A")
    fake_adapter(folder / "signs", "!")
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "tenants.yaml").write_text(TENANTS)
    return folder


def serve_all(folder, *flags):
    flags = "--config", "config.yaml", "--tenants", "tenants.yaml", *flags
    return Server("serve", *flags, fake=True, cwd=folder).wait_ready(3)


@pytest.fixture(scope="module")
def server(folder):
    with serve_all(folder) as server:
        yield server


def error_of(reply):
    return reply.status_code, reply.json()["error"]["message"]


def test_each_is_listed_with_its_own_settings(server):
    listed = server.get("/v1/models", headers=bearer("key")).json()["data"]
    assert [(each["id"], each["parent"], each["routes"][0]) for each in listed] == [
        ("vectors", None, "/v1/embeddings"),
        ("small", None, "/generate"),
        ("alias", None, "/generate"),
        ("large", None, "/generate"),
        ("signs", "large", "/generate"),
    ]
    assert [each["max_model_len"] for each in listed[1:]] == [100, 100, 4096, 4096]
    assert server.post("/tokenize", "key", model="small", prompt="Hi").json()["max_model_len"] == 100
    assert server.get("/tokenizer_info?model=small", headers=bearer("key")).json()["chat_template"]


def test_model_chooses_and_without_it_the_first_that_can_answers(server):
    def answer(key, model):
        reply = server.post("/v1/completions", key, model=model, **HELLO).json()
        return reply["model"], reply["choices"][0]["text"]

    lower, upper, signs = (expected_text("Hi", 5, alphabet=first) for first in "aA!")
    assert answer("key", None) == answer("key", "alias") == ("small", lower)
    assert answer("some-key", None) == answer("key", "large") == ("large", upper)
    assert answer("key", "signs") == ("signs", signs)
    assert server.post("/v1/embeddings", "key", input="Hi").json()["data"][0]["embedding"] == summary(b"Hi")
    assert server.post("/rerank", "key", query="a", documents=["b"]).json()["model"] == "vectors"


def test_logprobs_may_name_tokens_by_id_and_have_the_model_s_own_limit(server):
    def tokens(model, **fields):
        reply = server.post("/v1/completions", "key", model=model, logprobs=2, **HELLO, **fields)
        return reply.json()["choices"][0]["logprobs"]["tokens"]

    lower, upper = expected_text("Hi", 5), expected_text("Hi", 5, alphabet="A")
    assert tokens("small") == list(lower) and tokens("large", return_tokens_as_token_ids=False) == list(upper)
    assert tokens("small", return_tokens_as_token_ids=True) == [f"token_id:{ord(letter)}" for letter in lower]
    chat = {"messages": CHAT, "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 50}
    [first] = server.post("/v1/chat/completions", "key", model="large", **chat).json()["choices"][0]["logprobs"][
        "content"
    ]
    assert (first["token"], first["bytes"]) == (f"token_id:{ord(upper[0])}", [ord(upper[0])])
    assert [each["token"] for each in first["top_logprobs"]] == [f"token_id:{ord(upper[0]) + n}" for n in range(50)]
    refusal = error_of(server.post("/v1/chat/completions", "key", model="small", **chat))
    assert refusal == (400, "top_logprobs is above the server's --max-logprobs of 20")


def test_a_wrong_model_or_route_is_told_what_would_do(server):
    status, message = error_of(server.post("/generate", "key", model="other", **HELLO))
    assert status == 404 and "use 'vectors' or 'small' or 'large', or an adapter" in message
    status, message = error_of(server.post("/generate", "some-key", model="small", **HELLO))
    assert status == 404 and message.endswith("use 'large'")
    status, message = error_of(server.post("/v1/chat/completions", "key", model="vectors", messages=CHAT))
    assert status == 400 and message.startswith("this is an embedding model")
    status, message = error_of(server.post("/v1/embeddings", "some-key", input="Hi"))
    assert status == 400 and message.startswith("this is a model that generates text")
    status, message = error_of(server.post("/classify", "key"))
    assert status == 400 and message.startswith("none of the models answers this route: use /v1/embeddings")


def test_one_model_can_be_paused_alone(server):
    def paused():
        queries = "", "?model=small", "?model=large"
        return [server.get(f"/is_paused{query}", headers=bearer("key")).json()["is_paused"] for query in queries]

    assert server.post("/pause?model=large", "key").is_success and paused() == [True, False, True]
    Stream(server, key="key", model="small", **HELLO).check()
    assert server.post("/pause", "key").is_success and paused() == [True, True, True]
    assert server.post("/resume", "key").is_success and paused() == [False, False, False]


def test_an_order_that_was_meant_for_one_model_never_reaches_all(server):
    status, message = error_of(server.post("/pause", "key", model="large"))
    assert status == 400 and message.endswith("add ?model=NAME")
    assert server.post("/pause?model=", "key").status_code == 400
    assert server.get("/is_paused", headers=bearer("key")).json() == {"is_paused": False}
    assert HTTP.post(f"{server.url}/resume", headers=bearer("key")).is_success  # This has no body at all.


def check_metrics(server):
    def by_model(name, **labels):
        return [sum(server.series(name, "key", model_name=model, **labels)) for model in ("small", "large")]

    counters = (
        "paged_generated_tokens_total",
        "vllm:generation_tokens_total",
        "paged_time_to_first_token_seconds_count",
    )
    before = np.array([by_model(name) for name in counters])
    assert server.post("/generate", "key", model="signs", **HELLO).is_success
    after = np.array([by_model(name) for name in counters])
    assert (after - before).tolist() == [[0, 5], [0, 5], [0, 1]]
    small, large = by_model("paged_requests_total", outcome="invalid")
    assert server.post("/generate", "key", model="small", prompt="long" * 100).status_code == 400
    assert by_model("paged_requests_total", outcome="invalid") == [small + 1, large]
    server.wait_for(lambda: by_model("paged_ready_workers") == [1, 1])
    assert [worker["model_name"] for worker in server.metrics()["workers"]] == ["model-1", "small", "large"]
    text = server.get("/metrics").text
    families = [line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")]
    assert len(families) == len(set(families)) and "vectors" not in text


def test_metrics_tell_the_models_apart(server):
    check_metrics(server)


@pytest.mark.slow
def test_so_do_those_of_several_frontend_processes(folder):
    with serve_all(folder, "--api-server-count", 2) as server:
        server.wait_for(lambda: server.log.count("is ready") == 6)
        check_metrics(server)


@pytest.mark.slow
def test_a_frontend_fronts_several_pools_and_one_that_is_down_stops_no_other(folder, tmp_path):
    endpoints = {"lower": free_endpoint(), "upper": free_endpoint()}
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"models": [{"model": name, "workers": at} for name, at in endpoints.items()]}))
    with ExitStack() as stack:

        def start_worker(name):
            return stack.enter_context(Paged("worker", name, "--bind", endpoints[name], fake=True, cwd=folder))

        start_worker("lower")
        server = stack.enter_context(Server("frontend", "--config", config, cwd=folder).wait_ready())
        status, message = error_of(server.get("/health"))
        assert status == 503 and message.startswith("upper: no worker is ready") and "lower" not in message
        assert server.post("/generate", model="upper", **HELLO).status_code == 503
        Stream(server, model="lower", **HELLO).check()

        upper = start_worker("upper")
        server.wait_for(lambda: server.get("/health").is_success)
        stream = Stream(server, model="upper", prompt="Hi", max_tokens=400).started()
        upper.kill()
        Stream(server, model="lower", **HELLO).check()
        start_worker("upper")
        assert stream.ended().text() == expected_text("Hi", 400, alphabet="A")
        assert "model_name=upper" in server.log


@pytest.mark.slow
def test_a_model_that_is_down_keeps_no_other_paused(folder, tmp_path):
    endpoints = {"lower": free_endpoint(), "upper": free_endpoint()}
    entries = [{"model": name, "workers": endpoint} for name, endpoint in endpoints.items()]
    entries[1]["lora-modules"] = "signs=signs"
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"models": entries, "admin-key": "key"}))
    with ExitStack() as stack:

        def start_worker(name):
            return stack.enter_context(Paged("worker", name, "--bind", endpoints[name], fake=True, cwd=folder))

        start_worker("lower")
        upper = start_worker("upper")
        first, second = (stack.enter_context(Server("frontend", "--config", config, cwd=folder)) for _ in range(2))
        first.wait_ready(2)
        second.wait_ready(2)
        assert first.post("/pause", "key").is_success
        second.wait_for(lambda: second.get("/is_paused?model=upper").json()["is_paused"])
        upper.kill()
        first.wait_for(lambda: len(first.ready_workers()) == 1)

        assert first.post("/resume", "key").is_success
        Stream(second, model="lower", **HELLO).check()
        status, message = error_of(first.post("/pause", "key"))
        assert status == 503 and "since upper has no worker" in message
        start_worker("upper")
        assert Stream(second, model="upper", **HELLO).ended().text() == expected_text("Hi", 5, alphabet="A")


@pytest.mark.slow
def test_a_model_that_cannot_start_is_tried_again_while_the_others_serve(tmp_path):
    byte_model(tmp_path / "good")
    weights = [byte_model(tmp_path / name) / "model.safetensors" for name in ("bad", "worse")]
    for path in weights:
        path.rename(path.with_suffix(".aside"))
    with Paged("serve", "bad", "worse", "--port", 0, fake=True, cwd=tmp_path) as hopeless:
        assert hopeless.wait() == 1 and "error: bad: " in hopeless.log
    with Server("serve", "bad", "good", fake=True, cwd=tmp_path).wait_ready() as server:
        server.wait_for_log("restarting in 0.25 s")
        assert "warning: bad: " in server.log and error_of(server.get("/health"))[1].startswith("bad: ")
        Stream(server, model="good", **HELLO).check()
        weights[0].with_suffix(".aside").rename(weights[0])
        server.wait_for(lambda: server.get("/health").is_success)


@pytest.mark.slow
def test_a_batch_and_the_terminal_s_chat_know_them_all(folder, server, tmp_path):
    embedding = {"custom_id": "vector", "url": "/v1/embeddings", "body": {"input": "Hi"}}
    rows = [request("first", "Hi"), request("named", "Hi", model="large"), request("adapter", "Hi", model="signs")]
    command = "run-batch", "--config", "config.yaml", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"
    for given in rows, [*rows, embedding]:  # The second run carries on from the first.
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, given)))
        with Paged(*command, fake=True, cwd=folder) as run:
            assert run.wait() == 0, run.log
    *chats, vector = map(json.loads, whole_lines(tmp_path))
    assert [text_of(chat) for chat in chats] == [expected_text("Hi", 20, alphabet=first) for first in "aA!"]
    assert vector["response"]["body"]["data"][0]["embedding"] == summary(b"Hi")

    flags = "--url", server.url, "--api-key", "key", "--temperature", "0", "--max-tokens", "5"
    chat = subprocess.run([sys.executable, "-m", "paged", "chat", *flags], input="Hi", capture_output=True, text=True)
    assert chat.stdout.strip() == expected_text("Hi", 5), chat.stderr


@pytest.mark.slow
def test_system_one_takes_the_body_of_whichever_kind_of_model_is_named(tiny, tmp_path):
    byte_model(tiny_clef(tmp_path / "clef", "clef_head"))
    only_for_clef = {"state": None, "questions": {"q": {"type": "noul"}}}
    for_both = {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "So?"}}}
    with Server("serve", tiny, "clef", "--device", "cpu", cwd=tmp_path).wait_ready(2) as server:
        assert server.post("/v1/systemone", model="clef", **only_for_clef).json()["answers"]["q"]["type"] == "noul"
        assert server.post("/v1/systemone", model=str(tiny), **only_for_clef).status_code == 422
        assert server.post("/v1/systemone", model="jev-latest", **for_both).json()["model"] == str(tiny)
        assert server.get("/openapi.json").is_success
