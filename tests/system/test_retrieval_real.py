"""Real retrieval models through real clients, with sentence-transformers as the oracle."""

import io
import os
import signal
from contextlib import redirect_stdout

import cohere
import numpy as np
import openai
import pytest

from tests.checkpoints import SMOL
from tests.docs.examples import examples_of
from tests.retrievers import MINILM, MS_MARCO
from tests.servers import HTTP, Server

FLAGS = "--device", "cpu", "--dtype", "float32"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "  Ça va? 東京 is large 🙂\n",
    "",
    "The river runs past the old mill, and on to the sea. " * 15,  # more than its tokenizer.json would keep
]
TOO_LONG = "Many people live in the cities of Germany, and some in the country. " * 60

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with Server("serve", MINILM, MS_MARCO, SMOL, *FLAGS).wait_ready(3) as server:
        yield server


def assert_close(ours, theirs):
    difference = np.abs(np.array(ours) - theirs).max()
    print(f"largest difference: {difference:.1e}")
    assert np.shape(ours) == np.shape(theirs) and difference < 1e-4


def test_minilm_through_openais_sdk(server):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(MINILM, device="cpu")
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="dummy", http_client=HTTP)

    def ours(input, **options):
        return [each.embedding for each in client.embeddings.create(model=MINILM, input=input, **options).data]

    assert_close(ours(TEXTS), theirs.encode(TEXTS))  # which the SDK asks for as base64
    assert_close(ours(theirs.tokenizer(TEXTS)["input_ids"], encoding_format="float"), theirs.encode(TEXTS))
    assert_close(ours(QUERY, dimensions=64), theirs.encode([QUERY], truncate_dim=64, normalize_embeddings=True))
    assert_close(ours(TOO_LONG, extra_body={"truncate_prompt_tokens": -1}), theirs.encode([TOO_LONG]))
    with pytest.raises(openai.BadRequestError, match=r"input\[1\]: prompt is too long.* takes 256") as refusal:
        ours([QUERY, TOO_LONG])
    assert refusal.value.code == "context_length_exceeded"


def test_ms_marco_through_coheres_sdk(server):
    import torch
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder(MS_MARCO, device="cpu")
    connection = {"api_key": "dummy", "base_url": server.url, "httpx_client": HTTP}
    first, second = cohere.Client(**connection), cohere.ClientV2(**connection)

    def check(reply, texts, **options):
        expected = theirs.rank(QUERY, texts, **options)
        assert [each.index for each in reply.results] == [each["corpus_id"] for each in expected]
        assert_close([each.relevance_score for each in reply.results], [each["score"] for each in expected])

    longer = [*TEXTS, TOO_LONG]
    check(second.rerank(model=MS_MARCO, query=QUERY, documents=longer), longer, activation_fn=torch.nn.Sigmoid())
    reply = first.rerank(
        model=MS_MARCO, query=QUERY, documents=[{"text": text} for text in TEXTS], top_n=2, return_documents=True
    )
    check(reply, TEXTS, top_k=2)
    assert reply.results[0].document.text == TEXTS[1]
    with pytest.raises(cohere.BadRequestError, match=r"documents\[5\]: prompt is too long"):
        first.rerank(model=MS_MARCO, query=QUERY, documents=longer)
    scored = server.post("/score", model=MS_MARCO, text_1=[QUERY, TEXTS[0]], text_2=TEXTS[:2]).json()["data"]
    assert_close([each["score"] for each in scored], theirs.predict([(QUERY, TEXTS[0]), (TEXTS[0], TEXTS[1])]))


def test_the_documented_app_carries_on_when_each_worker_is_killed_in_turn(server):
    def run_app():
        with redirect_stdout(io.StringIO()) as printed:
            exec(program.replace("http://127.0.0.1:8000", server.url), {})
        return printed.getvalue()

    search, chat = (example for example in examples_of("docs/retrieval.md") if example.language == "python")
    program = search.text + chat.text
    undisturbed = run_app()
    assert undisturbed.startswith(search.printed) and "3.7 million" in undisturbed.removeprefix(search.printed)
    for worker in server.ready_workers():
        os.kill(worker["pid"], signal.SIGKILL)
        assert run_app() == undisturbed
    assert server.log.count("restarting") == 3
    assert "Request refused" not in server.log.partition("restarting")[2]  # so no SDK has had to try again
