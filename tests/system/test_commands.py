"""The commands as a person meets them: start-up, mistakes, signals and supervision."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version

import psutil
import pytest

from tests.servers import Paged, Server, free_endpoint, free_port, serve, wait_until
from tests.system.streams import check_all, start_streams


def gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


def complaint(*arguments, **options):
    """The one line of a command that must fail."""
    with Paged(*arguments, **options) as command:
        assert command.wait() != 0
        assert "Traceback" not in command.log
        (line,) = [line for line in command.log.splitlines() if "error: " in line]
        return line


def test_help_imports_nothing_heavy():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "paged", "--help"], capture_output=True, text=True)
    assert "serve" in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "cyclopts" in imported and imported.isdisjoint({"torch", "fastapi", "pydantic", "zmq", "huggingface_hub"})


def test_version():
    with Paged("--version") as command:
        assert (command.wait(), command.log.strip()) == (0, version("paged-serving"))


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["serve", "--max-model-length", "9"], {}, "--max-model-len?"),
        (["serve"], {"PAGED_MAX_MODEL_LENGTH": "9"}, "did you mean PAGED_MAX_MODEL_LEN?"),
        (["serve", "--tp", "0"], {}, "--tensor-parallel-size (PAGED_TENSOR_PARALLEL_SIZE) cannot be 0"),
        (["serve", "./no such model", "--port", "0"], {}, "no such model does not exist"),
        (["serve", "org/model", "--grpc"], {}, "--grpc cannot be used: only HTTP on a TCP port is served"),
        (["probe", "nowhere"], {}, "tcp://HOST:PORT"),
    ],
)
def test_a_mistake_is_one_line_with_the_remedy(arguments, variables, words):
    assert words in complaint(*arguments, env=variables)


def test_a_busy_port(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "choose another --port" in complaint("serve", model, "--port", port, fake=True)
        assert "choose another --bind" in complaint("worker", model, "--bind", f"tcp://127.0.0.1:{port}", fake=True)


def test_a_busy_ipc_path(model):
    with tempfile.TemporaryDirectory() as folder, socket.create_server(f"{folder}/s", family=socket.AF_UNIX):
        assert "choose another --bind" in complaint("worker", model, "--bind", f"ipc://{folder}/s", fake=True)


@pytest.mark.slow
def test_a_first_load_that_fails_ends_the_server_with_its_cause(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    assert "too little memory" in complaint("serve", folder, "--port", 0, "--num-blocks", 2**34)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "safetensors" in complaint("serve", folder, "--port", 0, "--dp", 2)


def test_start_up_ends_with_a_summary_and_a_command_that_works(model, tmp_path):
    port = free_port()
    lines = [f"PAGED_PORT={port}", "DATABASE_URL=not ours", "PAGED_SERVED_MODEL_NAME=größe", "PAGED_API_KEY=open"]
    (tmp_path / ".env").write_text("\r\n".join(lines) + "\r\n", encoding="utf-8-sig")
    folder = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with Paged("serve", folder, "--num-blocks", 512, fake=True, cwd=tmp_path) as server:
        server.wait_for_log("Try: ")
        summary = (
            f"Ready at http://127.0.0.1:{port}: größe on cpu, float32, context 4,096 tokens, KV cache 8,192 tokens"
        )
        assert summary in server.log and "--chat-template" in server.log
        command = "PAGED_API_KEY=open; " + server.log.partition("Try: ")[2].splitlines()[0]
        assert json.loads(subprocess.check_output(command, shell=True))["usage"]["completion_tokens"] == 32


@pytest.mark.parametrize("stage", ["importing", "loading", "serving"])
@pytest.mark.slow
def test_ctrl_c_exits_cleanly(model, stage):
    with Server("serve", model, fake=True, env={"FAKE_LOAD_SECONDS": "60" if stage != "serving" else "0"}) as server:
        children = server.wait_for(lambda: len(found := server.process.children()) == 2 and found)
        if stage != "importing":
            server.wait_for_log("Listening" if stage == "loading" else "Ready")
        streams = start_streams(server, 2, max_tokens=100) if stage == "serving" else []
        server.process.send_signal(signal.SIGINT)
        check_all(streams)
        assert server.wait() == 0
        assert gone(children) and "Traceback" not in server.log and "error" not in server.log


def test_children_do_not_outlive_a_killed_supervisor(model):
    with Server("serve", model, "--dp", 2, fake=True).wait_ready(2) as server:
        children, worker = server.process.children(), server.ready_workers()[0]
        assert len(children) == 3
        psutil.Process(worker["pid"]).suspend()
        server.kill()
        wait_until(lambda: gone(children), 10)


@pytest.mark.slow
def test_probe_passes_only_a_worker_that_is_warm_and_awake(model):
    def probe():
        with Paged("probe", endpoint) as command:
            return command.wait(), command.log

    endpoint = free_endpoint()
    assert probe() == (1, f"error: {endpoint} is not ready: no worker is listening there\n")
    with Paged("worker", model, "--bind", endpoint, fake=True) as worker:
        worker.wait_for_log("is warm")
        assert probe() == (0, f"ready: {model} on cpu, pid {worker.process.pid}\n")
        worker.process.suspend()
        assert probe()[0] == 1


def test_a_worker_is_not_ready_while_it_loads_and_then_stops_at_once(model):
    endpoint = free_endpoint()
    with (
        Paged("worker", model, "--bind", endpoint, fake=True, env={"FAKE_LOAD_SECONDS": "60"}) as worker,
        Server("frontend", model, "--workers", endpoint) as server,
    ):
        worker.wait_for(worker.process.net_connections)
        server.wait_for(lambda: server.get("/live").is_success)
        assert server.get("/health").status_code == 503
        worker.process.terminate()
        assert worker.wait() == 0


def test_the_api_key_denies_by_default(model):
    with serve(model, "--api-key", "sesame", fake=True) as server:
        assert [server.get(path).status_code for path in ("/health", "/v1/models", "/no/such/route")] == [200, 401, 401]
        assert server.get("/v1/models", headers={"Authorization": "Bearer sesame"}).is_success
        assert "sesame" not in server.log
        assert server.get("/version").json() == {"version": version("paged-serving")}


@pytest.mark.slow
def test_workers_on_a_cpu_divide_the_memory(model):
    with serve(model, fake=True) as one:
        alone = one.metrics()["total_blocks"]
    with serve(model, "--dp", 2, "--device", "cpu", fake=True).wait_ready(2) as two:
        assert two.metrics()["total_blocks"] == alone
