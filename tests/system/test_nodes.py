"""One model on several machines, with the real engine in float32 and gloo."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file, save_file

from paged.commands import parse_settings
from paged_inference_engine import Engine, EngineConfig, SetupError
from paged_worker.nodes.protocol import PIECE_BYTES, VERSION, differences
from tests.engine.driving import oracle
from tests.engine.test_adapters import adapt
from tests.servers import Paged, Server, free_port, serve
from tests.system.keeping import is_alive
from tests.system.streams import Stream
from tests.system.test_resume_real import KINDS, outcome

SECRET = {"PAGED_LINK_SECRET": "between the nodes"}
ENGINE = "--device", "cpu", "--dtype", "float32", "--num-blocks", 256
REQUESTS = [KINDS["greedy"], KINDS["seeded choices"]]
ADMIN = "--admin-key", "sesame", "--max-lora-rank", 512
ADDRESSES = "10.77.0.1", "10.77.0.2"  # They exist only inside the test's namespaces, which have no route out.


@pytest.fixture(scope="module")
def alone(tiny):
    with serve(tiny, *ENGINE, *ADMIN) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(alone):
    return [outcome(Stream(alone, **body)) for body in REQUESTS]


def outcome_with_adapter(server, folder):
    assert server.post("/v1/load_lora_adapter", "sesame", lora_name="tuned", lora_path=str(folder)).is_success
    return outcome(Stream(server, **REQUESTS[0] | {"model": "tuned", "max_tokens": 20}))


def place(node_rank, address, port):
    flags = ["-tp", 2, "--nnodes", 2, "--node-rank", node_rank, "--master-addr", address, "--master-port", port]
    return [*ENGINE, *flags, *(["--headless"] if node_rank else [])]


def assert_no_token_is_lost(server, headless, fault, undisturbed):
    """Calls `fault` with the pids of the two ranks, in the middle of some streams."""
    server.wait_for(server.ready_workers)
    (leader,) = [worker["pid"] for worker in server.ready_workers()]
    (node,) = headless.process.children()
    (follower,) = node.children()
    resumes = server.metrics()["resumes"]
    streams = [Stream(server, **body).started() for body in REQUESTS]
    fault(leader, follower.pid)
    server.wait_for(lambda: not any(map(is_alive, [leader, node.pid, follower.pid])))
    server.wait_for(lambda: [worker for worker in server.ready_workers() if worker["pid"] != leader])
    assert [outcome(stream) for stream in streams] == undisturbed
    assert server.metrics()["resumes"] >= resumes + len(streams)


def kill_leader(leader, follower):
    os.kill(leader, signal.SIGKILL)


def kill_follower(leader, follower):
    os.kill(follower, signal.SIGKILL)


@pytest.mark.slow
def test_only_a_like_node_joins_and_its_death_or_a_stop_of_both_loses_no_token(tiny, alone, undisturbed, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    other = shutil.copytree(tiny, tmp_path / "other")
    tensors = load_file(tiny / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1}, other / "model.safetensors")
    master = "127.0.0.1", free_port()
    second = [*place(1, *master), *ADMIN]
    adapter = tmp_path / "adapter"
    adapt(oracle(tiny), adapter, r=512, lora_alpha=512)
    assert (adapter / "adapter_model.safetensors").stat().st_size > 2 * PIECE_BYTES

    with Server("serve", tiny, *place(0, *master), *ADMIN, env=SECRET) as server:
        with Paged("serve", copy, *second, env={"PAGED_LINK_SECRET": "another"}) as refused:
            assert refused.wait(120) == 1
            assert "check that both sides have the same --link-secret" in refused.log
        with Paged("serve", other, *second, "--block-size", 32, env=SECRET) as refused:
            assert refused.wait(120) == 1
            for log in refused.log, server.log:
                assert "node 1 was refused: the digest of the weights is " in log
                assert "; --block-size is 32 on node 1 but 16 on node 0\n" in log

        with Paged("serve", copy, *second, env=SECRET) as headless:
            assert_no_token_is_lost(server, headless, kill_follower, undisturbed)
            assert outcome_with_adapter(server, adapter) == outcome_with_adapter(alone, adapter)

            processes = [*server.process.children(recursive=True), *headless.process.children(recursive=True)]
            stream = Stream(server, **REQUESTS[0]).started()
            headless.process.terminate()
            server.process.terminate()
            assert outcome(stream) == undisturbed[0]
            assert server.wait() == headless.wait() == 0
            assert not any(is_alive(process.pid) for process in processes)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def namespaces():
    """Gives two network namespaces, joined by one cable whose ends are both named `cable`."""
    if os.geteuid():
        pytest.skip("only root can make network namespaces")
    names = [f"paged-test-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "name", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


@pytest.mark.tools
@pytest.mark.timeout(600)
def test_ranks_in_two_namespaces_equal_one_and_lose_no_token_to_a_kill_or_a_cut(
    tiny, undisturbed, namespaces, tmp_path_factory
):
    endpoint = f"ipc://{tmp_path_factory.mktemp('s')}/s"  # A socket's file reaches into a namespace from outside.
    master = ADDRESSES[0], 29501
    with (
        Paged("worker", tiny, *place(1, *master), env=SECRET, namespace=namespaces[1]) as headless,
        Paged("worker", tiny, *place(0, *master), "--bind", endpoint, env=SECRET, namespace=namespaces[0]) as first,
        Server("frontend", tiny, "--workers", endpoint, env=SECRET).wait_ready() as server,
    ):
        assert [outcome(Stream(server, **body)) for body in REQUESTS] == undisturbed

        def cut_the_cable(leader, follower):
            """No connection is closed, as when a machine loses its power."""
            ip("-n", namespaces[1], "link", "set", "cable", "down")
            server.wait_for(lambda: not is_alive(leader) and not is_alive(follower))
            assert "Node 1 is lost" in first.log
            ip("-n", namespaces[1], "link", "set", "cable", "up")

        for fault in cut_the_cable, kill_leader, kill_follower:
            assert_no_token_is_lost(server, headless, fault, undisturbed)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("-n 2", "--nnodes needs the same --link-secret"),
        ("-n 2 -r 2 --headless", "--node-rank 2 must be below --nnodes 2"),
        ("-n 2 -r 1", "add --headless to --node-rank 1"),
        ("--headless", "--headless is only for a --node-rank above 0"),
        ("-n 2 --link-secret s --kv-offloading-size 1", "--kv-offloading-size needs all ranks on one machine"),
        ("-n 2 --link-secret s --standby", "--standby needs all ranks on one machine"),
        ("-n 2 --link-secret s --master-addr 0.0.0.0", "give node 0's address on every machine"),
        ("-n 2 --link-secret s -dp 2", "takes neither --dp nor `models`"),
    ],
)
def test_a_line_that_cannot_span_machines_is_refused(line, error):
    with pytest.raises(SetupError, match=error):
        parse_settings("serve", ["model", "-tp", "2", *line.split()])


def test_the_engine_refuses_nodes_that_do_not_divide_its_ranks_or_have_no_link(tiny):
    with pytest.raises(SetupError, match="--nnodes 2 does not divide --tp 1"):
        Engine.check(tiny, EngineConfig(device="cpu", nnodes=2))
    with pytest.raises(SetupError, match="only a server can span machines"):
        Engine.load(tiny, EngineConfig(device="cpu", tensor_parallel_size=2, nnodes=2))


def test_another_release_is_named_without_the_settings_that_came_with_it():
    named = differences({VERSION: "0.2.0"}, {VERSION: "0.3.0", "--new": "1"}, node_rank=3)
    assert named == ["the version of paged-serving is 0.3.0 on node 3 but 0.2.0 on node 0"]
