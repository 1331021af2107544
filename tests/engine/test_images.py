"""Images in the engine, against Transformers on tiny random checkpoints. With --gpu, they run in CUDA graphs."""

import json
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paged_inference_engine import Image, Pixels, Request, RequestError, Sampling
from paged_inference_engine.model.tower import TowerLayer
from paged_inference_engine.weights.reader import Reader
from tests.checkpoints import IMAGE_PROCESSOR, IMAGE_TOKEN, WITH_IMAGES
from tests.engine.driving import assert_update_matches, oracle, run, values
from tests.engine.seeing import GREEDY, Scene, assert_scenes_match, run_scenes, unequal_scenes, words
from tests.engine.test_adapters import adapt
from tests.engine.test_parallel import on_one_device
from tests.pictures import noise
from tests.quantizing import compress

TOWER_LAYERS = 3


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("idefics3")


@pytest.fixture(scope="module")
def model(folder):
    return oracle(folder)


@pytest.fixture
def layer_runs(monkeypatch):
    """Lists the number of tiles in each call of a tower's layer."""
    counts = []
    call = TowerLayer.begin

    def counted(self, x, grid):
        counts.append(len(x))
        return call(self, x, grid)

    monkeypatch.setattr(TowerLayer, "begin", counted)
    return counts


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_images_match_transformers_alone_and_batched(load, tiny, family):
    engine, model = load(tiny(family), enable_prefix_caching=False, max_num_batched_tokens=512), oracle(tiny(family))
    for scene in unequal_scenes():
        assert_scenes_match(engine, model, [scene])
    assert_scenes_match(engine, model, unequal_scenes())


@pytest.mark.parametrize("step_rows", [1, 7, 14, 33])
def test_chunks_may_end_anywhere_and_each_tile_is_computed_once(load, folder, model, layer_runs, step_rows):
    scenes = unequal_scenes()
    assert_scenes_match(load(folder, max_num_batched_tokens=step_rows), model, scenes)
    tiles = sum(len(image.pixels.tiles) for scene in scenes for image in scene.images)
    assert sum(layer_runs) == tiles * TOWER_LAYERS


def test_preempted_requests_read_their_images_again(load, folder, model):
    engine = load(folder, num_blocks=9, max_num_batched_tokens=48, enable_prefix_caching=False)
    scenes = [Scene.of(words(3, seed), noise(90, 30, seed), words(2)) for seed in range(3)]
    assert_scenes_match(engine, model, scenes, max_tokens=40)
    assert engine.stats().preemptions > 0


def test_the_prefix_cache_knows_an_image_by_its_content(load, folder, model, layer_runs):
    engine = load(folder)
    first = Scene.of(words(20), noise(40, 40), words(20))  # Its tiles' tokens start at 21, 31, 41, 51 and 61.
    assert assert_scenes_match(engine, model, [first]) == [0]

    other_image = Scene.of(words(20), noise(40, 40, seed=1), words(20))
    assert other_image.tokens == first.tokens
    assert assert_scenes_match(engine, model, [other_image]) == [16]

    layer_runs.clear()
    next_turn = Scene.of(words(20), noise(40, 40), words(20), words(5))
    assert assert_scenes_match(engine, model, [next_turn]) == [80]
    assert not layer_runs

    ends_in_a_tile = Scene.of(words(20), noise(40, 40), words(3, seed=1))
    assert assert_scenes_match(engine, model, [ends_in_a_tile]) == [64]
    assert sum(layer_runs) == TOWER_LAYERS

    [without_image] = run(engine, [first.tokens], logprobs=20)
    assert without_image.cached == 16
    assert_update_matches(first.tokens, without_image, model)


def test_choices_that_start_together_share_their_tiles(load, folder, model, layer_runs):
    scene = Scene.of(noise(40, 40), words(20))
    assert assert_scenes_match(load(folder), model, [scene] * 3) == [0, 64, 64]
    assert sum(layer_runs) == 5 * TOWER_LAYERS


def test_an_image_token_outside_every_image_is_an_ordinary_token(load, folder, model):
    scene = Scene.of([IMAGE_TOKEN, 7], noise(90, 30), [IMAGE_TOKEN, IMAGE_TOKEN], noise(30, 90, 1), [8])
    assert_scenes_match(load(folder), model, [scene])


