"""Describes how Gemma 4 reads images: each keeps its shape, and is scaled to a budget of tokens.

The unified model has no transformer in its tower, and embeds each token's square of pixels directly.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from ..api.errors import ImagesUnavailable
from ..files.json_files import Json
from ..spec import images
from ..spec.model import TowerLayerSpec, TowerSpec
from ..spec.model.tower import (
    CHANNELS,
    AxisPositionsSpec,
    PoolSpec,
    ProductSpec,
    Stages,
    StandardizeSpec,
    TowerActivation,
    TowerRopeSpec,
)
from ..spec.rope import plain
from ..spec.weights import NormSpec
from .config import Config, Count, Factor, Size
from .gemma3 import by_layer_type
from .gemma4 import Gemma4Config, unified_keys
from .vision import BICUBIC, ProcessorConfig, Resample, Vision, check_agrees, check_heads, one_tile

TOWER_TENSORS = (r"(vision_tower|vision_embedder|embed_vision)\.",)
IMAGE_TOKEN = "<|image|>"
START = "<|image>"
END = "<image|>"
MOST_TOKENS = 1120  # A worker is not told the budget, so it is ready for the largest.
LAYER_NORM_EPS = 1e-5


class Gemma4Processor(ProcessorConfig):
    adjustable = ("max_soft_tokens", "resample")
    resample: Resample = BICUBIC
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    image_std: tuple[Factor, Factor, Factor] = (1.0, 1.0, 1.0)
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    patch_size: Size = 16
    pooling_kernel_size: Size = 3

    @property
    def token_side(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class TextConfig(Gemma4Config):
    pad_token_id: Count = 0


class TowerRope(Config):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Factor = 100.0


class SharedVisionConfig(Config):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    rms_norm_eps: float = Field(1e-6, ge=0)

    def plain_norm(self, width: int) -> NormSpec:
        return NormSpec("", width, self.rms_norm_eps, has_gains=False)

    def into_decoder(self, width: int, text: TextConfig) -> Stages:
        projection = ProductSpec(name="embed_vision.embedding_projection", inputs=width, outputs=text.hidden_size)
        return self.plain_norm(width), projection


class VisionConfig(SharedVisionConfig):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    hidden_activation: TowerActivation = "gelu_pytorch_tanh"
    rope_parameters: TowerRope = TowerRope()
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    @property
    def dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class UnifiedVisionConfig(SharedVisionConfig):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


class Gemma4Keys(Config):
    text_config: Json
    vision_config: VisionConfig
    image_token_id: Count = 258880


class UnifiedKeys(Config):
    text_config: Json
    vision_config: UnifiedVisionConfig
    image_token_id: Count = 258880


def gemma4_vision(config: Json, processor: Gemma4Processor) -> Vision:
    keys = Gemma4Keys.model_validate(config)
    vision = keys.vision_config
    text = TextConfig.model_validate(by_layer_type(keys.text_config, slides=True))
    width = vision.hidden_size
    check_heads(width, vision.num_attention_heads, multiple=4)

    embedder = "vision_tower.patch_embedder"
    embedding = ProductSpec(name=f"{embedder}.input_proj", inputs=CHANNELS * vision.patch_size**2, outputs=width)
    positions = AxisPositionsSpec(
        name=f"{embedder}.position_embedding_table",
        positions=vision.position_embedding_size,
        width=width,
        axis_first=True,
    )
    pooling: Stages = (PoolSpec(scale=math.sqrt(width)),)
    if vision.standardize:
        pooling += (StandardizeSpec(bias="vision_tower.std_bias", scale="vision_tower.std_scale", width=width),)
    frequencies = plain(vision.rope_parameters.rope_theta, vision.dim // 2)
    still = (0.0,) * len(frequencies)
    tower = TowerSpec(
        token_id=keys.image_token_id,
        tile_side=None,
        most_tokens=min(MOST_TOKENS, vision.position_embedding_size // vision.pooling_kernel_size),
        patch_side=vision.patch_size,
        merged_side=vision.pooling_kernel_size,
        pixel_scales=tuple(2 * scale for scale in processor.pixel_scales),  # The tower wants -1 to 1.
        pixel_shifts=tuple(2 * shift - 1 for shift in processor.pixel_shifts),
        width=width,
        stem=(embedding, positions),
        rope=TowerRopeSpec(row_frequencies=still + frequencies, column_frequencies=frequencies + still, sections=2),
        layers=tuple(_layer(vision, f"vision_tower.encoder.layers.{n}") for n in range(vision.num_hidden_layers)),
        projector=(*pooling, *vision.into_decoder(width, text)),
        patterns=TOWER_TENSORS,
    )
    return _vision(tower, text, processor)


def gemma4_unified_vision(config: Json, processor: Gemma4Processor) -> Vision:
    keys = UnifiedKeys.model_validate(config)
    vision = keys.vision_config
    text = TextConfig.model_validate(by_layer_type(unified_keys(keys.text_config), slides=True))
    width = vision.mm_embed_dim
    side = vision.patch_size * vision.pooling_kernel_size
    values = CHANNELS * side**2

    def norm(name: str, channels: int) -> NormSpec:
        return NormSpec(f"vision_embedder.{name}", channels, LAYER_NORM_EPS, layer_norm=True)

    dense = ProductSpec(name="vision_embedder.patch_dense", inputs=values, outputs=width, bias=True)
    positions = AxisPositionsSpec(
        name="vision_embedder.pos_embedding", positions=vision.mm_posemb_size, width=width, axis_first=False
    )
    tower = TowerSpec(
        token_id=keys.image_token_id,
        tile_side=None,
        most_tokens=min(MOST_TOKENS, vision.mm_posemb_size),
        patch_side=side,
        merged_side=1,
        pixel_scales=processor.pixel_scales,
        pixel_shifts=processor.pixel_shifts,
        width=width,
        stem=(norm("patch_ln1", values), dense, norm("patch_ln2", width), positions, norm("pos_norm", width)),
        layers=(),
        projector=vision.into_decoder(width, text),
        patterns=TOWER_TENSORS,
    )
    return _vision(tower, text, processor)


def _vision(tower: TowerSpec, text: TextConfig, processor: Gemma4Processor) -> Vision:
    """Adds what the decoder does with an image. Only its layers with a window ever look ahead."""
    check_agrees("patch_size times pooling_kernel_size", processor.token_side, tower.token_side)
    if processor.max_soft_tokens > tower.most_tokens:
        limit = f"the tower has positions for {tower.most_tokens}"
        raise ImagesUnavailable(f"the image processor has max_soft_tokens {processor.max_soft_tokens}, but {limit}")
    sliding = tuple(layer for layer in range(text.num_hidden_layers) if text.slides(layer))
    bidirectional = sliding if text.use_bidirectional_attention else ()
    tower = replace(tower, bidirectional_layers=bidirectional, layer_input_token=text.pad_token_id)
    return Vision(tower, _Rules(processor))


def _layer(vision: VisionConfig, prefix: str) -> TowerLayerSpec:
    width = vision.hidden_size

    def norm(name: str, channels: int = width) -> NormSpec:
        return NormSpec(f"{prefix}.{name}", channels, vision.rms_norm_eps)

    def product(name: str, *, inputs: int = width, outputs: int = width) -> ProductSpec:
        module = f"{prefix}.{name}"
        clamps = module if vision.use_clipped_linears else None
        return ProductSpec(name=f"{module}.linear", inputs=inputs, outputs=outputs, clamps=clamps)

    dim = vision.dim
    return TowerLayerSpec(
        heads=vision.num_attention_heads,
        attention_norm=norm("input_layernorm"),
        qkv=tuple(product(f"self_attn.{each}_proj") for each in "qkv"),
        head_norms=(norm("self_attn.q_norm", dim), norm("self_attn.k_norm", dim), vision.plain_norm(dim)),
        scale=1.0,
        out=(product("self_attn.o_proj"), norm("post_attention_layernorm")),
        mlp_norm=norm("pre_feedforward_layernorm"),
        gate=product("mlp.gate_proj", outputs=vision.intermediate_size),
        up=product("mlp.up_proj", outputs=vision.intermediate_size),
        activation=vision.hidden_activation,
        down=(product("mlp.down_proj", inputs=vision.intermediate_size), norm("post_feedforward_layernorm")),
    )


@dataclass(frozen=True, slots=True)
class _Rules:
    processor: Gemma4Processor
    placeholder: str = IMAGE_TOKEN
    image_token: str = IMAGE_TOKEN

    def layout(self, size: images.Size) -> images.ImageLayout:
        side = self.processor.token_side
        budget = self.processor.max_soft_tokens
        scale = math.sqrt(budget * side**2 / (size.width * size.height))
        columns, rows = (math.floor(scale * length / side) for length in size)
        if not (columns and rows):  # The image is thinner than a token.
            along = min(max(size) // min(size), budget)
            columns, rows = (along, 1) if columns else (1, along)
        tiling = one_tile(images.Size(columns * side, rows * side), self.processor.resample)
        text = f"{START}{IMAGE_TOKEN * columns * rows}{END}"
        return images.ImageLayout(tiling=tiling, text=text, image_tokens=columns * rows)
