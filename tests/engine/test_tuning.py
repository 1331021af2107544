"""Choosing kernels by timing them, and the cache that makes later starts choose alike."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch

from paged_inference_engine.families import read_spec
from paged_inference_engine.run import rank
from paged_inference_engine.run.graphs import graph_shapes
from paged_inference_engine.run.step_copies import upload

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
triton = import_module("triton")
tuning = import_module(f"{kernels.__name__}.tuning")
tuning_cache = import_module(f"{kernels.__name__}.tuning_cache")

START = """
import json, logging, sys
from paged_inference_engine import Engine, EngineConfig, Request, Sampling
logging.basicConfig(level="INFO")
config = EngineConfig(dtype="bfloat16", max_num_seqs=2, max_num_batched_tokens=16, num_blocks=16)
engine = Engine.load(sys.argv[1], config)
engine.add(Request("a", [5, 6, 7], Sampling(max_tokens=20, seed=1, logprobs=0, ignore_eos=True)))
print(json.dumps(engine.run_until_done()["a"].logprobs))
"""


@pytest.fixture
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_cache, "card_name", lambda: "Some Card 132")
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    with triton.knobs.cache.scope():
        yield tuning_cache.cache_path()


def remember(key, winner):
    with tuning_cache.TuningCache.locked(tuning_cache.cache_path()) as cache:
        cache.remember(key, winner)
        cache.save()


def recalled(key, candidates):
    with tuning_cache.TuningCache.locked(tuning_cache.cache_path()) as cache:
        return cache.recall(key, candidates)


def test_a_cached_winner_is_taken_without_timing_and_the_first_serves_until_then(cache_file):
    def choose():
        return tuning.fastest(("depth", 4096), lambda: [256, 512, 0])

    remember(("depth", 4096), 0)
    assert choose() == 256
    with ThreadPoolExecutor() as threads, tuning_cache.TuningCache.locked(cache_file):  # Another model is being timed.
        threads.submit(tuning.tune, [choose]).result(30)  # timing would need a GPU
    assert choose() == 0


def test_each_card_has_its_own_winners(cache_file, monkeypatch):
    remember(("depth",), 512)
    monkeypatch.setattr(tuning_cache, "card_name", lambda: "Some Card 60")
    assert recalled(("depth",), [256, 512]) is None


@pytest.mark.parametrize("content", [b"", b'{"(\'depth\',)": "5', b"[1]", b"\xff\xfe\x00", b'{"(\'depth\',)": "7"}'])
def test_a_damaged_file_answers_nothing_and_is_written_again(cache_file, content):
    remember(("depth",), 512)
    cache_file.write_bytes(content)
    assert recalled(("depth",), [256, 512]) is None
    remember(("depth",), 256)
    assert recalled(("depth",), [256, 512]) == 256


def test_a_cache_that_cannot_be_written_stops_nothing(cache_file):
    cache_file.parent.parent.write_text("A file is where the folder should be, which stops even root.")
    remember(("depth",), 512)
    assert recalled(("depth",), [256, 512]) is None
    tuning_cache.keep_kernels_compilable()
    remember(("depth",), 512)
    assert recalled(("depth",), [256, 512]) == 512


def test_timing_finds_the_candidate_with_least_work(gpu_only, cache_file):
    matrix = torch.randn(4096, 4096, device="cuda")

    def repeats():
        return tuning.fastest(("repeats",), lambda: [16, 1, 8])

    tuning.tune([lambda: [matrix @ matrix for _ in range(repeats())]])
    assert repeats() == recalled(("repeats",), [16, 1, 8]) == 1


def test_a_later_start_times_nothing_and_computes_the_same_bits(gpu_only, tiny, tmp_path):
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", START, tiny()]
    first, later = (subprocess.run(command, env=variables, capture_output=True, text=True, check=True) for _ in "12")
    assert "Timing kernels" in first.stderr and "Timing kernels" not in later.stderr
    assert json.loads(first.stdout) == json.loads(later.stdout)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gemma4", "nemotron_h"])
def test_the_timed_passes_meet_every_choice_that_a_step_can(load, tiny, monkeypatch, family):
    monkeypatch.setattr(rank, "ops_for", lambda _: kernels)
    monkeypatch.setattr(tuning, "_chosen", {})
    runner = load(tiny(family), dtype="bfloat16", max_num_seqs=40, max_num_batched_tokens=128, num_blocks=400)._runner
    model, spec = runner._rank.model, read_spec(tiny(family))
    shapes = graph_shapes(spec, runner.config, runner._rank.tile_rows, adapters=False)

    def forward(model, shape, data):
        return runner._rank._forward(model, shape, data).hidden

    def step(shape):
        model.logits(forward(model, shape, upload(shape.blank().data, model.embedding.device)))

    passes = import_module("paged_inference_engine.run.tuning_passes").tuning_passes(model, spec, shapes, forward, 1)
    *met_by_passes, met_only_by_steps = tuning._open_choices([*passes, lambda: [step(shape) for shape in shapes]])
    assert any(met_by_passes) and not met_only_by_steps
