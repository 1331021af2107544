"""A model's rules for the sizes and the tokens of images, against Transformers' processor."""

import json
import random
import subprocess
import sys

import PIL.Image
import pytest
from transformers import Idefics3ImageProcessorPil, Idefics3Processor

from paged_inference_engine import SetupError
from paged_inference_engine.families import read_vision
from paged_inference_engine.spec.images import Size
from tests.checkpoints import IMAGE_PROCESSOR
from tests.seers import processed


def expansion_by_transformers(size, overrides):
    tiles = Idefics3ImageProcessorPil(**IMAGE_PROCESSOR | overrides)(
        [PIL.Image.new("RGB", size)], return_row_col_info=True
    )
    processor = Idefics3Processor.__new__(Idefics3Processor)  # A whole one would need a tokenizer.
    processor.image_token, processor.image_seq_len = "<image>", 9
    processor.fake_image_token, processor.global_image_tag = "<fake_token_around_image>", "<global-img>"
    return processor.replace_image_token(tiles, 0)


@pytest.mark.parametrize(
    "overrides", [{}, {"size": {"longest_edge": 111}}, {"size": {"longest_edge": 20}}, {"do_image_splitting": False}]
)
def test_an_image_of_any_shape_gets_the_processors_text(tiny, overrides):
    rules = read_vision(tiny("idefics3"), overrides).rules
    rng = random.Random(0)
    sizes = [(1, 1), (4000, 2), (1, 900), (52, 26), (52, 27), (27, 52)]
    sizes += [(rng.randint(1, 200), rng.randint(1, 200)) for _ in range(60)]
    for size in sizes:
        layout = rules.layout(Size(*size))
        assert layout.text == expansion_by_transformers(size, overrides), size
        assert layout.image_tokens == layout.text.count("<image>")


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({}, {"max_pixels": 5}, "cannot set max_pixels for this model; supported: size, do_image_splitting"),
        ({}, {"size": {"longest_edge": 0}}, "--mm-processor-kwargs has a bad size.longest_edge"),
        ({"do_resize": False}, {}, "the image processor in .* has do_resize False, which is not supported"),
        ({"max_image_size": {"longest_edge": 52}}, {}, "tiles of 52 pixels, but the tower reads 26"),
    ],
)
def test_bad_settings_are_named(edited, settings, overrides, message):
    folder = edited("idefics3")
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR | settings))
    with pytest.raises(SetupError, match=message):
        read_vision(folder, overrides)


TEXT = {"vocab_size": 2**19, "hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 8, "max_position_embeddings": 512}
TEXT |= {"hidden_size_per_layer_input": 0}
QWEN3_5 = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
MISTRAL3 = {"patch_size": 14, "size": {"longest_edge": 1540}}
# Each has a family's published settings, and its image tokens at 1 x 1, 640 x 480, 1920 x 1080 and 4032 x 3024.
PUBLISHED = {
    "qwen3_5": ({}, QWEN3_5, [64, 300, 2040, 11844]),
    "qwen2_5_vl": ({"hidden_size": 1280}, {"min_pixels": 3136, "max_pixels": 12845056}, [4, 391, 2691, 15552]),
    "gemma3": ({"image_size": 896, "patch_size": 14}, {"size": {"height": 896, "width": 896}}, [256] * 4),
    "gemma4": ({}, {"patch_size": 16}, [256, 266, 264, 266]),
    "mistral3": ({"image_size": 1540, "patch_size": 14}, MISTRAL3, [1, 414, 1705, 2310]),
}


def published(folder, family):
    vision, processor, _ = PUBLISHED[family]
    text = TEXT | ({"head_dim": 128} if family == "qwen2_5_vl" else {})
    config = {"model_type": family, "text_config": text, "vision_config": vision, "spatial_merge_size": 2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.mark.parametrize("family", PUBLISHED)
def test_common_sizes_get_the_published_number_of_tokens_and_any_other_fits_the_tower(tmp_path, family):
    tower, rules = read_vision(published(tmp_path, family))
    common = [Size(1, 1), Size(640, 480), Size(1920, 1080), Size(4032, 3024)]
    assert [rules.layout(size).image_tokens for size in common] == PUBLISHED[family][2]
    for size in Size(65535, 1), Size(2, 4000), Size(16000, 16000), Size(65535, 4000):
        layout = rules.layout(size)
        width, height = layout.tiling.tile
        assert 0 < layout.image_tokens == tower.input.tokens_in(height, width) <= tower.most_tokens
        assert layout.text.count(rules.image_token) == layout.image_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_5", {"min_pixels": 4096, "max_pixels": 30000}),
        ("qwen2_5_vl", {"max_pixels": 20000}),
        ("gemma4", {"max_soft_tokens": 70}),
        ("mistral3", {"size": {"longest_edge": 200}}),
    ],
)
def test_a_whole_image_of_any_shape_gets_the_processors_size(tmp_path, family, overrides):
    tower, rules = read_vision(published(tmp_path, family), overrides)
    rng = random.Random(0)
    sizes = [(2, 300), (390, 2), (48, 80), (42, 70)]  # The last two are halfway between multiples of a token.
    sizes += [(rng.randint(4, 400), rng.randint(4, 400)) for _ in range(40)]
    for size in sizes:
        inputs = processed(tmp_path, [PIL.Image.new("RGB", size)], **overrides)
        if family == "gemma4":
            width, height = (inputs["image_position_ids"][0].amax(0) + 1) * tower.patch_side
        elif family == "mistral3":
            height, width = inputs["image_sizes"][0]
        else:
            height, width = inputs["image_grid_thw"][0, 1:] * tower.patch_side
        assert rules.layout(Size(*size)).tiling.tile == (width, height), size


def test_an_operators_size_prevails_over_qwens_older_keys_and_those_for_video_are_ignored(tmp_path):
    overrides = {"size": {"longest_edge": 100 * 28 * 28}, "fps": 2}
    rules = read_vision(published(tmp_path, "qwen2_5_vl"), overrides).rules
    assert [rules.layout(Size(side, side)).image_tokens for side in (1, 2000)] == [4, 100]


def test_the_rules_need_neither_torch_nor_numpy(tiny):
    program = f"""
import sys
from pathlib import Path
from paged_inference_engine.families import read_vision
from paged_inference_engine.spec.images import Size
print(read_vision(Path({str(tiny("idefics3"))!r})).rules.layout(Size(9, 9)).image_tokens)
print("torch" in sys.modules, "numpy" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["45", "False", "False"]
