"""The routes that embed and score, on the fake engine, whose values can be told from the tokens."""

import base64
import json
import math
import os
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import cohere
import pytest

from tests.fake_engine.fake_engine import summary
from tests.retrievers import fake_model
from tests.servers import HTTP, Paged, Server, free_endpoint, serve

SLOTS = 16
MANY = [str(number) for number in range(4096)]
REPEATING = {"instruction": "a word. " * 2000, "truncate_prompt_tokens": 16}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = fake_model(tmp_path_factory.mktemp("embedder"), "Pooling", "Normalize")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "q: "}}')
    return folder


@pytest.fixture(scope="module")
def server(embedder):
    with serve(embedder, "--max-num-seqs", SLOTS, "--served-model-name", "vectors", fake=True) as server:
        yield server


def unit(text, dimensions=4):
    values = summary(text.encode())[:dimensions]
    return pytest.approx([value / math.hypot(*values) for value in values])


def vectors(server, **body):
    reply = server.post("/v1/embeddings", **body).json()
    assert [each["index"] for each in reply["data"]] == list(range(len(reply["data"])))
    return [each["embedding"] for each in reply["data"]]


def test_every_form_of_input_and_output(server):
    for given in "hi", ["hi"], list(b"hi"), [list(b"hi")]:
        assert vectors(server, input=given) == [unit("hi")]
    assert vectors(server, input="hi", dimensions=2, prompt_name="query") == [unit("q: hi", 2)]
    assert vectors(server, input="hi", normalize=False) == [summary(b"hi")]
    assert vectors(server, input="abcdef", truncate_prompt_tokens=2) == [unit("ab")]
    assert vectors(server, input="abcdef", truncate_prompt_tokens=2, truncation_side="left") == [unit("ef")]
    assert vectors(server, input="ab " * 40_000, truncate_prompt_tokens=999) == [unit(("ab " * 11)[:32])]
    [packed] = vectors(server, input="hi", encoding_format="base64")
    assert list(struct.unpack("<4f", base64.b64decode(packed))) == unit("hi")
    reply = server.post("/v1/embeddings", input=["one", "three"]).json()
    assert (reply["model"], reply["usage"]) == ("vectors", {"prompt_tokens": 8, "total_tokens": 8})


def test_an_embedding_model_scores_by_cosine(server):
    def cosine(query, document):
        a, b = summary(f"q: {query}".encode()), summary(document.encode())
        return pytest.approx(sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b))

    for first, second in ("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2"):
        reply = server.post("/v1/score", **{first: ["a", "bb"], second: ["long text", "b"]}).json()
        assert [each["score"] for each in reply["data"]] == [cosine("a", "long text"), cosine("bb", "b")]
    reply = server.post("/rerank", query="a", documents=["a far longer one", {"text": "q: a"}, "!"], top_n=1).json()
    assert reply["results"] == [{"index": 1, "relevance_score": pytest.approx(1), "document": {"text": "q: a"}}]


