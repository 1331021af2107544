"""Other weights in a running engine, and sleep. Each result must equal that of a fresh start to the bit."""

import json
import shutil
import sys
from contextlib import closing

import pytest
import torch

from paged_inference_engine import Engine, EngineConfig, SetupError
from paged_inference_engine.machine.virtual_memory import Region
from paged_inference_engine.model import frozen, overwrite
from paged_inference_engine.run import sleep
from tests import heads
from tests.engine.driving import pooled_values, prompt, run
from tests.engine.seeing import run_scenes, whole_scenes
from tests.engine.test_adapters import run_each, two_adapters
from tests.lending_cpu.lending import lend_on_a_cpu
from tests.retrievers import embedder
from tests.seers import SEERS
from tests.trainers import trained

pytestmark = pytest.mark.slow

PROMPT = prompt(40)


def results(engine):
    """The prompt is longer than a block, so a stale prefix cache would show."""
    (update,) = run(engine, [PROMPT], max_tokens=3, logprobs=5)
    return update.tokens, update.logprobs


@pytest.fixture
def load_in_regions(device, monkeypatch):
    """Loads as for sleep on a GPU. Memory that is asleep or read-only faults, which would end the test run."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    if device == "cpu":
        lend_on_a_cpu(monkeypatch.setattr)
    monkeypatch.setattr(frozen, "REGION_BYTES", 2**17)

    def load(folder, adapters=None, draft=None, **settings):
        defaults = {"device": device, "dtype": "float32", "block_size": 16, "num_blocks": 128, "warmup": False}
        config = EngineConfig(**defaults | settings, enable_sleep_mode=True)
        return Engine.load(folder, config, adapters, draft, standby=device == "cpu")

    return load


@pytest.fixture(params=["as it is", "in regions"])
def load_either(request, load):
    return load if request.param == "as it is" else request.getfixturevalue("load_in_regions")


def assert_update_is_a_fresh_start(load, first, second, answer=results, **settings):
    engine = load(first, **settings)
    before = answer(engine)
    engine.check_weights(second)
    engine.load_weights(second)
    assert answer(engine) == answer(load(second, **settings)) != before
    return engine


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe", "nemotron_h", "deepseek_v3"])
def test_other_weights_give_what_a_fresh_start_on_them_does(load_either, tiny, tmp_path, family):
    assert_update_is_a_fresh_start(load_either, tiny(family), trained(tiny(family), tmp_path))


def test_adapters_follow_the_balancing_of_the_new_weights(load_either, tiny, tmp_path):
    def answer(engine):
        return run_each(engine, ["whole"], PROMPT)["whole"].logprobs

    def with_outlier(weights):
        weights["model.layers.0.self_attn.k_proj.bias"][0] = 200

    folders, _ = two_adapters(tiny("qwen2"), tmp_path, "qwen2")
    second = trained(tiny("qwen2"), tmp_path / "second", with_outlier)
    assert_update_is_a_fresh_start(load_either, tiny("qwen2"), second, answer, adapters=folders, kv_cache_dtype="int8")


def test_the_tower_gets_new_weights_too(load_either, tmp_path):
    first = SEERS["qwen3_vl"].save(tmp_path / "first")
    scenes = whole_scenes(first)[:1]

    def answer(engine):
        return run_scenes(engine, scenes)[0].logprobs

    assert_update_is_a_fresh_start(load_either, first, trained(first, tmp_path / "second"), answer)


def test_a_head_in_a_file_of_its_own_gets_new_weights_too(load, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    embedder(tmp_path / "first", "bert", "mean", Dense(64, 8))
    second = trained(tmp_path / "first", tmp_path / "second")
    assert_update_is_a_fresh_start(load, tmp_path / "first", second, lambda each: pooled_values(each, [[5]]).tolist())


def test_a_draft_head_is_replaced_if_the_checkpoint_has_one_and_else_outlasts_any_sleep(
    load_in_regions, tiny, tmp_path
):
    def own_tensor(engine):
        return engine._runner._rank.model.draft_head.norm.gain.clone()

    first = heads.with_mtp(tiny("qwen3_5"), tmp_path / "first")
    second = trained(first, tmp_path / "second")
    engine = assert_update_is_a_fresh_start(load_in_regions, first, second, speculative_tokens=2)
    wanted = own_tensor(load_in_regions(second, speculative_tokens=2))
    assert torch.equal(own_tensor(engine), wanted)

    engine.sleep(2)
    engine.wake_up()
    engine.load_weights(tiny("qwen3_5"))
    assert torch.equal(own_tensor(engine), wanted)
    assert results(engine)[0] == results(load_in_regions(tiny("qwen3_5")))[0]


def test_a_bad_folder_is_refused_with_its_cause_and_changes_nothing(load_either, tiny, tmp_path):
    last = "model.layers.1.mlp.down_proj.weight"
    faults = {
        "not finite": lambda weights: weights[last].fill_(torch.nan),
        "lacks the weight": lambda weights: weights.pop(last),
        "has shape": lambda weights: weights.update({last: weights[last][1:]}),
        "does not use": lambda weights: weights.update({"model.layers.9.mlp.down_proj.weight": torch.ones(1)}),
    }
    folders = {cause: trained(tiny(), tmp_path / cause, fault) for cause, fault in faults.items()}
    other = folders["describes another model"] = trained(tiny(), tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))

    engine = load_either(tiny(), enable_prefix_caching=False)
    before = results(engine)
    for cause, folder in folders.items():
        with pytest.raises(SetupError, match=cause):
            engine.check_weights(folder)
    assert results(engine) == before

    with pytest.raises(SetupError, match="not finite"):
        engine.load_weights(folders["not finite"])
    with pytest.raises(RuntimeError, match="update them first"):
        results(engine)
    engine.load_weights()
    assert results(engine) == before


@pytest.mark.parametrize("family", ["qwen2", "gemma4_text"])
def test_what_a_graph_would_hold_cannot_change(load_in_regions, tiny, tmp_path, family):
    """One checkpoint unties its head, and the other changes a layer's scale, which is a kernel's argument."""

    def change(weights):
        if family == "qwen2":
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * 2
        else:
            weights["model.layers.0.layer_scalar"] *= 2

    with pytest.raises(SetupError, match=r"other kernels or constants .*(head|ending\.scale)"):
        load_in_regions(tiny(family)).check_weights(trained(tiny(family), tmp_path, change))


def test_every_rank_gets_the_weights_and_one_rank_s_refusal_counts(load, tiny, tmp_path, device):
    def in_second_share(weights):
        weights["model.layers.1.mlp.up_proj.weight"][-1] = torch.nan

    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    second = trained(tiny(), tmp_path / "second")
    with closing(load(tiny(), tensor_parallel_size=2)) as engine:
        with pytest.raises(SetupError, match="rank 1 could not"):
            engine.check_weights(trained(tiny(), tmp_path / "bad", in_second_share))
        engine.sleep()
        engine.wake_up()
        engine.load_weights(second)
        tokens, logprobs = results(engine)
    wanted_tokens, wanted = results(load(second))
    assert tokens == wanted_tokens
    assert [each.value for each in logprobs] == pytest.approx([each.value for each in wanted], abs=1e-4)


def mapped(engine):
    regions = engine._runner.regions
    return {region.is_mapped for region in regions.weights}, regions.pool.is_mapped


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleep_gives_back_weights_and_pool_and_changes_no_result(load_in_regions, tiny, level):
    engine = load_in_regions(tiny("qwen3_5"))
    before = results(engine)
    for _ in range(2):
        engine.sleep(level)
        assert mapped(engine) == ({False}, False)
        engine.wake_up(["weights"])
        assert mapped(engine) == ({True}, False)
        with pytest.raises(RuntimeError, match=r"asleep.*kv_cache"):
            results(engine)
        engine.wake_up()
        assert engine.has_weights == (level == 1)
        if level == 2:
            engine.load_weights()
        assert results(engine) == before


def test_weights_that_come_during_a_sleep_need_no_room_on_the_device_and_no_files_later(
    load_in_regions, tiny, tmp_path
):
    second = trained(tiny("qwen3_moe"), tmp_path / "second")
    wanted = results(load_in_regions(second))
    engine = load_in_regions(tiny("qwen3_moe"))
    engine.sleep()
    engine.load_weights(second)
    assert mapped(engine) == ({False}, False)
    shutil.rmtree(second)
    engine.wake_up()
    assert results(engine) == wanted


def test_a_lack_of_memory_on_either_side_loses_nothing(load_in_regions, tiny, monkeypatch):
    engine = load_in_regions(tiny())
    before = results(engine)
    with monkeypatch.context() as patch:
        patch.setattr(sleep, "free_memory", lambda: 0)
        with pytest.raises(SetupError, match="sleep at level 2"):
            engine.sleep()
    engine.sleep()

    allocate = Region.allocate

    def allocate_only_weights(region):
        if region is engine._runner.regions.pool:
            raise torch.OutOfMemoryError
        allocate(region)

    with monkeypatch.context() as patch:
        patch.setattr(Region, "allocate", allocate_only_weights)
        with pytest.raises(SetupError, match="too little free memory to wake up"):
            engine.wake_up()
    assert mapped(engine) == ({False}, False)
    engine.wake_up()
    assert results(engine) == before


def test_on_a_full_card_the_weights_are_read_in_the_pool_s_memory(load_in_regions, tiny, tmp_path, monkeypatch):
    def load_unless_full(*arguments, **options):
        if engine._runner.regions.pool.is_mapped:
            raise torch.OutOfMemoryError
        return load_decoder(*arguments, **options)

    load_decoder = overwrite.load_decoder
    monkeypatch.setattr(overwrite, "load_decoder", load_unless_full)
    second = trained(tiny(), tmp_path)
    engine = load_in_regions(tiny())
    before = results(engine)
    with pytest.raises(SetupError, match="too little free memory to read"):
        engine.check_weights(second)
    engine.check_weights(second, may_free_pool=True)
    assert results(engine) == before
    engine.load_weights(second)
    assert results(engine) == results(load_in_regions(second))