def test_drafts_scores_and_resuming_work_with_images(load, folder, model):
    scene = Scene.of(words(4), noise(90, 30), words(3) * 4)
    engine = load(folder, speculative_tokens=3, warmup=True, max_num_batched_tokens=32, max_num_seqs=4)
    [whole] = run_scenes(engine, [scene], max_tokens=20)
    scene.assert_matches(whole, model)
    assert engine.stats().drafted_tokens > 0

    [scored] = run_scenes(engine, [scene], score_from=1, max_tokens=0)
    assert_update_matches(scene.tokens[:1], scored, scene.seen_by(model), 3e-4)

    engine = load(folder)
    interrupted = scene.request("resumed", max_tokens=20)
    engine.add(replace(interrupted, tokens=scene.tokens + whole.tokens[:8], prompt_len=len(scene.tokens)))
    assert engine.run_until_done()["resumed"].tokens == whole.tokens[8:]


def test_a_request_that_is_aborted_inside_a_tile_leaves_nothing_behind(load, folder, model):
    engine = load(folder, max_num_batched_tokens=5)
    for steps in (1, 2, 4, 5):
        engine.add(Scene.of(noise(90, 30, seed=steps)).request("dropped"))
        for _ in range(steps):
            engine.step()
        engine.abort("dropped")
        assert_scenes_match(engine, model, [Scene.of(noise(20, 90, seed=100 + steps))], max_tokens=1)


def test_a_stream_gains_a_token_in_every_step_while_the_tower_works_in_pieces(load, folder, layer_runs):
    engine = load(folder, max_num_batched_tokens=8)  # A layer of one tile is charged as 5 rows.
    engine.add(Request("stream", words(3), Sampling(max_tokens=200, ignore_eos=True)))
    engine.step()
    engine.add(Scene.of(noise(40, 40)).request("image", max_tokens=1))
    finished = []
    while "image" not in finished:
        before = sum(layer_runs)
        updates = engine.step()
        assert sum(layer_runs) - before <= 2  # A GPU may run a step that it had deferred, and then the next.
        assert any(update.tokens for update in updates if update.id == "stream")
        finished = [update.id for update in updates if update.finish]
    assert layer_runs == [1] * 5 * TOWER_LAYERS


def test_steps_with_images_may_start_at_once_or_be_deferred(load, folder, model, device, monkeypatch):
    """A coin decides, and a CPU has a stand-in for the event, so that it takes a GPU's path through the runner."""
    engine = load(folder, max_num_batched_tokens=14)
    coin = random.Random(0)
    monkeypatch.setattr(engine._runner, "_would_hold_back", lambda *_: coin.random() < 0.5)
    if device == "cpu":
        monkeypatch.setattr(engine._runner, "_done", SimpleNamespace(record=tuple, synchronize=tuple))
    assert_scenes_match(engine, model, unequal_scenes())


def test_adapters_change_the_tower_too(load, folder, model, tmp_path):
    models = {
        None: model,
        "whole": adapt(oracle(folder), tmp_path / "whole", r=4),
        "tower": adapt(oracle(folder), tmp_path / "tower", r=2, target_modules=["fc1", "proj"]),
    }
    engine = load(folder, {name: tmp_path / name for name in models if name}, max_num_batched_tokens=200)
    scene = Scene.of(words(4), noise(90, 30), words(3))
    for name in models:
        engine.add(scene.request(str(name), adapter=name))
    done = engine.run_until_done()
    for name, merged in models.items():
        scene.assert_matches(done[str(name)], merged, tolerance=1e-3)
    assert (values(done["tower"]) - values(done["None"])).abs().max() > 0.05


@pytest.mark.parametrize(
    ("ranks", "backend"), [pytest.param(2, "gloo", marks=pytest.mark.slow), pytest.param(1, "nccl")]
)
def test_the_leader_runs_the_tower_for_all_ranks(folder, model, device, ranks, backend):
    if (backend, device) == ("nccl", "cpu"):
        pytest.skip("needs a GPU: make test-gpu")
    with on_one_device(folder, device, ranks, backend, num_blocks=40, max_num_batched_tokens=14) as engine:
        assert_scenes_match(engine, model, unequal_scenes())


def test_16_bits_stay_near_float32(load, folder, model, half):
    scene = unequal_scenes()[0]
    [exact] = run_scenes(load(folder), [scene], score_from=1, max_tokens=0)
    [rounded] = run_scenes(load(folder, dtype=half), [scene], score_from=1, max_tokens=0)
    [blind] = run(load(folder), [scene.tokens], score_from=1, max_tokens=0)
    error = (values(rounded) - values(exact)).abs().mean()
    assert error < (values(blind) - values(exact)).abs().mean() / 10


