"""The keeper, its standby, and the supervisor of `paged worker`, on the fake engine."""

import os
import signal
import socket
import stat
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from paged.probe import ask
from paged_inference_engine.api import SetupError
from tests.servers import Paged, Server, free_endpoint, free_port, serve, wait_until
from tests.system.keeping import is_alive, needs_linux, segments_of, with_standbys
from tests.system.streams import Stream, check_all, start_streams

pytestmark = [pytest.mark.slow, needs_linux]

STANDBY = "--standby", "--device", "cpu"
GPU_STANDBY = "--standby", "--device", "cuda"  # The fake engine needs no GPU for it.
HOST_KV = "--kv-offloading-size", 0.01


on_both_devices = pytest.mark.parametrize("standby", [STANDBY, GPU_STANDBY], ids=["forked", "lent"])


@on_both_devices
def test_the_standby_takes_over_however_the_worker_ends_and_the_model_is_loaded_once(model, standby):
    with serve(model, *standby, "--step-timeout", 1.5, "--shutdown-timeout", 0, fake=True) as server:
        for count, fault in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], 1):
            (before,) = with_standbys(server)
            streams = start_streams(server, 2, max_tokens=100)
            os.kill(before["pid"], fault)
            check_all(streams)
            server.wait_for(lambda before=before: not is_alive(before["pid"]))
            (after,) = with_standbys(server)
            assert after["pid"] == before["standby_pid"] != after["standby_pid"]
            assert server.metrics()["takeovers"] == count
        assert server.series("paged_ready_workers") == server.series("paged_standby_ready") == [1]

        assert "crash" in Stream(server, prompt="fault", max_tokens=1, stream=False).ended().lines[0]
        assert server.log.count("Starting a worker") == 1


def test_a_lost_standby_disturbs_nothing_and_a_lost_keeper_costs_a_restart(model):
    with serve(model, *STANDBY, fake=True) as server:
        for fault in signal.SIGKILL, signal.SIGSTOP:
            (before,) = with_standbys(server)
            os.kill(before["standby_pid"], fault)
            server.wait_for(lambda before=before: not is_alive(before["standby_pid"]))
            assert with_standbys(server)[0]["pid"] == before["pid"]

        (before,) = with_standbys(server)
        streams = start_streams(server, 2)
        psutil.Process(before["pid"]).parent().kill()
        check_all(streams)
        assert not is_alive(before["pid"]) and not is_alive(before["standby_pid"])
        assert server.metrics()["takeovers"] == 0
        assert server.log.count("Starting a worker") == 2


@pytest.mark.parametrize("flags", [STANDBY, HOST_KV], ids=["a standby", "host memory"])
def test_paged_worker_replaces_its_worker_and_drains_when_every_process_is_signalled(model, flags, tmp_path_factory):
    endpoint = free_endpoint() if flags == STANDBY else f"ipc://{tmp_path_factory.mktemp('s')}/s"
    with (
        Paged("worker", model, "--bind", endpoint, *flags, fake=True, env={"FAKE_LOAD_SECONDS": "1"}) as worker,
        Server("frontend", model, "--workers", endpoint).wait_ready() as server,
    ):
        streams = start_streams(server, 1)
        os.kill(server.ready_workers()[0]["pid"], signal.SIGKILL)
        check_all(streams)

        processes = [worker.process, *worker.process.children(recursive=True)]
        streams = start_streams(server, 1)
        for process in processes:
            process.terminate()
        check_all(streams)
        assert worker.wait() == 0
        assert server.metrics()["resumes"] == 1
        assert not any(is_alive(process.pid) for process in processes)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_paged_workers_ipv6_port_takes_ipv4_too_and_it_logs_only_a_wrong_secret(model):
    def answers(secret):
        with suppress(SetupError):
            return ask(f"tcp://127.0.0.1:{port}", secret)

    def hangs_up():
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True

    port = free_port()
    flags = "--bind", f"tcp://[::ffff:127.0.0.1]:{port}", "--link-secret", "right"  # Unlike [::], it stays on loopback.
    with Paged("worker", model, *flags, *HOST_KV, fake=True) as worker:
        worker.wait_for(hangs_up)
        worker.wait_for(lambda: answers("right"))
        assert "Refused a connection" not in worker.log
        assert not answers("wrong")
        worker.wait_for_log("Refused a connection: the handshake failed")


def loans_held_by(process):
    return sum("fake-weights" in str(path.readlink()) for path in Path(f"/proc/{process.pid}/fd").iterdir())


def test_a_standby_that_cannot_start_disturbs_nothing_and_a_death_then_costs_a_restart(model, tmp_path):
    crowded = tmp_path / "crowded"
    with serve(model, *GPU_STANDBY, fake=True, env={"FAKE_CROWDED_FILE": str(crowded)}) as server:
        (first,) = with_standbys(server)
        worker = psutil.Process(first["pid"])
        assert loans_held_by(worker.parent()) == 1
        assert loans_held_by(worker) == loans_held_by(psutil.Process(first["standby_pid"])) == 0

        crowded.touch()
        os.kill(first["standby_pid"], signal.SIGKILL)
        server.wait_for_log("Cannot start a standby (too little memory on cuda); trying again in 15 s")
        server.wait_for(lambda: server.series("paged_standby_ready") == [0])
        streams = start_streams(server, 2)
        worker.kill()
        check_all(streams)
        assert server.log.count("Starting a worker") == 2


def test_a_worker_that_has_no_room_for_a_standby_is_restarted_as_any_other(model):
    with serve(model, *GPU_STANDBY, fake=True, env={"FAKE_NO_ROOM": "1"}) as server:
        (first,) = server.ready_workers()
        streams = start_streams(server, 2)
        assert len(psutil.Process(first["pid"]).parent().children()) == 1
        os.kill(first["pid"], signal.SIGKILL)
        check_all(streams)
        assert "was ended by signal 9" in server.log
        assert server.metrics()["takeovers"] == 0


@on_both_devices
def test_a_keeper_shows_that_it_is_loading_and_says_why_it_cannot_start(model, tmp_path, standby):
    with Server("serve", model, *standby, fake=True, env={"FAKE_LOAD_SECONDS": "60"}) as server:
        server.wait_for(lambda: [worker["state"] for worker in server.metrics()["workers"]] == ["loading"])
        processes = server.process.children(recursive=True)
        server.process.terminate()
        assert server.wait() == 0
        wait_until(lambda: not any(is_alive(process.pid) for process in processes))
    with Paged("worker", tmp_path / "nothing", "--bind", free_endpoint(), *standby, fake=True) as worker:
        assert worker.wait() == 1
        assert worker.log.startswith("error: ") and "nothing" in worker.log


@pytest.mark.parametrize("standby", [(), GPU_STANDBY], ids=["alone", "with a standby"])
def test_host_memory_is_private_and_outlives_every_kill_but_one_for_lack_of_memory(model, tmp_path, standby):
    def kill_worker():
        (worker,) = with_standbys(server) if standby else server.wait_for(server.ready_workers)
        streams = start_streams(server, 1, max_tokens=100)
        os.kill(worker["pid"], signal.SIGKILL)
        check_all(streams)

    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "memory.events").write_text("oom 5\noom_kill 5\n")
    with serve(model, *HOST_KV, *standby, fake=True, env={"FAKE_CGROUP": str(tmp_path)}) as server:
        (segment,) = segments_of(server)
        assert stat.S_IMODE(segment.stat().st_mode) == 0o600
        kill_worker()
        kill_worker()
        assert segment.stat().st_blocks > 0 and "Memory has run out" not in server.log

        (tmp_path / "memory.events").write_text("oom 6\noom_kill 6\n")
        kill_worker()
        server.wait_for_log("Memory has run out")
        (worker,) = server.wait_for(server.ready_workers)
        assert psutil.Process(worker["pid"]).ppid() == server.process.pid
        assert segment.stat().st_blocks == 0
