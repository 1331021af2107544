"""Tenants on a real server: who gets in, what each may use, and how they share the queue."""

import json
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import pytest

from paged_common.link.ordering import queue_key
from paged_frontend.workers import line
from paged_frontend.workers.dispatch import Dispatcher
from tests.servers import bearer, serve
from tests.system.streams import Stream, check_all, raw_request
from tests.system.test_adapters import fake_adapter

# Each tenant's key is its name with `-key` after it.
TENANTS = """
- {name: bulk, keys: [bulk-key]}
- {name: chat, keys: [chat-key]}
- {name: third, keys: [third-key]}
- {name: fourth, keys: [fourth-key]}
- {name: urgent, keys: [urgent-key], min_priority: -5}
- {name: capped, keys: [capped-key, capped-key-2], max_concurrent_requests: 2}
- {name: plain, keys: [plain-key], models: [alias]}
- {name: tuned, keys: [tuned-key], models: [upper]}
- {name: ops, keys: [ops-key], admin: true, models: [absent]}
"""
ENDLESS = {"prompt": "endless", "max_tokens": 24_000}  # It outlasts the test.
SHORT = {"prompt": "Hi", "max_tokens": 3}


@contextmanager
def serve_tenants(model, folder, *flags, text=TENANTS):
    (folder / "tenants.yaml").write_text(text)
    usual = "--tenants", folder / "tenants.yaml", "--max-model-len", 100_000, "--log-format", "json"
    with serve(model, *usual, *flags, fake=True) as server:
        yield server


@pytest.fixture(scope="module")
def shared_server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    names = "--served-model-name", "base", "alias", "--lora-modules", f"upper={fake_adapter(folder / 'upper', 'A')}"
    sizes = "--max-num-seqs", 4, "--max-queued-requests", 20
    with serve_tenants(model, folder, *names, *sizes, "--admin-key", "root-key") as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.wait_idle()
    return shared_server


def hold_open(stack, server, key, *, running=0, waiting=0, **fields):
    """Sends endless requests, which are either the first to run or the first to wait, and sees them do that."""
    clients = [stack.enter_context(raw_request(server, key, **ENDLESS, **fields)) for _ in range(running + waiting)]
    server.wait_for(lambda: server.metrics()["running" if running else "waiting"] == len(clients))
    return clients


def records(server, message):
    return [record for record in map(json.loads, server.log.splitlines()) if record["message"] == message]


def test_only_listed_keys_get_in(server):
    statuses = {key: server.post("/generate", key, **SHORT).status_code for key in (None, "bulk", "chat-key")}
    assert statuses == {None: 401, "bulk": 401, "chat-key": 200}
    assert server.post("/generate", "root-key", **SHORT).status_code == 200


def test_only_admin_keys_may_change_the_server(server):
    statuses = [server.post("/reset_prefix_cache", key).status_code for key in (None, "chat-key", "root-key")]
    assert statuses == [401, 403, 200]
    assert server.post("/reset_prefix_cache", "ops-key").status_code == 404  # It is an admin, but of no model here.


def test_a_tenant_sees_and_uses_only_its_models(server):
    def listed(key):
        return [each["id"] for each in server.get("/v1/models", headers=bearer(key)).json()["data"]]

    def answer(key, model):
        reply = server.post("/v1/completions", key, model=model, **SHORT)
        return reply.json().get("model", reply.status_code)

    assert [listed(f"{name}-key") for name in ("chat", "plain", "tuned", "ops")] == [
        ["base", "alias", "upper"],
        ["base", "alias"],
        ["upper"],
        [],
    ]
    assert [answer("plain-key", model) for model in (None, "base", "upper")] == ["base", "base", 404]
    assert [answer("tuned-key", model) for model in (None, "base", "upper")] == ["upper", 404, "upper"]
    assert answer("ops-key", None) == 404
    question = {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "So?"}}}
    forbidden = server.post("/v1/systemone", "plain-key", model="upper", **question)
    unknown = server.post("/v1/systemone", "plain-key", model="lower", **question)
    assert (forbidden.status_code, unknown.status_code) == (404, 404)
    assert forbidden.json()["error"]["message"].replace("upper", "lower") == unknown.json()["error"]["message"]
    assert server.post("/v1/systemone", "tuned-key", model="jev-latest", **question).json()["model"] == "upper"
    assert server.get("/v1/models/upper", headers=bearer("plain-key")).status_code == 404


def test_a_tenant_at_its_limit_gets_429_until_a_request_ends(server):
    with ExitStack() as stack:
        first, _ = hold_open(stack, server, "capped-key", running=2)
        refused = server.post("/generate", "capped-key-2", **SHORT)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "max_concurrent_requests of 2" in refused.json()["error"]["message"]
        assert server.series("paged_refusals_total", reason="tenant_limit") == [1]
        assert server.post("/generate", "chat-key", **SHORT).status_code == 200
        first.close()
        server.wait_for(lambda: server.metrics()["running"] == 1)
        assert server.post("/generate", "capped-key", prompt="Hi", max_tokens=-1).status_code == 400
        assert {server.post("/generate", "capped-key", **SHORT).status_code for _ in range(5)} == {200}


