"""A real worker process on the fake engine, with the test as its frontend."""

import random
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import zmq
from msgspec import msgpack
from zmq.utils.monitor import recv_monitor_message

from paged_common.link import sockets
from paged_common.link.messages import (
    WORKER_SILENCE_SECONDS,
    Abort,
    Accepted,
    Draining,
    Goodbye,
    Hello,
    Ping,
    Proceed,
    Refused,
    Report,
    Returned,
    Submit,
    Welcome,
)
from paged_common.link.wire import PROTOCOL, decode, encode
from paged_inference_engine.api import Sampling
from tests.fake_engine.fake_engine import expected_text
from tests.servers import Paged, byte_model, free_endpoint

SECRET = "for the tests"


class Frontend:
    def __init__(self, endpoint, hello=True):
        self.socket, self._monitor = sockets.dial(endpoint, SECRET)
        self.socket.rcvtimeo = 30_000
        if hello:
            self.send(Hello())
            self.expect(Welcome)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        sockets.hang_up(self.socket, self._monitor)

    def send(self, message):
        self.socket.send(encode(message), zmq.NOBLOCK)

    def submit(self, id, prompt, max_tokens=1000, **fields):
        tokens = list(prompt.encode()) if isinstance(prompt, str) else prompt
        self.send(Submit(id, tokens, len(tokens), Sampling(max_tokens=max_tokens, temperature=0), **fields))

    def expect(self, kind, condition=lambda message: True):
        for _ in range(10_000):
            if isinstance(message := decode(self.socket.recv()), kind) and condition(message):
                return message
            assert not isinstance(message, Goodbye)
            with suppress(zmq.Again):
                self.send(Ping())
        raise AssertionError(f"no such {kind.__name__} came")

    def check_service(self):
        self.submit(id := f"check {random.random()}", "well", 1)
        report = self.expect(Report, lambda report: any(each.id == id and each.tokens for each in report.updates))
        assert bytes(report.updates[-1].tokens).decode() == expected_text("well", 1)


def start_worker(folder, *flags):
    endpoint = free_endpoint()
    worker = Paged("worker", byte_model(folder), "--bind", endpoint, "--link-secret", SECRET, *flags, fake=True)
    worker.endpoint = endpoint
    worker.wait_for_log("is warm")
    return worker


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with start_worker(tmp_path_factory.mktemp("model")) as worker:
        yield worker


def test_one_message_a_step_carries_every_token_and_the_stats(worker):
    with Frontend(worker.endpoint) as frontend:
        for id in "abc":
            frontend.submit(id, "hello")
        report = frontend.expect(Report, lambda report: report.submits == 3 and len(report.updates) == 3)
        assert [(each.id, len(each.tokens)) for each in report.updates] == [("a", 1), ("b", 1), ("c", 1)]
        assert report.stats.running == 3 and report.stats.free_blocks < report.stats.total_blocks
        for id in "abc":
            frontend.send(Abort(id))
        frontend.expect(Report, lambda report: report.stats.free_blocks == report.stats.total_blocks)


def test_a_bad_request_is_refused_alone(worker):
    with Frontend(worker.endpoint) as frontend, Frontend(worker.endpoint) as other:
        frontend.submit("mine", "hello")
        for fields in {"prompt": []}, {"prompt": [300]}, {"prompt": "x" * 5000}, {"prompt": "x", "grammar": "{nope"}:
            frontend.submit("bad", **fields)
            assert frontend.expect(Refused).param == ("grammar" if "grammar" in fields else "prompt")
        other.send(Abort("mine"))
        other.submit("mine", "not yours")
        assert other.expect(Refused).param == "id"
        frontend.expect(Report, lambda report: any((each.id, each.index) == ("mine", 100) for each in report.updates))


