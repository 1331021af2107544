"""What one request may cost a frontend. benchmarks/load/bounds.py measures the heaviest, and their time too."""

import asyncio
import re
import sys
import time
from pathlib import Path

import pytest
import zmq

from paged_common.link.messages import Hello, Ping
from paged_common.link.wire import encode
from paged_frontend.workers import link
from tests.servers import HTTP, Paged, Server, free_endpoint
from tests.system.streams import raw_request

CHAT = "/v1/chat/completions"
RIVALS = {"messages": [{"role": "user", "content": "Hi"}], "n": 128, "logprobs": True, "top_logprobs": 20}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the peak of a process's memory comes from /proc")


@pytest.fixture(scope="module")
def worker(model):
    endpoint = free_endpoint()
    with Paged("worker", model, "--bind", endpoint, "--max-model-len", 100_000, fake=True):
        yield endpoint


@pytest.fixture(scope="module")
def server(model, worker):
    with Server("frontend", model, "--workers", worker).wait_ready() as server:
        yield server


def peak_megabytes(server):
    """Since the last call."""
    folder = Path(f"/proc/{server.process.pid}")
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", (folder / "status").read_text())[1]) / 1000
    (folder / "clear_refs").write_text("5")
    return peak


@on_linux
def test_logprobs_wait_in_arrays_and_leave_in_pieces(server):
    server.post(CHAT, **RIVALS, max_tokens=1)
    before = peak_megabytes(server)
    reply = server.post(CHAT, **RIVALS, max_tokens=100)
    assert peak_megabytes(server) - before < 40  # as Python's objects they take over 100
    last = [choice["logprobs"]["content"][-1] for choice in reply.json()["choices"]]
    assert [[rival["logprob"] for rival in token["top_logprobs"]] for token in last] == [[*range(-101, -121, -1)]] * 128


def test_a_whole_reply_that_could_not_be_held_is_refused_before_any_work(server):
    before = server.series("paged_prompt_tokens_total")
    refused = server.post(CHAT, **RIVALS, max_tokens=9000)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "max_tokens")
    assert "stream it, or set max_tokens to 8936 or less" in refused.json()["error"]["message"]
    assert server.series("paged_prompt_tokens_total") == before
    with HTTP.stream("POST", server.url + CHAT, json=RIVALS | {"max_tokens": 9000, "stream": True}) as streamed:
        assert streamed.status_code == 200
    with raw_request(server, prompt="Hi", n=128, logprobs=20, max_tokens=8936):
        server.wait_for(lambda: server.series("paged_prompt_tokens_total")[0] >= before[0] + 128 * 2)


@on_linux
@pytest.mark.parametrize("path", [CHAT, "/v1/systemone"])
def test_a_vast_text_is_refused_before_a_template_copies_it(server, path):
    text = "very " * 2_000_000 + "\N{OCTOPUS}"  # 40 MB, at four bytes for each character
    body = {"messages": [{"role": "user", "content": text}]}
    if path != CHAT:
        body = {"model": "jev-latest", "state": text, "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
    peak_megabytes(server)
    before = peak_megabytes(server)
    assert "prompt is too long" in server.post(path, **body).json()["error"]["message"]
    assert peak_megabytes(server) - before < 140


def test_a_flooded_link_is_read_only_once_in_a_turn(monkeypatch):
    monkeypatch.setattr(link, "READ_SECONDS", 0.001)  # so each read ends after one slow message
    read, read_by_turn = [], []

    def read_slowly(message):
        read.append(time.sleep(0.002))

    async def flood(router, address):
        flooded = link.Link(address, None, read_slowly, on_end=pytest.fail, hello=Hello())
        while not router.poll(10):
            await asyncio.sleep(0)
        peer, _ = router.recv_multipart()
        for _ in range(200):
            router.send_multipart([peer, encode(Ping())])
        while (before := len(read)) < 200:
            flooded.tick(time.monotonic())
            await asyncio.sleep(0)
            read_by_turn.append(len(read) - before)
        flooded.close()

    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        asyncio.run(flood(router, f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"))
    assert max(read_by_turn) <= 2  # the one that was due, and one more if that left none
