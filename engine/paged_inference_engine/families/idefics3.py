"""Describes Idefics3 and SmolVLM: a Llama that reads images in square tiles, through a SigLIP tower."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import model_validator

from ..api.errors import ImagesUnavailable
from ..files.json_files import Json
from ..spec import images
from ..spec.model import ModelSpec
from ..spec.model.tower import JoinSpec, ProductSpec
from .config import Config, Count, Size
from .llama import llama
from .multimodal import text_of
from .siglip import SiglipConfig
from .vision import LANCZOS, ProcessorConfig, Resample, Vision

TOWER_TENSORS = r"vision_model\.", r"connector\."
IMAGE_TOKEN = "<image>"
BOUNDARY = "<fake_token_around_image>"
LONGEST_EDGE = 4096  # The processor never makes an image larger, whatever its settings say.


class TextConfig(Config):
    """A nested config is saved without the keys that have Llama's defaults."""

    model_type: Literal["llama"] = "llama"
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 2048


class VisionConfig(SiglipConfig):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class Idefics3Config(Config):
    text_config: TextConfig
    vision_config: VisionConfig = VisionConfig()
    image_token_id: Count = 128257
    scale_factor: Size = 2

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        patches = self.vision_config.image_size // self.vision_config.patch_size
        if not patches or patches % self.scale_factor:
            raise ValueError(f"has scale_factor {self.scale_factor}, for tiles of {patches} patches a side")
        if self.image_token_id >= self.text_config.vocab_size:
            raise ValueError(f"has image_token_id {self.image_token_id}, which is not in the vocabulary")
        return self


class Edge(Config):
    longest_edge: Size


class Idefics3Processor(ProcessorConfig):
    adjustable = ("size", "do_image_splitting", "resample")
    resample: Resample = LANCZOS
    size: Edge = Edge(longest_edge=4 * 364)
    max_image_size: Edge = Edge(longest_edge=364)
    do_image_splitting: bool = True


def idefics3(config: Json) -> ModelSpec:
    keys = Idefics3Config.model_validate(config)
    text_config = config["text_config"] | keys.text_config.model_dump()
    text = text_of(config | {"text_config": text_config}, llama)
    return replace(text, prefixes=("model.text_model.", "model."), ignored=(*text.ignored, *TOWER_TENSORS))


def idefics3_vision(config: Json, processor: Idefics3Processor) -> Vision:
    keys = Idefics3Config.model_validate(config)
    siglip = keys.vision_config
    if processor.max_image_size.longest_edge != siglip.image_size:
        sizes = f"tiles of {processor.max_image_size.longest_edge} pixels, but the tower reads {siglip.image_size}"
        raise ImagesUnavailable(f"the image processor's max_image_size gives {sizes}: use the model's own files")
    projection = ProductSpec(
        name="connector.modality_projection.proj",
        inputs=siglip.hidden_size * keys.scale_factor**2,
        outputs=keys.text_config.hidden_size,
    )
    tower = siglip.tower(
        "vision_model",
        processor,
        token_id=keys.image_token_id,
        merged_side=keys.scale_factor,
        projector=(JoinSpec(), projection),
        patterns=TOWER_TENSORS,
    )
    return Vision(tower, _Rules(processor, tile_tokens=tower.most_tokens))


@dataclass(frozen=True, slots=True)
class _Rules:
    """The arithmetic is in floats and truncates as the processor's does, since one pixel can add a row of tiles."""

    processor: Idefics3Processor
    tile_tokens: int
    placeholder: str = IMAGE_TOKEN
    image_token: str = IMAGE_TOKEN

    def layout(self, size: images.Size) -> images.ImageLayout:
        side = self.processor.max_image_size.longest_edge
        tile = images.Size(side, side)
        scaled = _scaled(size, self.processor.size.longest_edge, multiple=2)
        if max(scaled) > LONGEST_EDGE:
            scaled = _scaled(scaled, LONGEST_EDGE, multiple=1)
        tiled = tile
        if self.processor.do_image_splitting:
            tiled = _scaled(scaled, _round_up(max(scaled), side), multiple=side)

        features = IMAGE_TOKEN * self.tile_tokens
        text = f"{BOUNDARY}<global-img>{features}{BOUNDARY}"
        if tiled != tile:
            columns = range(1, tiled.width // side + 1)
            lines = [
                "".join(f"{BOUNDARY}<row_{row}_col_{column}>{features}" for column in columns)
                for row in range(1, tiled.height // side + 1)
            ]
            text = "\n".join(lines) + "\n\n" + text
        resample = self.processor.resample
        tiling = images.Tiling(resizes=(scaled, tiled), resample=resample, tile=tile, overview=tiled != tile)
        return images.ImageLayout(tiling=tiling, text=text, image_tokens=text.count(IMAGE_TOKEN))


def _scaled(size: images.Size, longer: int, *, multiple: int) -> images.Size:
    """Gives the longer side that length. The other keeps the ratio, and is then rounded up to the multiple."""
    ratio = size.width / size.height
    is_wide = size.width >= size.height
    shorter = int(longer / ratio) if is_wide else int(longer * ratio)
    shorter = max(1, _round_up(shorter, multiple))
    return images.Size(longer, shorter) if is_wide else images.Size(shorter, longer)


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple
