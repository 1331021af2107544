"""The families that read an image whole, at their published widths, with a few layers of random weights."""

import json

import numpy as np
import pytest
import torch

from paged_inference_engine import Engine, EngineConfig, Image, Pixels, Request, Sampling
from tests.checkpoints import FULL, IMAGE_TOKEN, SLIDING
from tests.engine.driving import expected_logprobs, values
from tests.engine.seeing import WholeScene, run_scenes, words
from tests.engine.test_gpu_families import (
    DELTA_NETS,
    GEMMA4_WIDTHS,
    QWEN3_EXPERTS,
    random_model,
    widths,
)
from tests.engine.test_gpu_images import assert_nothing_compiles_or_waits, assert_tower_stays_in_its_memory
from tests.pictures import noise
from tests.seers import Seer

pytestmark = pytest.mark.usefixtures("gpu_only", "memory_returned")


def mrope(theta, sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, "mrope_section": sections}}


SO400M = {"hidden_size": 1152, "intermediate_size": 4304}  # Its 16 heads have 72 channels.
QWEN3_TOWER = SO400M | {"depth": 3, "num_heads": 16}
QWEN3_PROCESSOR = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
QWEN2_5_TOWER = {"depth": 3, "hidden_size": 1280, "fullatt_block_indexes": [1], "out_hidden_size": 3584}
GEMMA_TOWER = SO400M | {"num_hidden_layers": 2, "num_attention_heads": 16}
GEMMA_TEXT = {"head_dim": 256, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "sliding_window": 128}
GEMMA4_LARGE = GEMMA4_WIDTHS | GEMMA_TEXT | {"enable_moe_block": True, "use_bidirectional_attention": "vision"}
GEMMA4_LARGE |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
GEMMA4_SMALL = {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256, "sliding_window": 128}
PIXTRAL = {"model_type": "pixtral", "num_hidden_layers": 2, "image_size": 1540, "patch_size": 14, "hidden_act": "silu"}
PUBLISHED = {
    "qwen3.5-9b": Seer(
        "qwen3_5",
        QWEN3_TOWER | {"out_hidden_size": 4096},
        QWEN3_PROCESSOR,
        widths(4096, 12288, 16, 4) | DELTA_NETS | mrope(1e7, [11, 11, 10]),
    ),
    "qwen3-vl-8b": Seer(
        "qwen3_vl",
        QWEN3_TOWER | {"out_hidden_size": 4096, "deepstack_visual_indexes": [0, 1, 2]},
        QWEN3_PROCESSOR,
        widths(4096, 12288, 32, 8) | {"head_dim": 128, "num_hidden_layers": 4} | mrope(5e6, [24, 20, 20]),
    ),
    "qwen3-vl-30b-a3b": Seer(
        "qwen3_vl_moe",
        QWEN3_TOWER | {"out_hidden_size": 2048, "deepstack_visual_indexes": [1]},
        QWEN3_PROCESSOR,
        widths(2048, 6144, 32, 4) | QWEN3_EXPERTS | {"num_hidden_layers": 2} | mrope(5e6, [24, 20, 20]),
    ),
    "qwen2.5-vl-7b": Seer(
        "qwen2_5_vl",
        QWEN2_5_TOWER,
        {"min_pixels": 3136, "max_pixels": 12845056},
        widths(3584, 18944, 28, 4) | mrope(1e6, [16, 24, 24]),
    ),
    "gemma-3-12b": Seer(
        "gemma3",
        GEMMA_TOWER | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        {"size": {"height": 896, "width": 896}},
        widths(3840, 15360, 16, 8) | GEMMA_TEXT | {"query_pre_attn_scalar": 256},
    ),
    "gemma-4-26b-a4b": Seer(
        "gemma4",
        GEMMA_TOWER | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True},
        {"patch_size": 16},
        widths(2816, 2112, 16, 8) | GEMMA4_LARGE,
    ),
    "gemma-4-e2b": Seer(
        "gemma4",
        {"num_hidden_layers": 2, "use_clipped_linears": True},
        {"patch_size": 16},
        widths(1536, 6144, 8, 1) | GEMMA4_SMALL,
    ),
    "gemma-4-12b": Seer(
        "gemma4_unified",
        {"mm_embed_dim": 3840},
        {"patch_size": 16},
        widths(3840, 15360, 16, 8) | GEMMA_TEXT | {"global_head_dim": 512},
    ),
    "mistral-small-3": Seer(
        "mistral3",
        PIXTRAL,
        {"patch_size": 14, "size": {"longest_edge": 1540}},
        widths(5120, 32768, 32, 8) | {"head_dim": 128},
    ),
}