def test_a_malformed_message_ends_only_its_own_link(worker):
    good, chance = encode(Submit("id", [1, 2], 2, Sampling(logit_bias={3: 1}, max_tokens=1))), random.Random(0)
    fields = [[], ["id", "text", 1, {}], ["id", [-1], 1, {}], ["id", [1], 1, {"temperature": float("nan")}]]
    names = "id", "tokens", "prompt_len", "sampling"
    frames = [b"", b"\xc1", b"\x91" * 2000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x01", good[:-1], good + b"\0"]
    frames += [encode(Goodbye("no")), msgpack.encode([PROTOCOL, "Nope", {}]), msgpack.encode([PROTOCOL + 1, "Hello"])]
    frames += [msgpack.encode([PROTOCOL, "Submit", dict(zip(names, each, strict=False))]) for each in fields]
    frames += [msgpack.encode([1, "Submit", *each, None, None, False]) for each in fields]
    with Frontend(worker.endpoint) as bystander:
        for parts in [[frame] for frame in frames] + [[good, good]]:
            with Frontend(worker.endpoint) as frontend:
                frontend.socket.send_multipart(parts)
                assert frontend.expect(Goodbye).reason == "it could not read our message"
            bystander.check_service()
        with Frontend(worker.endpoint) as frontend:
            for _ in range(500):  # some of these are valid
                frontend.socket.send(bytes(chance.randrange(256) if chance.random() < 0.03 else byte for byte in good))
                frontend.send(Hello())
        bystander.check_service()
    assert f"it speaks protocol version {PROTOCOL + 1}" in worker.log


def test_a_link_that_never_said_hello_is_reset(worker):
    with Frontend(worker.endpoint, hello=False) as frontend:
        frontend.submit("stale", "hello")
        assert frontend.expect(Goodbye).reason == "it no longer knows this link"


def test_knowing_the_workers_public_key_is_not_enough(worker):
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.curve_serverkey, stranger.linger = sockets.key_pair(SECRET, "worker")[0], 0
        with sockets.watch(stranger, sockets.HANDSHAKE_FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            monitor.rcvtimeo = 30_000
            stranger.connect(worker.endpoint)
            event = recv_monitor_message(monitor)["event"]
            stranger.disable_monitor()
    assert event == zmq.EVENT_HANDSHAKE_FAILED_AUTH


def test_a_solo_run_has_the_engine_to_itself_until_its_first_token(worker):
    with Frontend(worker.endpoint) as frontend, Frontend(worker.endpoint) as other:
        other.submit("mate", "hello")
        other.expect(Report, lambda report: report.updates)
        frontend.submit("suspect", "hello", solo=True)
        frontend.submit("next", "hello")
        assert other.expect(Returned).ids == ["mate"]
        assert frontend.expect(Accepted).id == "suspect"
        assert [frontend.expect(Report).updates for _ in range(2)] == [[], []]
        frontend.send(Proceed("suspect"))
        first = frontend.expect(Report, lambda report: report.updates)
        assert {each.id for each in first.updates} == {"suspect"} and first.stats.running == 1
        frontend.expect(Report, lambda report: report.stats.running == 2)


@pytest.mark.slow
def test_a_long_step_is_neither_silence_nor_a_delay_to_draining(tmp_path):
    with start_worker(tmp_path) as worker, Frontend(worker.endpoint) as frontend:
        frontend.submit("long", "slow step")
        until = time.monotonic() + WORKER_SILENCE_SECONDS / 2
        frontend.expect(Report, lambda report: time.monotonic() > until)
        with Frontend(worker.endpoint):  # it also answers hello
            worker.process.terminate()
        first = frontend.expect(Draining | Report, lambda message: message == Draining() or message.updates)
        assert first == Draining()
        with Frontend(worker.endpoint, hello=False) as late:
            late.send(Hello())
            assert late.expect(Goodbye) == Goodbye("it is draining", draining=True)
        worker.process.terminate()  # A second signal ends the wait for this frontend.
        last = frontend.expect(Goodbye | Report, lambda message: isinstance(message, Goodbye) or message.updates)
        assert last == Goodbye("its --shutdown-timeout has passed", draining=True)
        assert worker.wait() == 0


@pytest.mark.parametrize(("prompt", "words"), [("hang", "Timeout"), ("fault", "CUDA error")])
def test_a_stuck_step_or_a_fault_exits_non_zero(tmp_path, prompt, words):
    with start_worker(tmp_path, "--step-timeout", 0.5) as worker, Frontend(worker.endpoint) as frontend:
        frontend.submit("bad", prompt)
        assert worker.wait() == 1
        assert words in worker.log and "in step" in worker.log


def test_the_watchdog_ends_a_stuck_worker_although_nothing_reads_its_stderr():
    program = """
import os
from paged_worker import watchdog
watchdog.SLACK_SECONDS = watchdog.DUMP_SECONDS = 0.1
watchdog.Watchdog(0.1).feed()
os.write(2, bytes(2**21))
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as stuck:
        try:
            assert stuck.wait(10) != 0
        finally:
            stuck.kill()
