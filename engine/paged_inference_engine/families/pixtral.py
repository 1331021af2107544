"""Describes how Mistral 3 reads images: whole, through Pixtral's tower, with a marker after each row of tokens."""

import math
from dataclasses import dataclass
from typing import Literal

from pydantic import AliasChoices, AliasPath, Field

from ..files.json_files import Json
from ..spec import images
from ..spec.model import TowerLayerSpec, TowerSpec
from ..spec.model.tower import (
    ActivationSpec,
    ConvolutionSpec,
    JoinSpec,
    ProductSpec,
    Stages,
    TowerActivation,
    TowerRopeSpec,
)
from ..spec.rope import plain
from ..spec.weights import NormSpec
from .config import Config, Count, Factor, Size
from .mistral import mistral3
from .vision import BICUBIC, CLIP_MEAN, CLIP_STD, ProcessorConfig, Resample, Vision, check_heads, one_tile

TOWER_TENSORS = r"vision_tower\.", r"multi_modal_projector\."
IMAGE_TOKEN = "[IMG]"
ROW_END = "[IMG_BREAK]"
IMAGE_END = "[IMG_END]"
NORM_EPS = 1e-5


class Edge(Config):
    longest_edge: Size


class PixtralProcessor(ProcessorConfig):
    adjustable = ("size", "resample")
    resample: Resample = BICUBIC
    image_mean: tuple[float, float, float] = CLIP_MEAN
    image_std: tuple[Factor, Factor, Factor] = CLIP_STD
    size: Edge = Edge(longest_edge=1024)


class PixtralConfig(Config):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Size = 1024
    patch_size: Size = 16
    hidden_act: TowerActivation = "gelu"
    rope_theta: Factor = Field(
        10000.0, validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta")
    )

    def norm(self, name: str) -> NormSpec:
        return NormSpec(name, self.hidden_size, NORM_EPS)


class Mistral3Keys(Config):
    vision_config: PixtralConfig
    image_token_index: Count = 10
    projector_hidden_act: TowerActivation = "gelu"
    vision_feature_layer: Literal[-1] = -1
    multimodal_projector_bias: bool = False
    spatial_merge_size: Size = 2


def mistral3_vision(config: Json, processor: PixtralProcessor) -> Vision:
    keys = Mistral3Keys.model_validate(config)
    vision = keys.vision_config
    width = vision.hidden_size
    check_heads(width, vision.num_attention_heads, multiple=4)
    token_side = vision.patch_size * keys.spatial_merge_size

    frequencies = plain(vision.rope_theta, width // vision.num_attention_heads)
    still = (0.0,) * (len(frequencies) // 2)
    convolution = ConvolutionSpec(name="vision_tower.patch_conv", side=vision.patch_size, outputs=width, bias=False)
    tower = TowerSpec(
        token_id=keys.image_token_index,
        tile_side=None,
        most_tokens=math.ceil(vision.image_size / token_side) ** 2,
        patch_side=vision.patch_size,
        merged_side=keys.spatial_merge_size,
        pixel_scales=processor.pixel_scales,
        pixel_shifts=processor.pixel_shifts,
        width=width,
        stem=(convolution, vision.norm("vision_tower.ln_pre")),
        rope=TowerRopeSpec(row_frequencies=frequencies[::2] + still, column_frequencies=still + frequencies[1::2]),
        layers=tuple(_layer(vision, f"vision_tower.transformer.layers.{n}") for n in range(vision.num_hidden_layers)),
        projector=_projector(keys, decoder_norm=mistral3(config).norm),
        patterns=TOWER_TENSORS,
    )
    longest_edge = min(processor.size.longest_edge, vision.image_size)  # The tower was made for no more.
    return Vision(tower, _Rules(longest_edge=longest_edge, token_side=token_side, resample=processor.resample))


def _layer(vision: PixtralConfig, prefix: str) -> TowerLayerSpec:
    width = vision.hidden_size

    def product(name: str, *, inputs: int = width, outputs: int = width) -> ProductSpec:
        return ProductSpec(name=f"{prefix}.{name}", inputs=inputs, outputs=outputs)

    return TowerLayerSpec(
        heads=vision.num_attention_heads,
        attention_norm=vision.norm(f"{prefix}.attention_norm"),
        qkv=tuple(product(f"attention.{each}_proj") for each in "qkv"),
        out=(product("attention.o_proj"),),
        mlp_norm=vision.norm(f"{prefix}.ffn_norm"),
        gate=product("feed_forward.gate_proj", outputs=vision.intermediate_size),
        up=product("feed_forward.up_proj", outputs=vision.intermediate_size),
        activation=vision.hidden_act,
        down=(product("feed_forward.down_proj", inputs=vision.intermediate_size),),
    )


def _projector(keys: Mistral3Keys, *, decoder_norm: NormSpec) -> Stages:
    name = "multi_modal_projector"
    width = keys.vision_config.hidden_size
    hidden = decoder_norm.width
    bias = keys.multimodal_projector_bias
    return (
        NormSpec(f"{name}.norm", width, decoder_norm.eps),
        JoinSpec(channel_first=True),
        ProductSpec(
            name=f"{name}.patch_merger.merging_layer", inputs=width * keys.spatial_merge_size**2, outputs=width
        ),
        ProductSpec(name=f"{name}.linear_1", inputs=width, outputs=hidden, bias=bias),
        ActivationSpec(keys.projector_hidden_act),
        ProductSpec(name=f"{name}.linear_2", inputs=hidden, outputs=hidden, bias=bias),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class _Rules:
    """Pixtral's processor shrinks a very thin image to nothing. Here it keeps one row or column of tokens."""

    longest_edge: int
    token_side: int
    resample: int
    placeholder: str = IMAGE_TOKEN
    image_token: str = IMAGE_TOKEN

    def layout(self, size: images.Size) -> images.ImageLayout:
        side = self.token_side
        shrinking = max(1, max(size) / self.longest_edge)
        columns, rows = (max(1, math.ceil(math.floor(length / shrinking) / side)) for length in size)
        tiling = one_tile(images.Size(columns * side, rows * side), self.resample)
        text = ROW_END.join([IMAGE_TOKEN * columns] * rows) + IMAGE_END
        return images.ImageLayout(tiling=tiling, text=text, image_tokens=columns * rows)
