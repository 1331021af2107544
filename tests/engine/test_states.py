"""Recurrent states beside each feature that they could break, on tiny models against Transformers."""

import pytest
import torch

from paged_inference_engine import Engine, EngineConfig, SetupError
from paged_inference_engine.machine.settled import Settled
from tests.checkpoints import WITH_MAMBA, tiny_checkpoint
from tests.engine.driving import (
    assert_update_matches,
    expected_logprobs,
    generate,
    oracle,
    prompt,
    run,
    typical_error,
    values,
)


@pytest.fixture(scope="module", params=["qwen3_5", "nemotron_h"])
def hybrid(tiny, request):
    """The folder of a model with attention, and with either delta nets or Mamba-2."""
    return tiny(request.param)


@pytest.fixture(scope="module")
def model(hybrid):
    return oracle(hybrid)


def cached_by_each(engine, model, prompts, **sampling):
    updates = run(engine, prompts, logprobs=20, **sampling)
    for tokens, update in zip(prompts, updates, strict=True):
        assert_update_matches(tokens, update, model)
    return [update.cached for update in updates]


@pytest.mark.parametrize(("drafts", "interval"), [(0, 1), (3, 1), (3, 2)])
def test_choices_turns_and_a_shared_start_go_on_from_snapshots(load, hybrid, model, monkeypatch, drafts, interval):
    monkeypatch.setattr(Settled, "state_interval", interval)
    engine, start = load(hybrid, speculative_tokens=drafts), prompt(150)
    assert cached_by_each(engine, model, [start] * 3) == [0, 128, 128]
    assert cached_by_each(engine, model, [start[:145] + prompt(40, 1)]) == [128]
    assert cached_by_each(engine, model, [start[:70] + prompt(30, seed) for seed in (2, 3, 4)]) == [0, 64, 64]


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_chunks_shorter_than_the_convolution(load, hybrid, model, rows):
    assert cached_by_each(load(hybrid, max_num_batched_tokens=rows), model, [prompt(9), prompt(2)]) == [0, 0]


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
@pytest.mark.parametrize("interval", [1, 2, 3])
def test_accepted_drafts_reach_the_state_and_rejected_ones_do_not(load, tmp_path, monkeypatch, family, interval):
    """With three tokens to choose from, many drafts are right by chance."""
    monkeypatch.setattr(Settled, "state_interval", interval)
    folder, prompts = tiny_checkpoint(tmp_path, family, vocab_size=3), [[0] * 30, [0, 1] * 20, [2]]
    engine, model = load(folder, speculative_tokens=4, num_blocks=24), oracle(folder)
    updates = run(engine, prompts, temperature=1.0, seed=3, max_tokens=90, logprobs=0)
    for tokens, update in zip(prompts, updates, strict=True):
        expected = expected_logprobs(tokens, update, model)[range(90), update.tokens]
        torch.testing.assert_close(values(update), expected, atol=2e-4, rtol=0)
    stats = engine.stats()
    assert 30 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions


def test_a_prompt_is_scored_from_a_snapshot_on(load, hybrid, model):
    engine, tokens = load(hybrid), prompt(60)
    generate(engine, [tokens[:45]])
    (update,) = run(engine, [tokens], score_from=40, logprobs=20)
    assert update.cached == 32
    assert_update_matches(tokens[:40], update, model)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", *WITH_MAMBA])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.slow
def test_pages_pass_between_states_and_narrower_kv(load, tiny, half, family, kv_cache_dtype):
    """A state's bits are often NaN in 16 bits."""
    engine = load(tiny(family), dtype=half, kv_cache_dtype=kv_cache_dtype, num_blocks=48)
    assert typical_error(engine, oracle(tiny(family)), streams=8) < (0.1 if half == "bfloat16" else 0.03)


def test_a_short_decode_beside_a_long_one_reads_no_page_but_its_own(load, tiny, half):
    """A table's unused columns are stale. They may name a page that holds a state, whose bits can read as NaN."""
    engine = load(tiny("qwen3_5"), dtype=half, num_blocks=14, enable_prefix_caching=False)
    rank = engine._runner._rank
    (kv,) = [part.kv for part in rank.model.parts if hasattr(part, "kv")]
    with torch.inference_mode():
        rank.slots.table.page_tables["all"][:] = 13
        kv.data[:, 13] = torch.nan
    assert [len(tokens) for tokens in generate(engine, [prompt(70), prompt(3)], max_tokens=4)] == [4, 4]


def test_warming_up_leaves_no_state_where_kv_will_go(load, tiny, half):
    engine = load(tiny("qwen3_5"), dtype=half, warmup=True, block_size=64, max_num_seqs=4, max_num_batched_tokens=128)
    (kv,) = [part.kv for part in engine._runner._rank.model.parts if hasattr(part, "kv")]
    assert kv.data.abs().max() < 1000
    assert [len(tokens) for tokens in generate(engine, [prompt(64), prompt(200, 1)])] == [12, 12]


def test_a_pool_that_a_state_would_fill_is_refused(load, tiny):
    with pytest.raises(SetupError, match="--num-blocks must be at least 3: a sequence's state takes 2"):
        load(tiny("qwen3_5"), num_blocks=2)
    with pytest.raises(SetupError, match="--num-blocks must be at least"):  # so before any download
        Engine.check(tiny("qwen3_5"), EngineConfig(num_blocks=1))
    assert load(tiny("qwen3_5"), num_blocks=3).info.limits.context == 16


def test_ranks_must_divide_the_groups_of_mamba(edited):
    with pytest.raises(SetupError, match="--tp 2 does not divide the model's 1 Mamba-2 groups"):
        Engine.check(edited("granitemoehybrid", mamba_n_groups=1), EngineConfig(device="cpu", tensor_parallel_size=2))


def test_start_up_names_the_tensors_that_it_skips(load, tiny, caplog):
    caplog.set_level("INFO")
    load(tiny("qwen3_5"))
    assert "not needed for text, under: visual" in caplog.text
