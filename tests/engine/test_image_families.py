"""The families that read an image whole, against Transformers on tiny random checkpoints. --gpu runs them in graphs."""

import json
import math
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paged_inference_engine import Image, Pixels, Request, RequestError, Sampling
from paged_inference_engine.api.errors import TooLittleMemory
from paged_inference_engine.model import tower as tower_module
from paged_inference_engine.run import layout, rank
from paged_inference_engine.schedule import pacing, tiles
from paged_inference_engine.schedule.drafting import DraftHistory
from paged_inference_engine.weights.reader import Reader
from tests import heads
from tests.checkpoints import FAMILIES, IMAGE_TOKEN
from tests.engine.driving import assert_logprobs_match, oracle
from tests.engine.seeing import WholeScene, assert_scenes_match, run_scenes, whole_scenes, words
from tests.engine.test_adapters import adapt
from tests.engine.test_parallel import on_one_device
from tests.pictures import noise
from tests.quantizing import compress
from tests.seers import SEERS

pytestmark = pytest.mark.slow
# With so many blocks, two or three short requests start together, and they cannot all finish.
FEW_BLOCKS = dict.fromkeys(SEERS, 8) | {"qwen3_5": 19, "qwen3_5_moe": 19, "gemma3": 8}
FEW_BLOCKS |= {"gemma4_small": 12, "gemma4_large": 11, "gemma4_unified": 11}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return cache(lambda name: SEERS[name].save(tmp_path_factory.mktemp(name)))


