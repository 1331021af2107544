"""What API keys separate, and what a client with no key sees. Two keyed frontends share one real worker."""

from contextlib import ExitStack

import pytest

from tests.frontend.clients import say
from tests.frontend.scripted import scripted_checkpoint
from tests.servers import HTTP, Paged, Server, byte_model, free_endpoint, serve

ALICE, BOB = "alice-secret-key", "bob-secret-key"
JSON = {"accept": "application/json"}


class Deployment:
    def __init__(self, stack, folder):
        self.model = scripted_checkpoint(folder)
        self.endpoint = free_endpoint()
        self.worker = stack.enter_context(Paged("worker", self.model, "--bind", self.endpoint, "--num-blocks", 512))
        command = "frontend", self.model, "--workers", self.endpoint
        self.first = stack.enter_context(Server(*command, "--api-key", ALICE, BOB))
        self.second = stack.enter_context(Server(*command, "--api-key", BOB, ALICE))
        self.first.wait_ready()
        self.second.wait_ready()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ExitStack() as stack:
        yield Deployment(stack, tmp_path_factory.mktemp("private-folder"))


def post(server, key, path, **body):
    reply = HTTP.post(server.url + path, json=body, headers={"authorization": f"Bearer {key}"})
    assert reply.status_code == 200, reply.text
    return reply


def test_each_key_has_its_own_cache_in_every_frontend(deployment):
    def cached(server, key, **fields):
        reply = post(server, key, "/v1/completions", prompt=[7] * 100, max_tokens=1, **fields)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, second = deployment.first, deployment.second
    assert [cached(first, ALICE), cached(second, ALICE)] == [0, 96]
    assert [cached(first, BOB, cache_salt=salt) for salt in (ALICE, "x", "x")] == [0, 0, 96]
    assert [cached(first, ALICE, cache_salt="x"), cached(second, BOB), cached(first, BOB)] == [0, 0, 96]
    assert "secret-key" not in first.log + second.log + deployment.worker.log


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/systemone"])
def test_a_right_guess_at_another_key_s_prompt_finds_no_more_than_a_wrong_one(deployment, path):
    server = deployment.first

    def hits(key, text):
        question = {"type": "choice", "criteria": {"red": None, "blue": None}}  # its priors are a second wave
        body = {
            "/v1/responses": {"input": text},
            "/v1/systemone": {"model": "jev-latest", "state": text, "questions": {"q": question}},
        }.get(path, {"messages": say(text), "max_tokens": 1})
        [before] = server.series("paged_prefix_hit_tokens_total")
        post(server, key, path, **body)
        server.wait_idle()
        return server.series("paged_prefix_hit_tokens_total")[0] - before

    def text(digit):
        return f"{digit}{path} " * 20

    hits(ALICE, text(1))
    hits(BOB, text(2))  # so that he has cached whatever all prompts of this route begin with
    assert hits(BOB, text(1)) == hits(BOB, text(3)) < hits(ALICE, text(1))


def test_a_tenant_s_keys_share_a_cache_that_a_salt_divides(deployment, tmp_path):
    def cached(key, **fields):
        reply = post(server, key, "/v1/completions", prompt=[8] * 100, max_tokens=1, **fields)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    tenants = tmp_path / "tenants.yaml"
    tenants.write_text("[{name: ours, keys: [old, new]}, {name: theirs, keys: [other]}]")
    with Server("frontend", deployment.model, "--workers", deployment.endpoint, "--tenants", tenants) as server:
        server.wait_ready()
        assert [cached("old"), cached("new"), cached("other")] == [0, 96, 0]
        assert [cached(key, cache_salt="x") for key in ("old", "new", "other")] == [0, 96, 0]


def test_the_priors_of_options_are_kept_for_one_key_only(deployment):
    server = deployment.first

    def tokens_read(key):
        question = {"type": "choice", "criteria": {"port": None, "starboard": None}}
        [before] = server.series("paged_prefix_query_tokens_total")
        post(server, key, "/v1/systemone", model="jev-latest", state="Left", questions={"q": question})
        server.wait_idle()
        return server.series("paged_prefix_query_tokens_total")[0] - before

    assert tokens_read(ALICE) == tokens_read(BOB) > tokens_read(ALICE)


@pytest.mark.slow
def test_texts_to_embed_are_cached_for_one_key_only(tmp_path):
    with serve(scripted_checkpoint(tmp_path), "--convert", "embed", "--api-key", ALICE, BOB) as server:
        hits = []
        for key in ALICE, BOB, ALICE:
            post(server, key, "/v1/embeddings", input=[7] * 100)
            server.wait_idle()
            hits += server.series("paged_prefix_hit_tokens_total")
    assert hits == [0, 0, 96]


def test_metrics_name_no_path_or_address_without_the_key(deployment):
    private = [deployment.model.name, deployment.endpoint]
    server = deployment.first
    public = server.get("/metrics").text + server.get("/metrics", headers=JSON).text
    assert [each for each in private if each in public] == []
    with_key = server.get("/metrics", headers={"x-api-key": BOB}).text
    assert [each for each in private if each in with_key] == private

    [worker] = deployment.second.metrics()["workers"]  # both frontends name it alike, so queries count it once
    assert server.series("paged_total_blocks", worker=worker["endpoint"]) == [512]
    assert len(server.series("paged_preemptions_total", worker=worker["endpoint"])) == 1
    assert server.series("vllm:num_requests_running", model_name="model") == [0]


def test_a_name_that_was_chosen_stays_in_the_metrics(scripted):
    assert len(scripted.server.series("vllm:num_requests_running", model_name="scripted")) == 1


def test_health_gives_its_reasons_only_for_the_key(deployment, tmp_path):
    with Server("frontend", byte_model(tmp_path), "--workers", deployment.endpoint, "--api-key", ALICE) as other:
        other.wait_for(lambda: deployment.model.name in other.get("/health", headers={"x-api-key": ALICE}).text)
        public = other.get("/health")
        assert public.status_code == 503
        assert deployment.model.name not in public.text + other.get("/metrics", headers=JSON).text
        assert "refused" not in other.log  # a probe's answer is no refusal


def test_a_keyed_server_answers_under_any_name(deployment):
    assert deployment.first.get("/v1/models", headers={"host": "llm.example", "x-api-key": BOB}).status_code == 200


def test_a_whole_reply_names_the_weights_in_a_header(deployment):
    server = deployment.first
    completion = post(server, BOB, "/v1/completions", prompt="@sky")
    question = {"type": "noul", "instructions": "Is it?"}
    replies = [
        completion,
        post(server, BOB, "/v1/messages", messages=say("@sky"), max_tokens=3),
        post(server, BOB, "/v1/responses", input="@sky"),
        post(server, BOB, "/v1/systemone", model="jev-latest", state="sky", questions={"q": question}),
    ]
    assert {reply.headers["x-system-fingerprint"] for reply in replies} == {completion.json()["system_fingerprint"]}
    assert "x-system-fingerprint" not in post(server, BOB, "/tokenize", prompt="@sky").headers