def test_coheres_rerank_truncates_and_scores_from_0_to_1(tmp_path):
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}  # as MS MARCO's have
    folder = fake_model(tmp_path, architectures=["LlamaForSequenceClassification"], num_labels=1, **identity)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    with serve(folder, fake=True) as server:
        client = cohere.ClientV2(api_key="dummy", base_url=server.url, httpx_client=HTTP)
        results = client.rerank(model=str(folder), query="a", documents=["b", "a long document"]).results
        raw = server.post("/v1/rerank", query="a", documents=["b"]).json()["results"]
    logits = [8, 2]  # The fake engine's logit is the length of the input.
    assert [each.index for each in results] == [1, 0]
    assert [each.relevance_score for each in results] == pytest.approx([1 / (1 + math.exp(-x)) for x in logits])
    assert raw[0]["relevance_score"] == 2


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": ["ok", "x" * 33]}, "input.1", "input[1]: prompt is too long: 33 tokens"),
        ("/v1/embeddings", {"input": ["ok", "ok", "x " * 99_000]}, "input.2", "input[2]: prompt is too long"),
        ("/v1/embeddings", {"input": ["ok", ""]}, "input.1", "input[1]: prompt is empty"),
        ("/v1/embeddings", {"input": []}, "input.0", "empty"),
        ("/v1/embeddings", {"input": [[1], [300]]}, "input.1", "token id outside 0 to 299"),
        ("/v1/embeddings", {"input": [-1]}, "input.0", "greater than or equal to 0"),
        ("/v1/rerank", {"query": "x" * 33, "documents": ["ok"]}, "query.0", "prompt is too long"),
        ("/v1/embeddings", {"input": ["x"] * 4097}, "input", "at most 4096"),
        ("/v1/embeddings", {"input": "x", "dimensions": 5}, "dimensions", "embeddings have 4"),
        ("/v1/embeddings", {"input": "x", "prompt_name": "other"}, "prompt_name", "it has 'query'"),
        ("/v1/embeddings", {"input": "x", "embed_dtype": "float16"}, "embed_dtype", "float32"),
        ("/v1/rerank", {"query": "x", "documents": ["ok", "x" * 33]}, "documents.1", "documents[1]: prompt is too"),
        ("/v1/rerank", {"query": "x", "documents": [{"title": "x"}]}, "documents.0.text", "required"),
        ("/v1/rerank", {"query": "x", "documents": []}, "documents", "at least 1 item"),
        ("/score", REPEATING | {"queries": MANY, "documents": MANY}, "queries", "read again for each input"),
        ("/v1/embeddings", REPEATING | {"input": MANY}, "input", "read again for each input"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a"]}, "queries", "one for each of the 1 documents"),
        (
            "/v1/chat/completions",
            {},
            "model",
            "an embedding model, which cannot answer this route: use /v1/embeddings, ",
        ),
        ("/classify", {"input": "x"}, "model", "use /v1/embeddings, /v1/rerank, /score"),
    ],
)
def test_bad_input_is_named(server, path, body, param, words):
    reply = server.post(path, **body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


def test_the_hint_the_listing_and_the_terminal_know_the_model(server):
    server.wait_for_log("Try: ")
    command = server.log.partition("Try: ")[2].splitlines()[0]
    assert json.loads(subprocess.check_output(command, shell=True))["data"][0]["embedding"] == unit("It rains.")
    assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 32
    with Paged("chat", "--url", server.url) as chat:
        assert chat.wait() == 1 and "vectors cannot chat: it answers /v1/embeddings" in chat.log


def test_a_large_request_lets_others_by_and_outlives_its_worker(server):
    texts, before = [f"text {i}" for i in range(2048)], server.metrics()["resumes"]
    [worker] = server.ready_workers()
    os.kill(worker["pid"], signal.SIGSTOP)  # so that the large one is queued first, and is still open at the kill
    with ThreadPoolExecutor() as threads:
        large = threads.submit(vectors, server, input=texts)
        server.wait_for(lambda: server.metrics()["waiting"] > 1024)
        small = threads.submit(vectors, server, input="hi")
        os.kill(worker["pid"], signal.SIGKILL)
        assert small.result() == [unit("hi")]
        assert large.result() == list(map(unit, texts))
    ended = [line for line in server.log.splitlines() if "Request completed" in line]
    assert "prompt_tokens=2 " in ended[-2] and server.metrics()["resumes"] > before


@pytest.mark.slow
def test_a_classifier_names_its_labels(tmp_path):
    labels = {"0": "length", "1": "sum", "2": "last", "3": "letter"}
    model = fake_model(tmp_path, architectures=["LlamaForSequenceClassification"], id2label=labels)
    with serve(model, fake=True) as server:
        data = server.post("/classify", input=[[99], [1, 1]]).json()["data"]
        weights = [0, math.exp(2), math.exp(2), 1]
        assert data[0]["probs"] == pytest.approx([weight / sum(weights) for weight in weights])
        assert [(each["label"], each["num_classes"]) for each in data] == [("sum", 4), ("letter", 4)]
        assert server.post("/classify", input="a", use_activation=False).json()["data"][0]["probs"] == summary(b"a")
        refusal = server.post("/v1/rerank", query="a", documents=["b"]).json()["error"]["message"]
        assert refusal.endswith("several labels, which cannot answer this route: use /classify")


@pytest.mark.slow
def test_a_batch_takes_these_routes(embedder, tmp_path):
    bodies = {"/v1/embeddings": {"input": "hi"}, "/v1/rerank": {"query": "a", "documents": ["b", "q: a"]}}
    rows = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    with Paged("run-batch", embedder, "-i", "in.jsonl", "-o", "out.jsonl", cwd=tmp_path, fake=True) as run:
        assert run.wait() == 0
    embedded, ranked = (json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").open())
    assert embedded["data"][0]["embedding"] == unit("hi") and ranked["results"][0]["index"] == 1


@pytest.mark.slow
def test_a_worker_that_pools_another_way_is_not_used(embedder):
    endpoint = free_endpoint()
    with (
        Paged("worker", embedder, "--bind", endpoint, "--pooler-config.pooling_type", "CLS", fake=True),
        Server("frontend", embedder, "--workers", endpoint) as frontend,
    ):
        frontend.wait_for(lambda: "differs from ours (pooling)" in frontend.get("/health").text)