def test_the_tower_runs_in_bfloat16_as_on_a_gpu(load, folder, tmp_path, monkeypatch):
    """A CPU keeps its tower in float32, so here it is made to load it as a GPU does."""
    adapt(oracle(folder), tmp_path, r=4)
    tiles = torch.tensor(Scene.of(noise(40, 40)).images[0].pixels.tiles)

    def features(dtype):
        tower = load(folder, {"tuned": tmp_path}, dtype=dtype, device="cpu")._runner._rank.model.tower
        with torch.inference_mode():
            return tower.project(tower.run(tower.embed(tiles, adapter=0), range(TOWER_LAYERS)))

    exact = features("float32")
    monkeypatch.setattr(Reader, "as_small", lambda self, values: values.to(self.dtype))
    rounded = features("bfloat16")
    assert rounded.dtype == torch.bfloat16
    assert (rounded - exact).norm() < 0.05 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("quantised", [r".*text_model.*_proj", r".*(_proj|fc\d|projection\.proj)"])
def test_a_quantised_checkpoint_reads_images_whether_its_tower_is_plain_or_not(load, folder, tmp_path, quantised):
    packed, twin = compress(folder, tmp_path, {quantised: "fp8-channel"})
    assert_scenes_match(load(packed), oracle(twin), unequal_scenes()[:1])


@pytest.mark.parametrize("asked", [True, False])
def test_text_is_served_without_the_towers_weights(load, folder, model, tmp_path, caplog, asked):
    copy = shutil.copytree(folder, tmp_path / "model")
    weights = load_file(copy / "model.safetensors")
    save_file({key: value for key, value in weights.items() if "vision" not in key}, copy / "model.safetensors")
    engine = load(copy, language_model_only=asked)
    assert ("lacks the weight vision_model" in caplog.text) != asked
    assert engine.info.images is None
    assert_scenes_match(engine, model, [Scene.of(words(9))])
    with pytest.raises(RequestError, match="without a vision tower"):
        engine.add(Scene.of(noise(9, 9)).request("refused"))


def test_a_model_without_its_processors_file_serves_text(load, folder, model, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "preprocessor_config.json").unlink()
    assert load(copy).info.images is None
    (copy / "processor_config.json").write_text(json.dumps({"image_processor": IMAGE_PROCESSOR}))
    assert_scenes_match(load(copy), model, [Scene.of(noise(9, 9))])


def test_a_tower_with_more_layers_than_its_config_says_is_left_out(load, folder, edited, caplog):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    assert load(edited("idefics3", vision_config=vision | {"num_hidden_layers": 2})).info.images is None
    assert "holds model.vision_model.encoder.layers.2" in caplog.text


def test_other_families_refuse_images(load, tiny):
    with pytest.raises(RequestError, match="takes no images"):
        load(tiny("llama")).add(Scene.of(noise(9, 9)).request("refused"))


def test_images_that_do_not_fit_their_prompt_are_refused(load, folder):
    engine = load(folder)
    scene = Scene.of(words(2), noise(90, 30), words(2))
    [image] = scene.images
    small_tiles = Pixels(np.zeros((3, 24, 24, 3), np.uint8))
    for images, prompt_len, message in [
        ((replace(image, end=image.end - 2),), None, r"needs 27 image tokens \(id 299\), but .* has 26"),
        ((image, image), None, "image 1 must lie inside the prompt, after the image before it"),
        ((image,), 10, "image 0 must lie inside the prompt"),
        ((Image(small_tiles, image.start, image.end),), None, "tiles of 24 x 24 pixels, but the model takes 26 x 26"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.add(Request("bad", scene.tokens, Sampling(**GREEDY), images=images, prompt_len=prompt_len))
    for tiles in torch.zeros(1, 26, 26, 3).numpy(), np.zeros((1, 3, 26, 26), np.uint8):
        with pytest.raises(RequestError, match="must be uint8 with the shape"):
            Pixels(tiles)


def test_pixels_do_not_follow_later_changes_to_their_array():
    array = np.zeros((1, 4, 4, 3), np.uint8)
    pixels = Pixels(array)
    array[0, 0, 0, 0] = 1
    assert not pixels.tiles.any()
    assert pixels != Pixels(array)
    assert pixels != Pixels(np.zeros((1, 2, 8, 3), np.uint8))
