"""Other weights at run time, and sleep, through real servers. The fake engine's weights are its alphabet."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.fake_engine.fake_engine import expected_text
from tests.servers import Paged, Server, byte_model, free_endpoint, serve
from tests.system.streams import Stream, check_all
from tests.system.test_admin import KEY, SHORT, wait_for_heartbeats

pytestmark = pytest.mark.slow

UPDATE = "/update_weights_from_disk"


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def save(folder, alphabet):
    """Saves weights as a trainer does, perhaps over earlier ones."""
    shutil.rmtree(folder, ignore_errors=True)
    return str(byte_model(folder, alphabet))


def update(server, folder):
    return server.post(UPDATE, KEY, model_path=str(folder))


def short_text(alphabet):
    return expected_text(SHORT["prompt"], SHORT["max_tokens"], alphabet=alphabet)


def answer(server):
    return server.post("/v1/completions", temperature=0, **SHORT).json()


def answers_with(server, alphabet):
    return answer(server)["choices"][0]["text"] == short_text(alphabet)


def is_sleeping(server):
    return server.get("/is_sleeping").json()["is_sleeping"]


def kill_worker(server):
    """Returns once its replacement has linked."""
    [pid] = [worker["pid"] for worker in server.ready_workers()]
    os.kill(pid, signal.SIGKILL)
    server.wait_for(lambda: [worker for worker in server.ready_workers() if worker["pid"] != pid])


def wait_for_order(server, count=1):
    server.wait_for(lambda: server.log.count("is to serve the weights") >= count)


def test_open_replies_finish_while_new_ones_wait_at_every_frontend_and_worker(model, tuned, background):
    endpoints = [free_endpoint(), free_endpoint()]
    with ExitStack() as stack:
        flags = "--max-num-seqs", 2
        for endpoint in endpoints:
            stack.enter_context(Paged("worker", model, "--bind", endpoint, *flags, fake=True))
        flags = "--workers", ",".join(endpoints), "--admin-key", KEY, "--resume-timeout", 0.2
        first, second = (stack.enter_context(Server("frontend", model, *flags)) for _ in range(2))
        first.wait_ready(2)
        second.wait_ready(2)
        before = answer(second)["system_fingerprint"]
        assert first.post(UPDATE, model_path=str(tuned)).status_code == 403

        # Two of its choices have no slot yet, and belong to the old weights all the same.
        old = Stream(second, prompt="open", max_tokens=250, n=6, temperature=1, seed=0).started()
        updating = background(update, first, tuned)
        wait_for_order(second)
        new = [Stream(server, **SHORT) for server in (first, second) for _ in range(3)]
        old.wait_for_more(20)
        assert not updating.done() and not any(stream.text() for stream in new)

        assert updating.result().json()["success"]
        assert all(len(old.ended().text(index)) == 250 and old.text(index).islower() for index in range(6))
        assert [stream.ended().text() for stream in new] == [short_text("A")] * 6
        assert new[0].events[0]["system_fingerprint"] != before

        assert update(second, model).is_success
        assert answers_with(first, "a") and answer(first)["system_fingerprint"] == before


def test_bad_files_change_nothing_and_a_replacement_gets_the_ordered_weights(model, tmp_path, background):
    latest = tmp_path / "latest"
    variables = {"FAKE_UPDATE_SECONDS": "1.6", "FAKE_FULL_CARD": "1"}  # An update outlasts --step-timeout.
    with serve(model, "--admin-key", KEY, "--step-timeout", 1, fake=True, env=variables) as server:
        [pid] = [worker["pid"] for worker in server.ready_workers()]
        stream = Stream(server, prompt="open", max_tokens=100).started()
        save(tmp_path / "broken", "!")
        cut = byte_model(tmp_path / "cut") / "model.safetensors"
        cut.write_bytes(cut.read_bytes()[:-9])
        for name, cause in {"missing": "does not exist", "broken": "not finite", "cut": "model.safetensors"}.items():
            refusal = update(server, tmp_path / name)
            assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]
        stream.check()

        assert update(server, save(tmp_path / "first", "A")).is_success and answers_with(server, "A")
        assert [worker["pid"] for worker in server.ready_workers()] == [pid]

        # The replacement starts on `a`, finishes the reply on `A`, and only then loads `B`.
        stream = Stream(server, prompt="open", max_tokens=300).started()
        updating = background(update, server, save(latest, "B"))
        wait_for_order(server, 2)
        kill_worker(server)
        assert stream.ended().text() == expected_text("open", 300, alphabet="A")
        assert updating.result().is_success and answers_with(server, "B")

        # A replacement must not serve what no admin has ordered.
        save(latest, "C")
        kill_worker(server)
        server.wait_for(lambda: "admin must update" in server.get("/health").text)
        waiting = Stream(server, **SHORT)
        assert update(server, latest).is_success
        assert waiting.ended().text() == short_text("C") and server.get("/health").is_success


@pytest.fixture(scope="module")
def trainer_file(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer") / "holds the card"


@pytest.fixture(scope="module")
def sleeper(model, trainer_file):
    flags = "--admin-key", KEY, "--resume-timeout", 0.2
    with serve(model, *flags, fake=True, env={"FAKE_TRAINER_FILE": str(trainer_file)}) as server:
        yield server


@pytest.fixture
def server(sleeper, model):
    assert sleeper.post("/wake_up", KEY).is_success and update(sleeper, model).is_success
    return sleeper


@pytest.mark.parametrize("level", [0, 1, 2])
def test_requests_wait_out_a_sleep_and_probes_pass(server, level):
    streams = [Stream(server, prompt="open", max_tokens=150).started()]
    assert server.post(f"/sleep?level={level}", KEY).json() == {"status": "asleep"}
    generated = server.metrics()["generated_tokens"]
    streams.append(Stream(server, **SHORT))
    if level == 1:
        kill_worker(server)
    wait_for_heartbeats(server, streams[-1])
    assert is_sleeping(server) and server.get("/health").is_success
    assert server.metrics()["generated_tokens"] == generated

    if level:
        assert server.post("/wake_up?tags=weights", KEY).json() == {"status": "asleep"} and is_sleeping(server)
    assert server.post("/wake_up?tags=kv_cache&tags=scheduling", KEY).json() == {"status": "awake"}
    assert not is_sleeping(server)
    check_all(streams)


def test_a_worker_that_cannot_wake_stays_asleep_until_it_is_asked_again(server, trainer_file):
    for path, param in {"/sleep?level=3": "level", "/sleep?mode=abort": "mode", "/wake_up?tags=all": "tags"}.items():
        assert server.post(path, KEY).json()["error"]["param"] == param
    assert "?tags=" in server.post("/wake_up", KEY, tags=["weights"]).json()["error"]["message"]
    assert server.post("/sleep").status_code == server.post("/wake_up").status_code == 403
    assert server.post("/sleep", KEY).is_success
    trainer_file.touch()
    stream = Stream(server, **SHORT)
    refusal = server.post("/wake_up", KEY)
    assert refusal.status_code == 503 and "too little free memory" in refusal.text
    wait_for_heartbeats(server, stream)
    assert is_sleeping(server)
    trainer_file.unlink()
    assert server.post("/wake_up", KEY).is_success
    stream.check()


@pytest.mark.parametrize(
    ("halt", "go_on"), [("/pause", "/resume"), ("/sleep", "/wake_up"), ("/sleep?level=2", "/wake_up")]
)
def test_an_update_returns_while_open_replies_are_halted_and_they_keep_their_weights(server, tuned, halt, go_on):
    old = Stream(server, prompt="open", max_tokens=150).started()
    assert server.post(halt, KEY).is_success
    new = Stream(server, **SHORT)
    assert update(server, tuned).is_success
    assert server.post(go_on, KEY).is_success
    old.check()
    assert new.ended().text() == short_text("A")


@pytest.mark.parametrize("wakes_weights_first", [False, True])
def test_a_trainer_may_save_over_the_weights_that_a_sleep_has_dropped(server, tmp_path, wakes_weights_first):
    assert update(server, save(tmp_path, "A")).is_success and server.post("/sleep?level=2", KEY).is_success
    save(tmp_path, "B")
    if wakes_weights_first:
        assert server.post("/wake_up?tags=weights", KEY).is_success
    assert update(server, tmp_path).is_success and server.post("/wake_up", KEY).is_success
    assert answers_with(server, "B")

    assert server.post("/sleep?level=2", KEY).is_success
    save(tmp_path, "C")
    refusal = server.post("/wake_up", KEY)
    assert refusal.status_code == 503 and "have been changed" in refusal.text
    assert server.post("/v1/completions", **SHORT).status_code == 503
    assert update(server, tmp_path).is_success and answers_with(server, "C")


def test_a_sleep_does_not_return_early_because_its_worker_fell_silent(model, tmp_path):
    with serve(model, "--admin-key", KEY, fake=True, env={"FAKE_SLOW_SLEEP_FILE": str(tmp_path / "freed")}) as server:
        assert server.post("/sleep", KEY).is_success and (tmp_path / "freed").exists()
        assert "is gone" in server.log
