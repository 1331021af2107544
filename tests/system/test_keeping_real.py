"""Real engines in float32, with host memory and standbys."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import oracle
from tests.engine.test_adapters import adapt
from tests.lending_cpu import lending as lending_cpu
from tests.servers import Server, byte_model, serve, wait_until
from tests.system.keeping import is_alive, needs_linux, with_standbys
from tests.system.real_chaos import run_chaos
from tests.trainers import trained

pytestmark = [pytest.mark.slow, needs_linux]

KEY = "admin"
KEEPING = "--device", "cpu", "--dtype", "float32", "--standby", "--kv-offloading-size", 0.05
LENDING_PATH = [str(Path(lending_cpu.__file__).parent), os.environ.get("PYTHONPATH")]
LENDING = {"PYTHONPATH": os.pathsep.join(filter(None, LENDING_PATH))}  # The keeper then works as on a GPU.


def adapted_server(folder, family, *flags, **options):
    """Serves `base`, the adapter `given` from start-up, and the adapter `loaded` from an admin."""
    model = byte_model(tiny_checkpoint(folder / "model", family))
    for rank, name in enumerate(["given", "loaded"], 2):
        adapt(oracle(model), folder / name, r=rank, target_modules=["q_proj", "v_proj", "up_proj"])
    names = "--served-model-name", "base", "--admin-key", KEY, "--lora-modules", f"given={folder / 'given'}"
    variables = {"XDG_CACHE_HOME": str(folder / "cache")} | options.get("env", {})
    server = Server("serve", model, *KEEPING, *names, *flags, env=variables).wait_ready()
    server.post("/v1/load_lora_adapter", KEY, lora_name="loaded", lora_path=str(folder / "loaded"))
    return server


def cached_after_a_death(server, names, between=lambda: None):
    """Asks for each name, kills the worker once it has saved all, and returns what its successor finds cached."""

    def ask(name):
        reply = server.post("/v1/completions", model=name, prompt="x" * 90, max_tokens=10).raise_for_status()
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    for name in names:
        ask(name)
    between()
    (worker,) = with_standbys(server)
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: not is_alive(worker["pid"]))
    return [ask(name) for name in names]


def test_a_worker_that_cannot_use_its_host_memory_serves_without(tiny):
    with serve(tiny, "--kv-offloading-size", 1e-6, "--no-warmup") as server:
        assert "Serving without KV in host memory: --kv-offloading-size holds no page" in server.log
        assert server.post("/generate", prompt="Hi", max_tokens=2).status_code == 200


def test_chaos_with_windows_adapters_and_siblings(tmp_path):
    with adapted_server(tmp_path, "gemma3_text", "--dp", 2, "--num-blocks", 12) as server:
        faults = ["worker", "drain", "worker and standby", "frontend"]
        counted = run_chaos(server, seed=1, names=["base", "given", "loaded"], workers=2, faults=faults)
        assert min(counted["resumes"], counted["takeovers"], counted["host_hit_tokens"]) > 0


def test_chaos_with_states_and_adapters_and_what_the_cache_keeps(tmp_path):
    """It has two threads, whose team a forked worker must not inherit."""
    names = ["base", "given", "loaded"]
    with adapted_server(tmp_path, "qwen3_5", env={"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}) as server:
        assert cached_after_a_death(server, names) == [80, 80, 80]
        summary = server.metrics()
        assert 0 < summary["host_used_bytes"] < summary["host_total_bytes"] <= 0.05 * 2**30

        def reset():
            assert server.post("/reset_prefix_cache", KEY).status_code == 200
            server.wait_for(lambda: server.metrics()["host_used_bytes"] == 0)

        assert cached_after_a_death(server, ["base"], between=reset) == [0]
        assert cached_after_a_death(server, ["base"]) == [80]  # A successor hears of the reset too, but knows of it.

        counted = run_chaos(server, seed=2, names=names, workers=1, faults=["worker", "standby", "keeper"])
        assert min(counted["resumes"], counted["takeovers"], counted["host_hit_tokens"]) > 0

        (worker,) = with_standbys(server)
        standby = psutil.Process(worker["standby_pid"])
        assert standby.memory_full_info().uss < standby.parent().memory_info().rss / 10

        processes = server.process.children(recursive=True)
        server.kill()
        wait_until(lambda: not any(is_alive(process.pid) for process in processes))


def test_chaos_with_standbys_that_borrow_as_on_a_gpu(tmp_path):
    with adapted_server(tmp_path, "llama", "--num-blocks", 64, "--no-warmup", env=LENDING) as server:
        (worker,) = with_standbys(server)
        keeper = psutil.Process(worker["pid"]).parent()
        descriptors = keeper.num_fds()
        shared = [each for each in psutil.Process(worker["pid"]).memory_maps(False) if "paged-region" in each.path]
        assert {each.perms for each in shared} == {"r--s", "rw-s"}  # These are the weights and the pool.

        faults = ["worker", "worker and standby"]
        counted = run_chaos(server, seed=3, names=["base", "given", "loaded"], workers=1, faults=faults, count=3)
        assert min(counted["resumes"], counted["takeovers"], counted["host_hit_tokens"]) > 0
        with_standbys(server)
        assert keeper.num_fds() == descriptors


@pytest.mark.parametrize("variables", [{}, LENDING], ids=["forked", "lent"])
def test_a_standby_has_the_weights_of_an_update_and_a_sleep_leaves_no_process_their_memory(tiny, tmp_path, variables):
    def ask():
        reply = server.post("/v1/completions", prompt="x" * 90, max_tokens=3, temperature=0, logprobs=0).json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["logprobs"]["token_logprobs"], reply["system_fingerprint"], cached

    def regions_held():
        processes = server.process.children(recursive=True)
        mapped = [each.path for process in processes for each in process.memory_maps()]
        opened = [str(file.resolve()) for process in processes for file in Path(f"/proc/{process.pid}/fd").iterdir()]
        return sum("paged-region" in path for path in mapped + opened)

    def take_over():
        (worker,) = with_standbys(server)
        os.kill(worker["pid"], signal.SIGKILL)
        server.wait_for(lambda: [each["pid"] for each in server.ready_workers()] == [worker["standby_pid"]])

    flags = *KEEPING, "--admin-key", KEY, "--num-blocks", 16, "--no-warmup"
    with serve(tiny, *flags, env=variables) as server:
        old_logprobs, old_fingerprint, _ = ask()
        take_over()  # A worker that has borrowed its memory must give it back too.
        assert bool(regions_held()) == bool(variables)
        assert server.post("/sleep", KEY).is_success and not regions_held()
        second = trained(tiny, tmp_path / "second")
        assert server.post("/update_weights_from_disk", KEY, model_path=str(second)).is_success
        assert server.post("/wake_up", KEY).is_success
        logprobs, fingerprint, cached = ask()
        assert logprobs != pytest.approx(old_logprobs, abs=1e-3) and fingerprint != old_fingerprint and not cached

        with_standbys(server)
        shutil.rmtree(second)
        take_over()
        assert ask() == (pytest.approx(logprobs, abs=1e-4), fingerprint, 80)
        assert server.log.count("Starting a worker") == 1
