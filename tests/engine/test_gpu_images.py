"""What only a GPU can show about images. test_images.py runs there too, and test_real_images.py has real weights."""

import json

import numpy as np
import pytest
import torch

from paged_inference_engine import Engine, EngineConfig, Image, Pixels, Request, Sampling
from paged_inference_engine.families import read_spec
from paged_inference_engine.run.tower_footprint import image_working_bytes
from tests.engine.driving import prompt

pytestmark = pytest.mark.usefixtures("gpu_only", "memory_returned")

IMAGE_TOKEN = 49190
SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "patch_size": 14}  # heads of 72
PUBLISHED = {  # the tower, the side of a merged square, and the decoder's width
    "smolvlm-256m": ({"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16, "image_size": 512}, 4, 576),
    "smolvlm-2.2b": (SO400M | {"image_size": 384}, 3, 2048),
    "idefics3-8b": (SO400M | {"image_size": 364}, 2, 4096),
}


@pytest.fixture(params=PUBLISHED)
def folder(request, tmp_path):
    """It has the published widths, and few layers."""
    vision, merged_side, hidden = PUBLISHED[request.param]
    text = {"hidden_size": hidden, "num_attention_heads": hidden // 64, "intermediate_size": 4 * hidden}
    text |= {"num_hidden_layers": 4, "vocab_size": 49280, "max_position_embeddings": 16384}
    config = {"model_type": "idefics3", "text_config": text, "vision_config": vision | {"num_hidden_layers": 2}}
    config |= {"scale_factor": merged_side, "image_token_id": IMAGE_TOKEN, "dtype": "bfloat16", "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    processor = {"max_image_size": {"longest_edge": vision["image_size"]}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    return tmp_path


def dummy(folder):
    return Engine.load(folder, EngineConfig(load_format="dummy", num_blocks=1000, max_num_seqs=16))


def run_images(engine, tile_counts):
    side = engine.info.images.tile_side
    for seed, tiles in enumerate(tile_counts):
        pixels = Pixels(np.random.default_rng(seed).integers(256, size=(tiles, side, side, 3), dtype=np.uint8))
        tokens = prompt(5, seed) + [IMAGE_TOKEN] * tiles * engine.info.images.tokens_in(side, side)
        engine.add(Request(str(seed), tokens, Sampling(max_tokens=4), images=(Image(pixels, 5, len(tokens)),)))
    assert [update.error for update in engine.run_until_done().values()] == [None] * len(tile_counts)


def test_images_compile_nothing_and_never_make_the_host_wait(folder, monkeypatch):
    engine = dummy(folder)
    assert_nothing_compiles_or_waits(engine, lambda: run_images(engine, [1, 17, 5, 13]), monkeypatch)


def test_the_tower_stays_inside_the_memory_that_is_set_aside_for_it(folder, monkeypatch):
    engine = dummy(folder)
    assert_tower_stays_in_its_memory(engine, folder, lambda: run_images(engine, [60, 17, 17]), monkeypatch)


def assert_nothing_compiles_or_waits(engine, run, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    features = engine._runner._rank._images
    write = features.write

    def write_without_waiting(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            write(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(features, "write", write_without_waiting)
    run()
    assert compiled == []


def assert_tower_stays_in_its_memory(engine, folder, run, monkeypatch):
    features = engine._runner._rank._images
    write = features.write
    peaks = []

    def measured(*arguments):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        write(*arguments)
        peaks.append(torch.cuda.max_memory_allocated() - before)

    monkeypatch.setattr(features, "write", measured)
    run()
    spec = read_spec(folder)
    bound = sum(image_working_bytes(spec.tower, engine._runner.config, spec.hidden))
    print("peak", max(peaks), "of", bound)
    assert bound / 50 < max(peaks) < bound
