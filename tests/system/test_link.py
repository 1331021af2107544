"""Who may talk to whom, how workers are found, and what a frontend does about a worker that talks nonsense."""

import asyncio
import shutil
import socket
from contextlib import ExitStack
from dataclasses import replace

import pytest
import zmq
from msgspec import msgpack, structs

from paged_common.link.messages import Accepted, Goodbye, Hello, LinkUpdate, Proceed, Report, Submit, Welcome
from paged_common.link.wire import PROTOCOL, decode, encode
from paged_common.settings import FrontendSettings
from paged_common.sources.identity import traits
from paged_common.text.tokenizer import Tokenizer
from paged_frontend.telemetry.registry import Registry
from paged_frontend.tenants.quotas import Quotas
from paged_frontend.workers import discovery, pool
from paged_inference_engine.api import Stats
from tests.infos import pretended_info
from tests.proxy import Proxy
from tests.servers import Paged, Server, free_endpoint, free_port
from tests.system.streams import Stream, raw_request

STATS = Stats(1, 1, 0, 0)


def test_only_the_right_secret_and_model_are_used_and_the_rest_are_named(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "qwen2"}')
    kinds = {
        "good": (model, "--link-secret", "right"),
        "wrong": (model, "--link-secret", "wrong"),
        "open": (model,),
        "other": (other, "--link-secret", "right"),
    }
    with ExitStack() as stack:
        ends = {kind: free_endpoint() for kind in kinds}
        workers = {
            kind: stack.enter_context(Paged("worker", folder, "--bind", ends[kind], *flags, fake=True))
            for kind, (folder, *flags) in kinds.items()
        }
        proxy = stack.enter_context(Proxy(ends["good"]))
        proxy.seen, ends["good"] = bytearray(), proxy.endpoint
        flags = "--workers", ",".join(ends.values()), "--link-secret", "right"
        server = stack.enter_context(Server("frontend", model, *flags)).wait_ready()

        for kind in "wrong", "open":
            server.wait_for_log(
                f"{ends[kind]}: the handshake failed: check that both sides have the same --link-secret"
            )
        workers["wrong"].wait_for_log("--link-secret")
        server.wait_for_log(f"{ends['other']}: it serves {other}, whose config or vocabulary differs")
        assert [worker["endpoint"] for worker in server.ready_workers()] == [ends["good"]]

        Stream(server, prompt="in confidence", max_tokens=5).check()
        assert b"CURVE" in proxy.seen and b"in confidence" not in proxy.seen  # here a token is a byte


def test_a_worker_that_is_loading_is_not_shown_as_down(cluster):
    worker = cluster.start_worker(0, env={"FAKE_LOAD_SECONDS": "60"})

    def states():
        return sorted(each["state"] for each in cluster.server.metrics()["workers"])

    cluster.server.wait_for(lambda: states() == ["down", "loading"])
    assert "it is loading" in cluster.server.get("/health").text
    worker.kill()
    cluster.server.wait_for(lambda: states() == ["down", "down"])


class Scripted:
    """A worker's socket, with the test as the worker."""

    def __init__(self, socket, model):
        self.socket, self.endpoint = socket, f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        info = pretended_info()
        self.welcome = Welcome("boot", 1, "scripted", info, STATS, traits(model), "fp_scripted")
        socket.rcvtimeo, socket.linger = 30_000, 0

    def expect(self, kind):
        while True:
            self.peer, frame = self.socket.recv_multipart()
            if isinstance(message := decode(frame), kind):
                return message
            if isinstance(message, Hello):
                self.say(encode(self.welcome))

    def say(self, frame):
        self.socket.send_multipart([self.peer, frame])

    def report(self, id, index, text, finish=None, **fields):
        self.say(encode(Report([LinkUpdate(id, index, list(text), finish=finish, **fields)], 1, STATS)))


def test_a_frontend_survives_a_worker_that_talks_nonsense(model):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        worker = Scripted(router, model)
        with Server("frontend", model, "--workers", worker.endpoint) as server:
            worker.expect(Hello)
            worker.say(msgpack.encode([PROTOCOL + 1, "Welcome"]))
            server.wait_for_log(f"it speaks protocol version {PROTOCOL + 1}, not {PROTOCOL}")
            worker.expect(Hello)
            worker.say(encode(worker.welcome))
            stream = Stream(server.wait_ready(), prompt="ab", max_tokens=50)

            faults = [
                lambda id, due: worker.report(id, due + 1, b"?"),  # a gap
                lambda id, due: worker.report(id, due - 1, b"?"),  # a repeat
                lambda id, due: worker.report(id, due, [-1]),
                lambda id, due: worker.say(b"\xc1"),
                lambda id, due: worker.say(msgpack.encode([PROTOCOL, "Report", "rows"])),
                lambda id, due: worker.say(encode(Hello())),
            ]
            for done, fault in enumerate(faults):
                submit = worker.expect(Submit)
                assert (bytes(submit.tokens), submit.prompt_len) == (b"ab" + b"x" * done, 2)
                worker.report(submit.id, len(submit.tokens), b"x")
                fault(submit.id, len(submit.tokens) + 1)
            worker.report(worker.expect(Submit).id, 8, b"!", "length")
            assert stream.ended().text() == "xxxxxx!"
            assert "Traceback" not in server.log


