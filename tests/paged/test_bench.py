"""The benchmark commands run, and count what they say they count. Nothing here judges speed."""

import json
import subprocess
import sys

import pytest

from paged.bench.head_shapes import HEAD_SHAPES, write_head_shape
from paged.bench.limit import Hardware, limit
from paged.bench.load import due_times
from paged.bench.shapes import write_shape
from paged.bench.workloads import WORKLOADS
from paged_inference_engine.families import read_spec
from paged_inference_engine.families.drafts import read_draft
from paged_inference_engine.machine.settled import Settled
from tests.checkpoints import tiny_checkpoint
from tests.servers import byte_model, free_port, serve


def bench(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "paged", "bench", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.slow
def test_engine_times_a_peer_in_the_same_run(tmp_path):
    result = bench("engine", tiny_checkpoint(tmp_path), "--peer", "transformers", "--runs", 1, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    rows = [line.split("│") for line in result.stdout.splitlines() if "short" in line]
    for _, _, ours, theirs, ratio, _, _ in rows:
        assert float(ratio.strip(" x")) == pytest.approx(
            int(ours.replace(",", "")) / int(theirs.replace(",", "")), 0.05
        )
    assert len(rows) == 2


FAILING_PEER = """
import os, time
benchmark = os.getppid()
if not os.fork():  # as vLLM forks its engine, which can outlive it
    for _ in range(600):
        time.sleep(0.1)
        try:
            os.kill(benchmark, 0)
        except ProcessLookupError:
            os._exit(0)
    print("the benchmark waited for an orphan", flush=True)
    os._exit(0)
print("the root cause", flush=True)
raise RuntimeError("see above")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", HEAD_SHAPES)
def test_each_head_shape_fits_its_model(name, tmp_path):
    model, _, method = name.rpartition("-")
    assert method in read_draft(write_head_shape(name), read_spec(write_shape(model, tmp_path))).method


def test_a_peer_that_fails_leaves_our_figures_and_its_log(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(FAILING_PEER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    flags = "--peer", "vllm", "--workload", "short", "--runs", 1, "--device", "cpu"
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\necho activated\nexec "{sys.executable}" "$@"')
    wrapper.chmod(0o755)
    result = bench("engine", tiny_checkpoint(tmp_path / "model"), *flags, "--peer-python", wrapper)
    [log] = tmp_path.glob("*.log")
    assert result.returncode == 1
    assert "short" in result.stdout
    assert f"error: vllm ended with status 1: RuntimeError: see above (its whole log is {log})" in result.stderr
    assert "the root cause" in log.read_text()


@pytest.mark.parametrize("python", [sys.executable, "no-such-python"])
@pytest.mark.slow
def test_a_missing_peer_is_refused_before_anything_is_timed(python):
    result = bench("engine", "--peer", "vllm", "--peer-python", python, "--device", "cpu")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.strip().endswith("with vllm: install it, or give --peer-python")


@pytest.mark.slow
def test_engine_takes_a_config_file_of_any_name_and_gives_the_limit_from_rates_that_it_measures(tmp_path):
    config = (tiny_checkpoint(tmp_path / "model") / "config.json").rename(tmp_path / "my shape.json")
    result = bench("engine", config, "--workload", "short", "--runs", 1, "--device", "cpu", "--json")
    report = json.loads(result.stdout or pytest.fail(result.stderr))
    assert report["hardware"]["bytes_per_second"] > 0
    assert 0 < report["engines"]["paged"]["short"]["median"] < report["limits"]["short"]


def test_prompts_in_fp8_are_limited_by_the_rate_of_fp8_products(tmp_path):
    sizes = {"max_model_len": 4096, "max_num_seqs": 64, "max_num_batched_tokens": 8192, "block_size": 64}
    config, spec = (
        Settled(device="cuda", dtype="bfloat16", **sizes),
        read_spec(write_shape("qwen3.5-27b-fp8", tmp_path)),
    )
    with_fp8, without = (
        limit(WORKLOADS["prefill"], spec, config, Hardware("", 4e12, 8e14, fp8)) for fp8 in (16e14, None)
    )
    assert with_fp8 == pytest.approx(16e14 / (2 * 24.35e9), 0.03)
    assert without == pytest.approx(8e14 / (2 * 24.35e9), 0.03)


def test_a_bad_setting_names_its_flag():
    result = bench("engine", "--block-size", 7)
    assert result.stderr == "error: --block-size cannot be 7: must be 16, 32, 64, 128 or 256\n"


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        ("llama-3.1-8b", 7.5e9),
        ("qwen3-30b-a3b", 3.06e9),
        ("gpt-oss-20b", 1.82e9),
        ("glm-4.7-flash", 3.59e9),
        ("nemotron-3-nano", 3.27e9),  # Its states take as long as 36 million weights.
    ],
)
def test_the_limit_of_one_stream_is_reading_the_weights_that_a_token_uses(tmp_path, shape, weights):
    sizes = {"max_model_len": 4096, "max_num_seqs": 1, "max_num_batched_tokens": 128, "block_size": 64}
    config, hardware = Settled(device="cuda", dtype="bfloat16", **sizes), Hardware("H100", 3.13e12, 700e12)
    rate = limit(WORKLOADS["single"], read_spec(write_shape(shape, tmp_path)), config, hardware)
    assert rate == pytest.approx(3.13e12 / (2 * weights), 0.01)


@pytest.mark.parametrize(("name", "rate"), [("long32k", 35_000), ("deep", 385), ("agents", 8_200)])
def test_the_limit_counts_attention_and_reads_a_shared_prefix_once(tmp_path, name, rate):
    sizes = {"max_model_len": 32001, "max_num_seqs": 64, "max_num_batched_tokens": 8192, "block_size": 64}
    config, hardware = Settled(device="cuda", dtype="bfloat16", **sizes), Hardware("H100", 3e12, 790e12)
    spec = read_spec(write_shape("llama-3.1-8b", tmp_path))
    assert limit(WORKLOADS[name], spec, config, hardware) == pytest.approx(rate, 0.03)


@pytest.mark.slow
def test_http_counts_tokens_from_usage(tmp_path):
    with serve(byte_model(tmp_path), fake=True) as server:
        result = bench(
            "http", server.url, "--requests", 5, "--concurrency", 2, "--rate", 100, "--token-ids", 256, "--json"
        )
        report = json.loads(result.stdout or pytest.fail(result.stderr))
        assert (report["requests"], report["failed"], report["output_tokens"]) == (5, 0, 5 * 64)
        assert 0 < report["to_first_token_ms"]["p50"] <= report["to_first_token_ms"]["p99"]
        two_turns = "--workload", "chats", "--requests", 2, "--rate", 10**6, "--token-ids", 256
        chats = json.loads(bench("http", server.url, *two_turns, "--json").stdout)
        (first, reply), (second, _) = WORKLOADS["chats"].sizes[:2]
        assert (chats["prompt_tokens"], chats["late_turns"]) == (first + (first + reply + second), 1)
        assert "every request failed; the first with: 404" in bench("http", server.url, "--model", "other").stderr
    assert bench("http", f"http://127.0.0.1:{free_port()}").stderr.strip().startswith("error: cannot list the models")


def test_chats_take_their_turns_in_rounds_at_the_rate_and_one_turn_in_ten_is_long():
    chats = WORKLOADS["chats"]
    due = due_times(chats, rate=10)
    by_round = [when for turn in range(chats.turns) for when in due[turn :: chats.turns]]
    assert by_round == sorted(set(due))
    assert by_round[-1] == pytest.approx(len(due) / 10, rel=0.1)
    assert sum(prompt == 8000 for prompt, _ in chats.sizes) == pytest.approx(len(due) / 10, rel=0.1)
    assert set(due_times(chats, rate=None)) == {0}