def with_weights(folder, target, change):
    """Returns a copy of a checkpoint, in which `change` has been applied to the dictionary of all its tensors."""
    copy = shutil.copytree(folder, target)
    save_file(change(load_file(copy / "model.safetensors")), copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("name", SEERS)
def test_images_match_transformers_however_a_request_is_scheduled(load, seer, name):
    folder = seer(name)
    model = oracle(folder)
    scenes = whole_scenes(folder)
    engine = load(folder, enable_prefix_caching=False, max_num_batched_tokens=1024, num_blocks=256)
    assert_scenes_match(engine, model, scenes[:1])  # alone
    assert_scenes_match(engine, model, scenes)  # batched
    assert_scenes_match(engine, model, scenes[2:3], max_tokens=1)  # Text finds nothing that they have left.

    engine = load(folder, max_num_batched_tokens=13, max_num_seqs=4, speculative_tokens=2, num_blocks=256)
    assert assert_scenes_match(engine, model, scenes) == [0] * 4  # in chunks, with drafts
    assert engine.stats().drafted_tokens > 0

    last = scenes[-1]
    assert min(assert_scenes_match(engine, model, scenes[:1] + scenes[-1:])) >= 32  # from the cache
    other_image = WholeScene.of(folder, words(21, 6), noise(90, 70, seed=8))
    assert other_image.tokens == last.tokens
    assert assert_scenes_match(engine, model, [other_image]) <= [16]

    [whole] = run_scenes(engine, [last], max_tokens=12)
    engine = load(folder, num_blocks=FEW_BLOCKS[name], max_num_seqs=4, max_num_batched_tokens=48)
    interrupted = last.request("resumed", max_tokens=12)
    engine.add(replace(interrupted, tokens=last.tokens + whole.tokens[:5], prompt_len=len(last.tokens)))
    resumed = engine.run_until_done()["resumed"]
    assert resumed.tokens == whole.tokens[5:]
    replace(last, tokens=last.tokens + whole.tokens[:5]).assert_matches(resumed, model)

    rivals = [WholeScene.of(folder, words(3, seed), noise(30 + 9 * seed, 20, seed), words(2)) for seed in range(3)]
    assert_scenes_match(engine, model, rivals, max_tokens=40)
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4_large", "mistral3"])
def test_a_cached_prefix_may_end_inside_an_image(load, seer, name):
    folder = seer(name)
    first = WholeScene.of(folder, words(5), noise(40, 30), words(3))
    [image] = first.images
    engine = load(folder)
    run_scenes(engine, [first], max_tokens=1)
    engine.add(first.request("scored", score_from=20, max_tokens=0))
    scored = engine.run_until_done()["scored"]
    assert image.start + 2 < scored.cached == 16 < image.end - 2
    replace(first, tokens=first.tokens[:20]).assert_matches(scored, oracle(folder))


def test_pacing_never_keeps_a_bidirectional_image_waiting_for_the_streams_to_end(load, seer, monkeypatch):
    monkeypatch.setattr(pacing, "SMOOTH_ROWS", 10)  # The image has 25 tokens.
    engine = load(seer("gemma3"))
    engine.add(Request("stream", words(3), Sampling(max_tokens=60, ignore_eos=True)))
    engine.step()
    engine.add(WholeScene.of(seer("gemma3"), words(3), noise(9, 9)).request("image", max_tokens=1))
    finished = []
    while not finished:
        finished = [update.id for update in engine.step() if update.finish]
    assert finished == ["image"]


def test_drafts_never_keep_a_bidirectional_image_waiting_for_the_streams_to_end(load, seer, monkeypatch):
    monkeypatch.setattr(DraftHistory, "take_turn", lambda self, length: True)  # A learned head never pauses either.
    engine = load(seer("gemma3"), max_num_batched_tokens=8, max_num_seqs=3, speculative_tokens=3, num_blocks=64)
    for name in "first", "second":
        engine.add(Request(name, words(3), Sampling(max_tokens=100, ignore_eos=True)))
    engine.step()
    engine.add(WholeScene.of(seer("gemma3"), words(3), noise(9, 9)).request("image", max_tokens=1))
    finished = []
    while not finished:
        finished = [update.id for update in engine.step() if update.finish]
    assert finished == ["image"]


def test_a_learned_head_drafts_beside_images_and_changes_no_token(load, seer, tmp_path):
    folder = heads.with_mtp(seer("qwen3_5"), tmp_path)
    engine = load(folder, speculative_tokens=3, max_num_batched_tokens=24)
    assert engine._runner.draft
    assert_scenes_match(engine, oracle(folder), whole_scenes(folder))
    assert engine.stats().drafted_tokens > 0


def test_mistral_small_4_has_the_same_tower_before_latent_attention(load, tmp_path):
    text = FAMILIES["mistral4"] | {"model_type": "mistral4"}
    folder = SEERS["mistral3"].save(tmp_path, **text, head_dim=text["qk_nope_head_dim"] + text["qk_rope_head_dim"])
    assert_scenes_match(load(folder), oracle(folder), whole_scenes(folder)[:1])


def test_a_step_in_which_rows_look_ahead_gives_no_chunk_to_cudnn(load, seer, monkeypatch):
    thresholds = []
    monkeypatch.setattr(layout, "cudnn_chunks", lambda chunks, _, least: thresholds.append(least) or [])
    engine = load(seer("gemma3"))
    monkeypatch.setattr(engine._runner._rank, "least_cudnn_pairs", 7)
    for piece, expected in (words(40), 7), (noise(9, 9), math.inf):
        thresholds.clear()
        run_scenes(engine, [WholeScene.of(seer("gemma3"), piece)], max_tokens=1)
        assert thresholds[0] == expected


def test_images_with_the_same_tokens_and_other_shapes_get_their_own_positions(load, seer):
    folder = seer("qwen3_vl")
    wide, tall = (WholeScene.of(folder, words(3), noise(*size), words(20)) for size in ((32, 16), (16, 32)))
    assert wide.tokens == tall.tokens
    assert assert_scenes_match(load(folder), oracle(folder), [wide, tall]) == [0, 0]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "gemma4_large", "gemma4_unified", "mistral3"])
def test_a_large_image_goes_through_the_tower_in_pieces(load, seer, monkeypatch, name):
    monkeypatch.setattr(tower_module, "PASS_PATCHES", 40)
    folder = seer(name)
    assert_scenes_match(load(folder), oracle(folder), whole_scenes(folder)[-1:], max_tokens=1)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "mistral3"])
