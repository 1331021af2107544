"""Real engines on real segments. With --gpu, these run the copy stream and the registering of memory."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from paged_inference_engine import HostMemory, SetupError
from tests import heads
from tests.engine.driving import prompt, run, values
from tests.engine.test_parallel import on_one_device
from tests.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")]

PROMPTS = [prompt(90, seed) for seed in range(3)]


@pytest.fixture
def segment():
    with ExitStack() as stack:

        def make(size=2**24):
            descriptor = os.memfd_create("test")
            stack.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            return Path(f"/proc/{os.getpid()}/fd/{descriptor}")

        yield make


@pytest.fixture
def hosted(load, tiny):
    def start(own, *siblings, family="llama", weights="one", **settings):
        engine = load(tiny(family), **settings)
        engine.use_host_memory(HostMemory(own=own, siblings=siblings, weights=weights))
        return closing(engine)

    return start


def assert_same(restored, computed):
    assert [update.tokens for update in restored] == [update.tokens for update in computed]
    for ours, theirs in zip(restored, computed, strict=True):
        torch.testing.assert_close(values(ours), values(theirs), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("gemma3_text", {"kv_cache_dtype": "int8"}), ("qwen3_5", {"num_blocks": 512})],
    ids=["blocks", "windows with scales", "states"],
)
def test_a_sibling_and_a_replacement_go_on_from_what_an_engine_saved(hosted, segment, family, settings):
    own = segment()
    with hosted(own, family=family, **settings) as first:
        run(first, PROMPTS)
        from_the_device = run(first, PROMPTS, logprobs=0)
        assert first.stats().host_hit_tokens == 0
        with hosted(segment(), own, family=family, **settings) as sibling:
            assert_same(run(sibling, PROMPTS, logprobs=0), from_the_device)
            assert sibling.stats().host_hit_tokens == 3 * 80
    with hosted(own, family=family, **settings) as replacement:
        assert_same(run(replacement, PROMPTS, logprobs=0), from_the_device)
        assert replacement.stats().host_hit_tokens == 3 * 80


def test_a_draft_heads_kv_comes_back_with_its_targets(load, tiny, segment, tmp_path):
    """Wrong KV in a head would change no token, so this compares the pages themselves."""
    heads.speculators_head("eagle3", heads.load_target(tiny()), tmp_path)
    own = segment()
    pages = []
    for _ in "computes", "restores":
        with closing(load(tiny(), draft=tmp_path, speculative_tokens=2)) as engine:
            engine.use_host_memory(HostMemory(own=own, weights="one"))
            run(engine, PROMPTS[:1], max_tokens=4)
            cached = engine._scheduler._memory.pool._by_hash
            arrays = engine._runner._rank._arena.words
            pages.append({name: [array[:, page].tolist() for array in arrays] for name, page in cached.items()})
    assert engine.stats().host_hit_tokens == 80
    assert engine.info.limits.geometry.page_bytes > load(tiny()).info.limits.geometry.page_bytes
    assert pages[0] == pages[1]


def test_a_pool_that_is_too_small_gives_the_tokens_of_a_large_one(hosted, segment, load, tiny):
    """Pages are handed out while they are being saved, and preempted sequences come back from host memory."""
    prompts = [prompt(40 + 7 * seed, seed) for seed in range(8)]
    wanted = run(load(tiny()), prompts, logprobs=0, max_tokens=40)
    with hosted(segment(), num_blocks=14) as engine:
        for _ in range(2):
            assert_same(run(engine, prompts, logprobs=0, max_tokens=40), wanted)
        assert engine.stats().preemptions > 0
        assert engine.stats().host_hit_tokens > 100


@pytest.mark.parametrize("change", [{"weights": "two"}, {"kv_cache_dtype": "int8"}, {"block_size": 32}], ids=str)
def test_pages_of_other_weights_or_settings_are_not_used(hosted, segment, change):
    own = segment()
    with hosted(own) as first:
        run(first, PROMPTS)
    for segments in [segment(), own], [own]:
        with hosted(*segments, **change) as other:
            assert [update.cached for update in run(other, PROMPTS)] == [0, 0, 0]


def test_every_rank_restores_its_own_share(segment, tiny, device):
    with on_one_device(tiny(), device, 2, "gloo", num_blocks=128) as engine:
        engine.use_host_memory(HostMemory(own=segment(), weights="one"))
        computed = run(engine, PROMPTS, logprobs=0)
        run(engine, [prompt(500, seed) for seed in range(3, 8)], max_tokens=1)  # These take all of the device's pages.
        assert_same(run(engine, PROMPTS, logprobs=0), computed)
        assert engine.stats().host_hit_tokens == 3 * 80


def test_a_segment_that_is_too_small_or_has_a_writer_is_refused(hosted, segment, monkeypatch):
    monkeypatch.setattr("paged_inference_engine.run.host_arena.LOCK_SECONDS", 0.01)
    with pytest.raises(SetupError, match="holds no page"):
        hosted(segment(size=5000))
    own = segment()
    with hosted(own), pytest.raises(SetupError, match="another engine is writing"):
        hosted(own)


def test_a_standby_prepares_the_memory_while_its_worker_still_writes_to_it(hosted, segment, load, tiny):
    own = segment()
    memory = HostMemory(own=own, weights="one")
    with closing(load(tiny())) as standby:
        with hosted(own) as first:
            run(first, PROMPTS[:1])
            standby.prepare_host_memory(memory)
            computed = run(first, PROMPTS, logprobs=0)
        standby.use_host_memory(memory)
        assert_same(run(standby, PROMPTS, logprobs=0), computed)
        assert standby.stats().host_hit_tokens == 3 * 80


def test_a_gpu_pins_the_whole_segment_in_the_background_and_copies_under_graphs(gpu_only, hosted, segment):
    own = segment(2**28)
    with hosted(own, warmup=True) as first:
        computed = run(first, PROMPTS, logprobs=0)  # This need not wait for the pinning.
        pages = first._runner._rank.host_arena.segments[0].pages[0]
        last_page = torch.from_numpy(pages[-1])
        wait_until(lambda: not first.is_pinning)
        assert last_page.is_pinned()
    assert not last_page.is_pinned()
    with hosted(own, warmup=True) as replacement:
        assert_same(run(replacement, PROMPTS, logprobs=0), computed)
        assert replacement.stats().host_hit_tokens == 3 * 80
