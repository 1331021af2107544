"""An engine that borrows another's weights and pool. The weights are read-only, so a write would end the test run."""

import gc
import os
import shutil
import sys
import threading

import pytest
import torch

from paged.segments import make_segment, paths_of
from paged_inference_engine import Engine, EngineConfig, HostMemory, Question, Questions, Request, Sampling
from paged_inference_engine.machine.virtual_memory import Region
from paged_inference_engine.model import frozen
from paged_inference_engine.ops.capture import capturing
from tests import heads
from tests.clef import tiny_clef
from tests.engine.driving import generate, prompt
from tests.engine.seeing import run_scenes, whole_scenes
from tests.engine.test_adapters import run_each, two_adapters
from tests.lending_cpu.lending import lend_on_a_cpu
from tests.seers import SEERS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

PROMPTS = [prompt(20)]


@pytest.fixture
def lender(device, monkeypatch):
    if device == "cpu":
        lend_on_a_cpu(monkeypatch.setattr)
    monkeypatch.setattr(frozen, "REGION_BYTES", 2**17)

    def load(folder, adapters=None, draft=None, **settings):
        defaults = {"device": device, "dtype": "float32", "block_size": 16, "num_blocks": 128, "warmup": False}
        return Engine.load(folder, EngineConfig(**defaults | settings), adapters, draft, standby=True)

    return load


def borrow_from(engine):
    loan = engine.lend()
    borrower = Engine.borrow(loan)
    for descriptor in loan.descriptors:
        os.close(descriptor)
    return borrower


def successor_of(engine):
    successor = borrow_from(engine)
    successor.take_over()
    return successor


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "nemotron_h", "deepseek_v3"])
def test_a_successor_gives_the_tokens_of_an_engine_that_lends_nothing(lender, load, tiny, family):
    wanted = generate(load(tiny(family)), PROMPTS, max_tokens=3)
    first = lender(tiny(family))
    assert generate(first, PROMPTS, max_tokens=3) == wanted
    assert generate(successor_of(first), PROMPTS, max_tokens=3) == wanted


def test_warming_up_leaves_the_lenders_pages_alone_and_taking_over_empties_them(lender, tiny):
    first = lender(tiny(), warmup=True, max_num_seqs=2, max_num_batched_tokens=32)
    wanted = generate(first, PROMPTS, max_tokens=3)
    pool = first._runner.regions.pool.as_tensor()
    before = pool.clone()
    standby = borrow_from(first)
    assert torch.equal(pool, before) and before.any()

    pool.fill_(0xFF)  # A worker that faults may leave anything, and this reads as NaN.
    standby.take_over()
    assert not pool.any()
    assert generate(standby, PROMPTS, max_tokens=3) == wanted
    assert pool.any()


@pytest.mark.parametrize("outlasting_kernel", [False, True])
def test_a_successor_restores_while_its_predecessor_dies_and_trusts_the_pool_only_afterwards(
    lender, tiny, caplog, outlasting_kernel
):
    descriptor = make_segment(2**22)
    memory = HostMemory(own=paths_of([descriptor])[0], weights="one")
    first = lender(tiny())
    first.use_host_memory(memory)
    long_prompt = prompt(70)
    (wanted,) = generate(first, [long_prompt], max_tokens=3)
    pool = first._runner.regions.pool.as_tensor()
    standby = borrow_from(first)
    first.close()

    gone = threading.Event()
    standby.take_over(gone.is_set)
    standby.use_host_memory(memory)
    standby.add(Request("resumed", long_prompt, Sampling(max_tokens=3, temperature=0, ignore_eos=True)))
    assert standby.step() == standby.step() == []  # A CPU begins a step only in the next one.
    standby._runner._rank.host_arena.wait()
    assert pool.any()
    assert [standby.step() for _ in range(5)] == [[]] * 5

    if outlasting_kernel:
        pool[: len(pool) // 2].fill_(0xFF)
    gone.set()
    with caplog.at_level("INFO"):
        update = standby.run_until_done()["resumed"]
    assert (update.cached, update.tokens) == (64, wanted)
    assert ("restored again" in caplog.text) == outlasting_kernel
    standby.close()
    os.close(descriptor)


def test_a_successor_computes_nothing_until_its_predecessor_is_gone(lender, tiny):
    first = lender(tiny())
    wanted = generate(first, PROMPTS, max_tokens=3)
    pool = first._runner.regions.pool.as_tensor()
    standby = borrow_from(first)
    answers = [False, False, False, True]

    def is_gone():
        pool.fill_(0xFF)  # Its kernels write until the last moment.
        return answers.pop(0)

    standby.take_over(is_gone)
    assert generate(standby, PROMPTS, max_tokens=3) == wanted
    assert answers == []


def test_each_engine_has_its_own_adapters_places(lender, tiny, tmp_path):
    folders, _ = two_adapters(tiny(), tmp_path, "llama")
    first = lender(tiny(), folders, max_loras=1)
    wanted = run_each(first, ["whole"], PROMPTS[0])["whole"].tokens
    shutil.rmtree(folders["whole"])  # The successor has what the lender read.
    assert run_each(successor_of(first), ["some", "whole"], PROMPTS[0])["whole"].tokens == wanted


def test_a_successor_has_the_draft_head_and_the_lenders_timings(lender, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    heads.speculators_head("eagle3", heads.load_target(tiny()), tmp_path / "head")
    first = lender(tiny(), draft=tmp_path / "head", max_num_seqs=1)
    wanted = generate(first, PROMPTS, max_tokens=4)
    successor = successor_of(first)
    assert successor._runner.drafting.costs == first._runner.drafting.costs is not None
    assert generate(successor, PROMPTS, max_tokens=4) == wanted


def test_a_successor_reads_images_with_its_own_rope_table(lender, tmp_path):
    folder = SEERS["qwen3_vl"].save(tmp_path)
    scenes = whole_scenes(folder)[:1]
    first = lender(folder)
    (wanted,) = run_scenes(first, scenes)
    assert run_scenes(successor_of(first), scenes)[0].tokens == wanted.tokens


def test_a_successor_has_the_decision_head(lender, tmp_path):
    def decide(engine):
        asked = Questions([Question("noul", wording=(0, 1), options=[(1, 2), (2, 3)])], state_end=0)
        engine.add(Request("one", prompt(5), Sampling(max_tokens=0), pooling=asked))
        return engine.run_until_done()["one"].pooled

    first = lender(tiny_clef(tmp_path))
    wanted = decide(first)
    assert decide(successor_of(first)) == wanted is not None


def test_a_dropped_engine_is_not_freed_in_the_middle_of_anothers_capture(gpu_only):
    """Freeing a region waits for the device."""
    graph = torch.cuda.CUDAGraph()
    values = torch.zeros(1, device="cuda")
    dropped = [Region(1, torch.device("cuda"))]
    dropped.append(dropped)  # Only the collector can free it.
    with torch.cuda.stream(torch.cuda.Stream()), capturing(graph, None):
        del dropped
        lists = [[] for _ in range(10**6)]  # So many new objects would set off every kind of collection.
        values += len(lists)
    graph.replay()
    assert values.item() == 10**6 and gc.isenabled()
