"""Adapters that an admin loads into a running server. On the fake engine, each answers in an alphabet of its own."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fake_engine.fake_engine import expected_text
from tests.servers import Paged, Server, bearer, free_endpoint, serve, wait_until
from tests.system.streams import Stream, busiest
from tests.system.test_adapters import fake_adapter

KEY = "admin"
TENANTS = """
- {name: team, keys: [team], admin: true, models: [one, team-adapter]}
- {name: root, keys: [admin], admin: true}
"""


def load(server, name, folder, key=KEY, **more):
    return server.post("/v1/load_lora_adapter", key, lora_name=name, lora_path=str(folder), **more)


def unload(server, name, key=KEY):
    return server.post("/v1/unload_lora_adapter", key, lora_name=name)


def answer(server, name):
    return server.post("/generate", KEY, model=name, prompt="Hi", temperature=0, max_tokens=5)


def speaks(server, name, alphabet):
    return answer(server, name).json().get("text") == expected_text("Hi", 5, alphabet=alphabet)


def parents(server):
    return {each["id"]: each["parent"] for each in server.get("/v1/models", headers=bearer(KEY)).json()["data"]}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def server(model, cache, tmp_path_factory):
    given = fake_adapter(tmp_path_factory.mktemp("given") / "adapter", "A")
    flags = "--served-model-name", "base", "--admin-key", KEY, "--lora-modules", f"given={given}"
    with serve(model, *flags, fake=True, env={"XDG_CACHE_HOME": str(cache)}) as server:
        yield server


def test_a_name_is_served_from_its_load_to_its_unload(server, tmp_path):
    folder = fake_adapter(tmp_path / "adapter", "!")
    assert load(server, "signs", folder, key=None).status_code == 403
    assert answer(server, "signs").status_code == 404
    assert load(server, "signs", folder).status_code == 200
    assert speaks(server, "signs", "!") and speaks(server, "base", "a")
    assert parents(server)["signs"] == "base"
    assert str(tmp_path) not in server.get("/v1/models").text
    assert unload(server, "signs", key=None).status_code == 403
    assert unload(server, "signs").status_code == 200
    assert (answer(server, "signs").status_code, unload(server, "signs").status_code) == (404, 404)
    assert "signs" not in parents(server)


def test_a_bad_load_names_its_cause_and_changes_nothing(server, tmp_path):
    good = fake_adapter(tmp_path / "good", "!")
    assert load(server, "kept", good).status_code == 200
    cut_short = fake_adapter(tmp_path / "cut", "A")
    os.truncate(cut_short / "adapter_model.safetensors", 20)
    for name, folder, cause in [
        ("kept", tmp_path / "missing", "does not exist"),
        ("kept", tmp_path, "found no adapter_config.json"),
        ("kept", cut_short, "adapter_model.safetensors"),
        ("kept", "a\0b", "printable"),
        ("base", good, "is the name of a model"),
        ("two\nlines", good, "printable"),
    ]:
        refusal = load(server, name, folder)
        assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]
        assert "paged/adapters" not in refusal.text  # It names the admin's files, and not the copy.
    assert unload(server, "base").status_code == 400
    assert speaks(server, "kept", "!") and speaks(server, "base", "a")


def test_streams_keep_their_content_through_a_new_load_an_unload_and_a_kill(server, tmp_path):
    """The trainer has overwritten the first folder and deleted the second by the time that the worker dies."""
    folder = fake_adapter(tmp_path / "adapter", "!")
    load(server, "policy", folder)
    streams = {
        alphabet: Stream(server, model=name, prompt="Hi", max_tokens=300).started()
        for name, alphabet in [("policy", "!"), ("given", "A")]
    }
    shutil.rmtree(folder)
    load(server, "policy", fake_adapter(folder, "0"))
    streams["0"] = Stream(server, model="policy", prompt="Hi", max_tokens=300).started()
    shutil.rmtree(folder)
    assert unload(server, "given").status_code == 200
    os.kill(busiest(server), signal.SIGKILL)
    for alphabet, stream in streams.items():
        assert stream.ended().text() == expected_text("Hi", 300, alphabet=alphabet)
    assert server.metrics()["resumes"] == 3
    assert len({event["system_fingerprint"] for stream in streams.values() for event in stream.events}) == 3
    assert speaks(server, "policy", "0") and answer(server, "given").status_code == 404


@pytest.mark.slow
def test_a_copy_is_deleted_once_no_name_and_no_stream_needs_it(model, tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    def alphabets_kept():
        return {file.read_bytes()[-1:] for file in tmp_path.glob("cache/paged/adapters/*/*.safetensors")}

    with serve(model, "--admin-key", KEY, fake=True, env=variables) as server:
        load(server, "policy", fake_adapter(tmp_path / "streamed", "!"))
        stream = Stream(server, model="policy", prompt="Hi", max_tokens=400).started()
        server.post("/pause", KEY)
        load(server, "policy", fake_adapter(tmp_path / "unused", "0"))
        load(server, "policy", fake_adapter(tmp_path / "present", "A"))
        wait_until(lambda: b"0" not in alphabets_kept(), 60)
        assert alphabets_kept() == {b"!", b"A"}
        server.post("/resume", KEY)
        assert stream.ended().text() == expected_text("Hi", 400, alphabet="!")
        wait_until(lambda: alphabets_kept() == {b"A"}, 60)


@pytest.mark.slow
def test_a_load_outlasts_a_kill_and_reaches_other_frontends_and_machines(model, tmp_path):
    """Each worker has a cache of its own, as on a machine of its own."""
    endpoint = free_endpoint()
    folder = fake_adapter(tmp_path / "adapter", "!")

    def worker(machine, *flags, **variables):
        variables["XDG_CACHE_HOME"] = str(tmp_path / machine)
        return Paged("worker", model, "--bind", endpoint, *flags, fake=True, env=variables)

    def frontend():
        return Server("frontend", model, "--workers", endpoint, "--admin-key", KEY)

    with frontend() as first, frontend() as second, ThreadPoolExecutor() as threads:
        with worker("without room"):
            first.wait_ready()
            assert "--max-lora-rank" in load(first, "signs", folder).json()["error"]["message"]
        with worker("dies", "--enable-lora", FAKE_ADAPTER_SECONDS="60"):
            loading = threads.submit(load, first, "signs", folder)
            wait_until(lambda: list(tmp_path.glob("dies/paged/adapters/*/*.safetensors")))
        with worker("replaces", "--enable-lora"):
            assert loading.result().status_code == 200
            second.wait_ready()
            assert speaks(second, "signs", "!")
        with worker("later", "--enable-lora"), frontend() as third:
            assert speaks(third.wait_ready(), "signs", "!")
        wait_until(lambda: not first.ready_workers())
        with worker("without room"):
            assert "no worker has room" in answer(first.wait_ready(), "signs").text
        shutil.rmtree(folder)
        fake_adapter(folder, "A")
        wait_until(lambda: not first.ready_workers())
        with worker("too late", "--enable-lora") as last:
            refusal = answer(first, "signs")
            assert refusal.status_code == 503 and "must load it again" in refusal.text
            assert str(tmp_path) not in refusal.text and "have changed" in last.log
            assert load(second, "signs", folder).status_code == 200
            wait_until(lambda: speaks(first, "signs", "A"))


@pytest.mark.slow
def test_with_several_models_an_admin_names_one_that_its_tenant_may_use(model, tmp_path):
    (tmp_path / "tenants.yaml").write_text(TENANTS)
    entries = "".join(f"  - {{model: {model}, served-model-name: {name}}}\n" for name in ("one", "two"))
    (tmp_path / "config.yaml").write_text(f"models:\n{entries}")
    flags = "--config", tmp_path / "config.yaml", "--tenants", tmp_path / "tenants.yaml"
    folder = fake_adapter(tmp_path / "adapter", "!")
    with Server("serve", *flags, fake=True, env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
        server.wait_for(lambda: server.get("/health").status_code == 200)
        assert "say in `model`" in load(server, "signs", folder).text
        assert load(server, "signs", folder, model="two").status_code == 200
        assert load(server, "signs", folder).status_code == 200  # The name says which model it is.
        assert "another model's adapter" in load(server, "signs", folder, model="one").text
        assert load(server, "signs", folder, key="team").status_code == 403
        assert unload(server, "signs", key="team").status_code == 404
        assert load(server, "team-adapter", folder, key="team", model="two").status_code == 404
        assert load(server, "team-adapter", folder, key="team").status_code == 200
        assert parents(server) == {"one": None, "two": None, "signs": "two", "team-adapter": "one"}
        assert speaks(server, "signs", "!") and speaks(server, "team-adapter", "!")