@pytest.fixture(params=PUBLISHED)
def model(request, tmp_path, device):
    """It is also saved in `tmp_path`. Its head gives the image token a logit of 0, so that no reply has it."""
    seer = PUBLISHED[request.param]
    outer = seer.outer_keys | {"tie_word_embeddings": False}  # A tied random model only repeats its input.
    model = random_model(seer.family, seer.text | {"outer": outer, "max_position_embeddings": 32768}, device)
    model.get_output_embeddings().weight[IMAGE_TOKEN] = 0
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(seer.processor))
    yield model
    for weights in tmp_path.glob("*.safetensors"):
        weights.unlink()


def test_bfloat16_is_as_near_to_float32_as_transformers_own(load, tmp_path, model):
    """Quantiles, since rounding makes a few rows choose another expert on either side."""
    engine = load(tmp_path, dtype="bfloat16", block_size=64, num_blocks=256, max_num_batched_tokens=640)
    scenes = [
        WholeScene.of(tmp_path, words(7), noise(640, 480, 1), words(3), noise(200, 700, 2), words(100)),
        WholeScene.of(tmp_path, words(30, 3), noise(1280, 720, 3), words(100, 4)),
    ]
    updates = run_scenes(engine, scenes, max_tokens=100, logprobs=0, temperature=1.0, top_k=50, seed=0)

    def by_transformers():
        each = [
            expected_logprobs(scene.tokens, update, scene.seen_by(model))[range(len(update.tokens)), update.tokens]
            for scene, update in zip(scenes, updates, strict=True)
        ]
        return torch.cat(each)

    rounded = by_transformers()
    model.float()
    exact = by_transformers()
    ours = torch.cat([values(update) for update in updates])
    our_error, their_error = ((some - exact).abs().quantile(torch.tensor([0.5, 0.8])) for some in (ours, rounded))
    print(our_error.tolist(), their_error.tolist(), exact.std().item())
    assert (our_error < 1.5 * their_error).all()
    assert (their_error < exact.std() / 10).all(), "the bound is too loose to catch anything"


def test_the_largest_image_compiles_nothing_and_stays_in_its_memory(tmp_path, model, monkeypatch):
    engine = Engine.load(tmp_path, EngineConfig(num_blocks=600, max_num_seqs=16, enable_prefix_caching=False))
    takes = engine.info.images
    side = takes.tile_side or int(takes.most_tokens**0.5) * takes.token_side

    def run_images():
        for name, each in enumerate([side, takes.tile_side or 3 * takes.token_side]):
            pixels = Pixels(np.random.default_rng(name).integers(256, size=(1, each, each, 3), dtype=np.uint8))
            tokens = words(5) + [IMAGE_TOKEN] * takes.tokens_in(each, each)
            engine.add(Request(str(name), tokens, Sampling(max_tokens=4), images=(Image(pixels, 5, len(tokens)),)))
        assert [update.error for update in engine.run_until_done().values()] == [None] * 2

    with monkeypatch.context() as patch:
        assert_nothing_compiles_or_waits(engine, run_images, patch)
    assert_tower_stays_in_its_memory(engine, tmp_path, run_images, monkeypatch)
