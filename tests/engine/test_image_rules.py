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