def test_a_cpu_spreads_one_layer_of_a_large_image_over_several_steps(load, seer, monkeypatch, name):
    """One layer of a phone's photo takes a few cores longer than --step-timeout, which would end the worker."""
    folder = seer(name)
    scene = whole_scenes(folder)[-1]
    engine = load(folder, device="cpu", max_num_batched_tokens=1, max_num_seqs=1)
    tower = engine._runner.tower_cost.tower
    patches = tower.patches_in(*scene.images[0].pixels.tiles.shape[1:3])
    monkeypatch.setattr(tiles, "CPU_SLICE_PAIRS", patches**2 / 2.5)

    tokens_by_step = Counter()
    steps = 0
    finish = tower_module.TowerLayer.finish

    def counted(self, x, begun, grid, tokens):
        tokens_by_step[steps] += tokens.stop - tokens.start
        return finish(self, x, begun, grid, tokens)

    monkeypatch.setattr(tower_module.TowerLayer, "finish", counted)
    engine.add(scene.request("photo", max_tokens=1))
    while engine.busy:
        steps += 1
        updates = engine.step()
    scene.assert_matches(updates[-1], oracle(folder))
    assert len(tokens_by_step) == 3 * tower.depth
    assert max(tokens_by_step.values()) == math.ceil(patches / tower.token_patches / 3)


@pytest.mark.parametrize("name", SEERS)
def test_each_tower_runs_in_bfloat16_as_on_a_gpu(load, seer, monkeypatch, name):
    """A CPU keeps its tower in float32, so here it is made to load it as a GPU does."""
    folder = seer(name)
    pixels = torch.tensor(WholeScene.of(folder, noise(33, 20)).images[0].pixels.tiles)

    def features(dtype):
        tower = load(folder, dtype=dtype, device="cpu")._runner._rank.model.tower
        with torch.inference_mode():
            return tower.project(tower.run(tower.embed(pixels, adapter=-1), range(tower.spec.depth)))

    exact = features("float32")
    monkeypatch.setattr(Reader, "as_small", lambda self, values: values.to(self.dtype))
    rounded = features("bfloat16")
    assert rounded.dtype == torch.bfloat16
    assert (rounded - exact).norm() < 0.15 * exact.norm()


def test_every_rank_places_the_images(seer, device):
    folder = seer("qwen3_vl")
    with on_one_device(folder, device, 2, "gloo", num_blocks=128, max_num_batched_tokens=30) as engine:
        assert_scenes_match(engine, oracle(folder), whole_scenes(folder))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_an_adapter_changes_the_towers_linear_layers_or_else_takes_no_images(load, seer, tmp_path, name):
    folder = seer(name)
    merged = adapt(oracle(folder), tmp_path / "linear", r=4)
    with_convolution = r".*(patch_embed\.proj|patch_embedding|down_proj)"
    adapt(oracle(folder), tmp_path / "convolution", r=4, target_modules=with_convolution)
    engine = load(folder, {each: tmp_path / each for each in ("linear", "convolution")})
    scene, _, text, _ = whole_scenes(folder)
    [update] = run_scenes(engine, [scene], adapter="linear")
    scene.assert_matches(update, merged, tolerance=2e-3)

    assert len(run_scenes(engine, [text], adapter="convolution")[0].tokens) == 6
    with pytest.raises(RequestError, match="'convolution' changes more of the vision tower than its linear layers"):
        engine.add(scene.request("refused", adapter="convolution"))


@pytest.mark.parametrize(
    ("name", "quantised"), [("qwen3_5", r".*(language_model|layers).*mlp.*_proj"), ("mistral3", r".*_proj")]
)
def test_a_quantised_checkpoint_reads_images(load, seer, tmp_path, name, quantised):
    packed, twin = compress(seer(name), tmp_path, {quantised: "fp8-channel"})
    assert_scenes_match(load(packed), oracle(twin), whole_scenes(seer(name))[:1])


def test_gemma_3s_tower_has_two_names(load, seer, tmp_path):
    def as_published(weights):
        renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
        assert "vision_tower.vision_model.post_layernorm.weight" in renamed
        return renamed

    folder = seer("gemma3")
    copy = with_weights(folder, tmp_path / "model", as_published)
    assert_scenes_match(load(copy), oracle(folder), whole_scenes(folder)[-1:])