def test_a_tenant_that_fills_the_slots_and_the_queue_holds_up_no_other(server):
    with ExitStack() as stack:
        hold_open(stack, server, "bulk-key", running=4, priority=-100)
        hold_open(stack, server, "bulk-key", waiting=20, priority=-100)
        assert server.post("/generate", "bulk-key", **SHORT).status_code == 429
        check_all([Stream(server, key="chat-key", **SHORT) for _ in range(3)])


def test_tenants_take_turns_and_only_some_may_be_urgent(model, tmp_path):
    """There are more tenants than the worker has room for, and those that came first have older requests."""
    senders = [(name, -9) for name in ("bulk", "chat", "third", "fourth") for _ in range(4)] + [("urgent", -9)]
    with serve_tenants(model, tmp_path, "--max-num-seqs", 1) as server:
        streams = []
        with ExitStack() as stack:
            hold_open(stack, server, "capped-key", running=1)
            for name, priority in senders:
                streams.append(Stream(server, key=f"{name}-key", prompt="wait", max_tokens=10, priority=priority))
                server.wait_for(lambda: server.metrics()["waiting"] == len(streams))
        check_all(streams)
        order = [record["tenant"] for record in records(server, "Request completed")]
    assert order[0] == "urgent"
    for served in range(1, len(order)):
        counts = [order[: served + 1].count(name) for name in ("bulk", "chat", "third", "fourth")]
        assert max(counts) - min(counts) <= 2, order


def test_passing_over_the_queue_costs_no_more_with_many_tenants(monkeypatch):
    """A draining worker takes no new request, so the whole queue is passed over after each of its steps."""
    roster = Mock(linked=["a draining worker"], eligible=Mock(return_value=[]))
    dispatcher = Dispatcher(roster)
    for arrival in range(300):
        key = queue_key(interrupted=False, priority=0, held=0, arrival=arrival)
        dispatcher.line.update(Mock(tenant=f"tenant {arrival % 100}", key=key, queued=1, placed=()))
    monkeypatch.setattr(line, "turn_of", Mock(wraps=line.turn_of))
    dispatcher.run()
    assert roster.eligible.call_count == line.turn_of.call_count == 300


def test_logs_and_counters_name_the_tenant_to_those_who_may_know(server):
    assert server.post("/generate", "third-key", prompt="12345", max_tokens=7).is_success
    assert server.post("/generate", "third-key", prompt=5).status_code == 400
    for key in "third-key", "ops-key", "root-key":
        assert server.series("paged_prompt_tokens_total", key, tenant="third") == [5]
        assert server.series("paged_generated_tokens_total", key, tenant="third") == [7]
    total = sum(server.series("paged_generated_tokens_total", "ops-key"))
    assert server.series("paged_generated_tokens_total") == [total] == [server.metrics()["generated_tokens"]]
    for key in None, "chat-key":
        assert "third" not in server.get("/metrics", headers=bearer(key)).text
    assert records(server, "Request completed")[-1]["tenant"] == "third"
    assert records(server, "Request refused")[-1]["tenant"] == "third"
    assert "-key" not in server.log + server.get("/metrics", headers=bearer("ops-key")).text


@pytest.mark.slow
def test_every_process_follows_the_file_and_keeps_the_last_good_one(model, tmp_path):
    def statuses(key):
        return {server.post("/generate", key, **SHORT).status_code for _ in range(8)}

    def change(edit, logged):
        wanted = server.log.count(logged) + 2
        edit()
        server.wait_for(lambda: server.log.count(logged) == wanted)

    def swap_link():  # Kubernetes updates a mounted Secret in this way.
        (tmp_path / "next").write_text("- {name: app, keys: [second]}")
        (tmp_path / "link").symlink_to("next")
        (tmp_path / "link").replace(path)

    path = tmp_path / "tenants.yaml"
    with serve_tenants(model, tmp_path, "--api-server-count", 2, text="- {name: app, keys: [first]}") as server:
        server.wait_for(lambda: server.log.count("is ready") == 2)
        stream = Stream(server, key="first", prompt="long", max_tokens=600).started()
        change(swap_link, "again; tenants: 1")
        assert (statuses("first"), statuses("second")) == ({401}, {200})
        stream.check()
        change(lambda: path.write_text("- {name: app, keys: [sesame"), "is not YAML")
        change(path.unlink, "No such file")
        assert statuses("second") == {200} and "sesame" not in server.log
        change(lambda: path.write_text("[]"), "again; tenants: 0")
        assert statuses("second") == statuses(None) == {401}
        assert server.series("paged_generated_tokens_total") == [600 + 16 * 3]