def test_an_error_is_the_clients_only_if_the_worker_says_so(model):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        worker = Scripted(router, model)
        with Server("frontend", model, "--workers", worker.endpoint) as server:
            worker.expect(Hello)
            worker.say(encode(worker.welcome))
            for fault, status in ("model", 500), ("request", 400):
                reply = Stream(server.wait_ready(), prompt="ab", structured_outputs={"regex": "a+"}, stream=False)
                id = worker.expect(Submit).id
                worker.say(encode(Accepted(id)))
                worker.report(id, 2, b"", "error", error="it went wrong", fault=fault)
                assert reply.ended().response.status_code == status
                assert "it went wrong" in reply.lines[0]


def test_only_crashes_count_against_a_request(model):
    def come_back(boot, last_words=b"garbage ends a link as a crash does"):
        worker.say(last_words)
        worker.welcome = structs.replace(worker.welcome, boot=boot)
        return worker.expect(Submit)

    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        worker = Scripted(router, model)
        with Server("frontend", model, "--workers", worker.endpoint) as server:
            worker.expect(Hello)
            worker.say(encode(worker.welcome))
            stream = Stream(server.wait_ready(), prompt="ab", max_tokens=50)
            worker.expect(Submit)
            assert not come_back("boot").solo  # only the link was lost
            worker.say(encode(Goodbye("it is draining", draining=True)))
            server.wait_for(lambda: server.metrics()["workers"][0]["state"] == "draining")
            assert not come_back("after a drain").solo
            assert not come_back("after one crash").solo
            submit = come_back("after two")
            assert submit.solo
            for i in range(4):
                submit = come_back(f"its turn had not come {i}")
            worker.report(submit.id, 2, b"x")
            assert not come_back("a token cleared the count").solo
            for i in range(3):
                worker.say(encode(Accepted(come_back(f"alone {i}").id)))
                worker.expect(Proceed)
            worker.say(b"the third crash alone")
            assert stream.error == "this request crashed 3 workers while running alone"


def test_a_request_that_had_no_slot_is_not_suspected_until_it_has_met_many_crashes(model):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        worker = Scripted(router, model)
        worker.welcome = structs.replace(worker.welcome, info=replace(worker.welcome.info, max_num_seqs=1))
        worker.welcome = structs.replace(worker.welcome, stats=replace(STATS, running=1))  # another frontend's
        with Server("frontend", model, "--workers", worker.endpoint) as server:
            worker.expect(Hello)
            worker.say(encode(worker.welcome))
            with raw_request(server.wait_ready(), prompt="ab"):
                alone = []
                for crash in range(7):
                    alone.append(worker.expect(Submit).solo)
                    worker.say(b"garbage ends a link as a crash does")
                    worker.welcome = structs.replace(worker.welcome, boot=f"after crash {crash}")
    assert alone == [False] * 6 + [True]


def test_a_worker_gets_no_more_choices_than_it_has_pages_for_their_states(model):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        worker = Scripted(router, model)
        info = pretended_info(pages=55, block_size=16, state_pages=10, slots=8)
        worker.welcome = structs.replace(worker.welcome, info=info, stats=Stats(55, 55, 0, 0))
        with Server("frontend", model, "--workers", worker.endpoint) as server:
            worker.expect(Hello)
            worker.say(encode(worker.welcome))
            assert server.wait_ready().series("vllm:cache_config_info", block_size="16", num_gpu_blocks="55")
            with raw_request(server, prompt="ab", n=8):
                for _ in range(5):
                    worker.expect(Submit)
                worker.say(encode(Goodbye("it is draining", draining=True)))
                server.wait_for_log("requests to resume")
            assert "requests to resume: 5" in server.log


@pytest.mark.skipif(not hasattr(socket, "SO_DOMAIN"), reason="only Linux answers on all of 127.0.0.0/8")
def test_a_name_is_resolved_again_as_workers_come_and_go(model, monkeypatch):
    port, answer = free_port(), []

    def dns(host, port, **_):
        assert host == "workers.localhost"
        if not answer:
            raise socket.gaierror("no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in answer]

    async def states_become(*wanted):
        async with asyncio.timeout(30):
            while sorted((worker.address, worker.state) for worker in workers.workers()) != list(wanted):
                await asyncio.sleep(0.02)

    def labelled():
        samples = [sample for family in registry.families() for sample in family.samples]
        return {sample.labels["worker"] for sample in samples if "worker" in sample.labels}

    async def scenario():
        async with workers:
            await asyncio.sleep(0.1)
            assert workers.problem() == "no worker is ready: none has an address yet"
            answer[:] = ["127.0.0.2"]
            await states_become((old, "ready"))
            answer[:] = ["127.0.0.3"]
            await asyncio.sleep(2 * discovery.FORGET_SECONDS)
            await states_become((old, "ready"), (new, "ready"))  # one that answers is kept, whatever DNS says
            assert labelled() == {old, new}
            leaving.process.terminate()
            await states_become((new, "ready"))
            assert labelled() == {new}

    monkeypatch.setattr(socket, "getaddrinfo", dns)
    monkeypatch.setattr(discovery, "RESOLVE_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "FORGET_SECONDS", 0.5)
    old, new = f"tcp://127.0.0.2:{port}", f"tcp://127.0.0.3:{port}"
    registry = Registry()
    workers = pool.Pool(
        FrontendSettings(workers=f"workers.localhost:{port}"),
        model,
        Tokenizer(model),
        registry=registry,
        quotas=Quotas(),
    )
    with Paged("worker", model, "--bind", old, fake=True) as leaving, Paged("worker", model, "--bind", new, fake=True):
        asyncio.run(scenario())