def test_qwen2_5_vl_has_a_flat_config_as_published(load, seer, tmp_path):
    folder = seer("qwen2_5_vl")
    copy = shutil.copytree(folder, tmp_path / "model")
    config = json.loads((copy / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    (copy / "config.json").write_text(json.dumps(config))
    assert_scenes_match(load(copy), oracle(folder), whole_scenes(folder)[-1:])


@pytest.mark.parametrize("in_fp8", [False, True])
def test_qwen3_vls_experts_are_published_with_their_inputs_first(load, tmp_path, in_fp8):
    folder = SEERS["qwen3_vl_moe"].save(tmp_path / "plain", as_in_memory=True)
    weights = load_file(folder / "model.safetensors")
    published = dict(weights)
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in weights if ".experts." in key]:
        stack = weights[key].mT.contiguous()
        published[key] = stack
        if in_fp8:
            scales = torch.rand(len(stack), stack.shape[1] // 32, stack.shape[2] // 32, generator=generator) + 0.5
            published[key] = stack.to(torch.float8_e4m3fn)
            published[f"{key}_scale_inv"] = scales
            by_value = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
            weights[key] = (published[key].float() * by_value).mT.contiguous()
    twin = with_weights(folder, tmp_path / "twin", lambda _: weights)
    copy = with_weights(folder, tmp_path / "published", lambda _: published)
    if in_fp8:
        config = json.loads((copy / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        (copy / "config.json").write_text(json.dumps(config))
    assert_logprobs_match(load(copy), oracle(twin), tolerance=1e-3, lengths=(19,))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("preprocessor_config.json", "{"),
        ("preprocessor_config.json", '{"patch_size": 3}'),
        ("preprocessor_config.json", '{"patch_size": 2, "do_resize": false}'),
        ("config.json", {"vision_config": None}),
        ("config.json", {"vision_config": {"patch_size": 2, "hidden_act": "relu"}}),
        ("config.json", {"vision_config": {"patch_size": 2}}),  # The tensors have other shapes.
        ("config.json", {"image_token_id": 300}),
    ],
)
def test_a_model_whose_tower_cannot_be_used_still_serves_text(load, seer, tmp_path, file, text):
    folder = seer("qwen3_5")
    copy = shutil.copytree(folder, tmp_path / "model")
    if not isinstance(text, str):
        text = json.dumps(json.loads((copy / file).read_text()) | text)
    (copy / file).write_text(text)
    engine = load(copy)
    with_tower = load(folder)
    assert engine.info.images is None
    assert engine.info.computation == with_tower.info.computation
    scene = WholeScene.of(folder, words(9))
    assert run_scenes(engine, [scene])[0].tokens == run_scenes(with_tower, [scene])[0].tokens


def test_a_tower_for_which_there_is_no_memory_is_left_out(load, seer, monkeypatch, caplog):
    count_pages = rank.count_pages

    def only_without_tower(spec, config, *arguments):
        if config.tower_of(spec):
            raise TooLittleMemory("the KV cache is short of its first block")
        return count_pages(spec, config, *arguments)

    monkeypatch.setattr(rank, "count_pages", only_without_tower)
    engine = load(seer("gemma3"), max_num_batched_tokens=8)
    assert (engine.info.images, engine.info.max_num_batched_tokens) == (None, 8)
    assert "without its vision tower, so images will be refused: the KV cache is short" in caplog.text


def test_images_that_the_model_cannot_read_are_refused(load, seer):
    def add(engine, shape, tokens):
        image = Image(Pixels(np.zeros((*shape, 3), np.uint8)), 0, len(tokens))
        engine.add(Request("bad", tokens, Sampling(max_tokens=1), images=(image,)))

    engine = load(seer("gemma4_large"))
    for shape, tokens, message in [
        ((1, 6, 8), [IMAGE_TOKEN], "8 x 6 pixels, but the model takes multiples of 6"),
        ((1, 6, 6 * 71), [IMAGE_TOKEN] * 71, "more than the model's 70 image tokens"),
        ((2, 6, 6), [IMAGE_TOKEN] * 2, "has 2 tiles, but the model takes one"),
        ((1, 6, 12), [IMAGE_TOKEN, 7, IMAGE_TOKEN], "other tokens between its image tokens"),
    ]:
        with pytest.raises(RequestError, match=message):
            add(engine, shape, tokens)
    with pytest.raises(RequestError, match="KV cache is too small to compute image 0"):
        add(load(seer("gemma4_large"), num_blocks=6), (1, 42, 60), words(40) + [IMAGE_TOKEN] * 70)
