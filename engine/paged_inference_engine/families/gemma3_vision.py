"""Describes how Gemma 3 reads images: each is stretched to one square, and its rows see each other in every layer."""

from dataclasses import dataclass, replace
from math import isqrt

from ..api.errors import ImagesUnavailable
from ..files.json_files import Json
from ..spec import images
from ..spec.model.tower import BareMatrixSpec, PoolSpec
from ..spec.weights import NormSpec
from .config import Config, Count, Size
from .gemma3 import gemma3
from .siglip import SiglipConfig
from .vision import BILINEAR, ProcessorConfig, Resample, Vision, check_agrees, one_tile

TOWER_TENSORS = r"vision_tower\.(?!head\.)", r"multi_modal_projector\."  # Nothing reads SigLIP's pooling head.
START = "<start_of_image>"
IMAGE_TOKEN = "<image_soft_token>"
END = "<end_of_image>"


class Square(Config):
    height: Size = 224
    width: Size = 224


class Gemma3Processor(ProcessorConfig):
    adjustable = ("do_pan_and_scan", "resample")
    resample: Resample = BILINEAR
    size: Square = Square()
    do_pan_and_scan: bool = False


class Gemma3Keys(Config):
    vision_config: SiglipConfig
    image_token_index: Count = 262144
    mm_tokens_per_image: Size = 256


def gemma3_vision(config: Json, processor: Gemma3Processor) -> Vision:
    keys = Gemma3Keys.model_validate(config)
    siglip = keys.vision_config
    text = gemma3(config)
    if processor.do_pan_and_scan:
        raise ImagesUnavailable("do_pan_and_scan is not supported: turn it off, to read each image as one square")
    check_agrees("size", (processor.size.width, processor.size.height), (siglip.image_size, siglip.image_size))
    tokens_across = isqrt(keys.mm_tokens_per_image)
    if tokens_across**2 != keys.mm_tokens_per_image or not siglip.patches or siglip.patches % tokens_across:
        counts = f"mm_tokens_per_image {keys.mm_tokens_per_image}, for {siglip.patches} patches a side"
        raise ImagesUnavailable(f"config.json has {counts}")

    name = "multi_modal_projector"
    norm = NormSpec(f"{name}.mm_soft_emb_norm", siglip.hidden_size, siglip.layer_norm_eps, gains_from_zero=True)
    matrix = BareMatrixSpec(name=f"{name}.mm_input_projection_weight", inputs=siglip.hidden_size, outputs=text.hidden)
    tower = siglip.tower(
        "vision_tower",
        processor,
        token_id=keys.image_token_index,
        merged_side=siglip.patches // tokens_across,
        projector=(PoolSpec(), norm, matrix),
        patterns=TOWER_TENSORS,
    )
    layout = images.ImageLayout(
        tiling=one_tile(images.Size(siglip.image_size, siglip.image_size), processor.resample),
        text=f"\n\n{START}{IMAGE_TOKEN * tower.most_tokens}{END}\n\n",
        image_tokens=tower.most_tokens,
    )
    return Vision(replace(tower, bidirectional_layers=tuple(range(len(text.layers)))), _Rules(layout))


@dataclass(frozen=True, slots=True)
class _Rules:
    of_every_image: images.ImageLayout
    placeholder: str = START
    image_token: str = IMAGE_TOKEN

    def layout(self, size: images.Size) -> images.ImageLayout:
        return self.of_every_image
