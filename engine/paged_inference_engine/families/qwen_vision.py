"""Describes how Qwen2.5-VL, Qwen3-VL and Qwen3.5 read images: whole, at nearly their own size, and under M-RoPE."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from ..api.errors import ImagesUnavailable
from ..files.json_files import Json
from ..spec import images
from ..spec.model import TowerLayerSpec, TowerSpec
from ..spec.model.tower import (
    ActivationSpec,
    ConvolutionSpec,
    DeepstackSpec,
    GridPositionsSpec,
    JoinSpec,
    ProductSpec,
    Stages,
    TowerActivation,
    TowerRopeSpec,
)
from ..spec.rope import plain
from ..spec.weights import NormSpec
from .config import Config, Count, Factor, Size
from .llama_like import LlamaLike
from .multimodal import MultimodalConfig
from .qwen import Qwen2Config, Qwen3Config
from .qwen3_5 import Qwen35Config, Qwen35MoeConfig
from .qwen3_moe import Qwen3MoeConfig
from .qwen_vl import TOWER_TENSORS, qwen2_5_vl_text_keys, qwen3_vl_text_keys
from .vision import BICUBIC, CLIP_MEAN, CLIP_STD, ProcessorConfig, Resample, Vision, check_agrees, check_heads, one_tile

IMAGE_TOKEN = "<|image_pad|>"
MOST_TOKENS = 16384  # This is the most that any published processor allows. The tower's memory is set aside for it.
NORM_EPS = 1e-6
TIME, ROW, COLUMN = range(3)


class Areas(Config):
    """Despite their names, these are the fewest and the most pixels."""

    shortest_edge: Size = 56 * 56
    longest_edge: Size = 28 * 28 * 1280


class QwenProcessor(ProcessorConfig):
    adjustable = ("min_pixels", "max_pixels", "size", "resample")
    resample: Resample = BICUBIC
    image_mean: tuple[float, float, float] = CLIP_MEAN
    image_std: tuple[Factor, Factor, Factor] = CLIP_STD
    size: Areas = Areas()
    min_pixels: Size | None = None  # These two come before `size`.
    max_pixels: Size | None = None
    patch_size: Size = 14
    merge_size: Size = 2

    @classmethod
    def overridden(cls, settings: Json, overrides: Json) -> Json:
        """Lets an operator's `size` prevail over the file's limits under either of their names."""
        own = cls.model_validate(settings)
        size = overrides.get("size") or {}
        if isinstance(size, dict):
            size = {"shortest_edge": own.least_area, "longest_edge": own.most_area} | size
        return settings | {"min_pixels": None, "max_pixels": None} | overrides | {"size": size}

    @property
    def least_area(self) -> int:
        return self.min_pixels or self.size.shortest_edge

    @property
    def most_area(self) -> int:
        return self.max_pixels or self.size.longest_edge


class TowerRope(Config):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Factor = 10000.0


class Sections(Config):
    mrope_section: tuple[Count, Count, Count] | None = None


class VisionConfig(Config):
    """These defaults are Qwen3.5's."""

    depth: Size = 27
    hidden_size: Size = 1152
    hidden_act: TowerActivation = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    rope_parameters: TowerRope = TowerRope()

    def product(self, name: str, *, inputs: int | None = None, outputs: int | None = None) -> ProductSpec:
        width = self.hidden_size
        return ProductSpec(name=name, inputs=inputs or width, outputs=outputs or width, bias=True)

    def patch_embedding(self, *, bias: bool) -> ConvolutionSpec:
        return ConvolutionSpec(
            name="visual.patch_embed.proj",
            side=self.patch_size,
            outputs=self.hidden_size,
            bias=bias,
            frames=self.temporal_patch_size,
        )

    @property
    def joined_width(self) -> int:
        return self.hidden_size * self.spatial_merge_size**2

    def merger_mlp(self, first: str, second: str, *, outputs: int) -> Stages:
        joined = self.joined_width
        widen = self.product(first, inputs=joined, outputs=joined)
        return widen, ActivationSpec("gelu"), self.product(second, inputs=joined, outputs=outputs)


class Qwen3VlVisionConfig(VisionConfig):
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)


class Qwen25VisionConfig(VisionConfig):
    depth: Size = 32
    hidden_size: Size = 3584
    hidden_act: TowerActivation = "silu"
    intermediate_size: Size = 3420
    patch_size: Size = 14
    window_size: Size = 112  # in pixels
    fullatt_block_indexes: tuple[Count, ...] = (7, 15, 23, 31)


class Qwen35Keys(MultimodalConfig):
    vision_config: VisionConfig
    image_token_id: Count = 248056


class Qwen3VlKeys(Config):
    vision_config: Qwen3VlVisionConfig
    image_token_id: Count = 151655


class Qwen25VlKeys(Config):
    vision_config: Qwen25VisionConfig
    image_token_id: Count = 151655


def qwen3_5_vision(config: Json, processor: QwenProcessor) -> Vision:
    keys = Qwen35Keys.model_validate(config)
    text_keys = Qwen35MoeConfig if config["model_type"].endswith("moe") else Qwen35Config
    text = text_keys.model_validate(keys.text_config)
    tower = _qwen3_tower(keys.vision_config, processor, token_id=keys.image_token_id, outputs=text.hidden_size)
    return Vision(replace(tower, mrope_axes=_interleaved_axes(text, default=(11, 11, 10))), _Rules(processor))


def qwen3_vl_vision(config: Json, processor: QwenProcessor) -> Vision:
    keys = Qwen3VlKeys.model_validate(config)
    vision = keys.vision_config
    text_keys = Qwen3MoeConfig if config["model_type"].endswith("moe") else Qwen3Config
    text = text_keys.model_validate(qwen3_vl_text_keys(config))
    tapped = vision.deepstack_visual_indexes
    is_in_order = list(tapped) == sorted(set(tapped).intersection(range(vision.depth)))
    if not is_in_order or len(tapped) >= text.num_hidden_layers:
        raise ImagesUnavailable(f"config.json has deepstack_visual_indexes {list(tapped)}, for too few layers")

    def level(index: int, layer: int) -> DeepstackSpec:
        name = f"visual.deepstack_merger_list.{index}"
        norm = NormSpec(f"{name}.norm", vision.joined_width, NORM_EPS, layer_norm=True)
        mlp = vision.merger_mlp(f"{name}.linear_fc1", f"{name}.linear_fc2", outputs=text.hidden_size)
        return DeepstackSpec(layer=layer, projector=(JoinSpec(), norm, *mlp))

    tower = replace(
        _qwen3_tower(vision, processor, token_id=keys.image_token_id, outputs=text.hidden_size),
        deepstack=tuple(level(index, layer) for index, layer in enumerate(tapped)),
        mrope_axes=_interleaved_axes(text, default=(24, 20, 20)),
    )
    return Vision(tower, _Rules(processor))


def qwen2_5_vl_vision(config: Json, processor: QwenProcessor) -> Vision:
    keys = Qwen25VlKeys.model_validate(config)
    vision = keys.vision_config
    text = Qwen2Config.model_validate(qwen2_5_vl_text_keys(config))
    window = vision.window_size // vision.spatial_merge_size // vision.patch_size

    def norm(name: str) -> NormSpec:
        return NormSpec(name, vision.hidden_size, NORM_EPS)

    def layer(index: int, prefix: str) -> TowerLayerSpec:
        return TowerLayerSpec(
            heads=vision.num_heads,
            attention_norm=norm(f"{prefix}.norm1"),
            qkv=(vision.product(f"{prefix}.attn.qkv", outputs=3 * vision.hidden_size),),
            window=0 if index in vision.fullatt_block_indexes else window,
            out=(vision.product(f"{prefix}.attn.proj"),),
            mlp_norm=norm(f"{prefix}.norm2"),
            gate=vision.product(f"{prefix}.mlp.gate_proj", outputs=vision.intermediate_size),
            up=vision.product(f"{prefix}.mlp.up_proj", outputs=vision.intermediate_size),
            activation=vision.hidden_act,
            down=(vision.product(f"{prefix}.mlp.down_proj", inputs=vision.intermediate_size),),
        )

    mlp = vision.merger_mlp("visual.merger.mlp.0", "visual.merger.mlp.2", outputs=text.hidden_size)
    tower = _tower(
        vision,
        processor,
        token_id=keys.image_token_id,
        stem=(vision.patch_embedding(bias=False),),
        layers=tuple(layer(index, f"visual.blocks.{index}") for index in range(vision.depth)),
        projector=(norm("visual.merger.ln_q"), JoinSpec(), *mlp),
    )
    return Vision(replace(tower, mrope_axes=_axes_in_runs(text, default=(16, 24, 24))), _Rules(processor))


def _qwen3_tower(vision: VisionConfig, processor: QwenProcessor, *, token_id: int, outputs: int) -> TowerSpec:
    width = vision.hidden_size

    def norm(name: str) -> NormSpec:
        return NormSpec(name, width, NORM_EPS, layer_norm=True)

    def layer(prefix: str) -> TowerLayerSpec:
        return TowerLayerSpec(
            heads=vision.num_heads,
            attention_norm=norm(f"{prefix}.norm1"),
            qkv=(vision.product(f"{prefix}.attn.qkv", outputs=3 * width),),
            out=(vision.product(f"{prefix}.attn.proj"),),
            mlp_norm=norm(f"{prefix}.norm2"),
            up=vision.product(f"{prefix}.mlp.linear_fc1", outputs=vision.intermediate_size),
            activation=vision.hidden_act,
            down=(vision.product(f"{prefix}.mlp.linear_fc2", inputs=vision.intermediate_size),),
        )

    side = math.isqrt(vision.num_position_embeddings)
    positions = GridPositionsSpec(name="visual.pos_embed.weight", side=side, width=width)
    mlp = vision.merger_mlp("visual.merger.linear_fc1", "visual.merger.linear_fc2", outputs=outputs)
    return _tower(
        vision,
        processor,
        token_id=token_id,
        stem=(vision.patch_embedding(bias=True), positions),
        layers=tuple(layer(f"visual.blocks.{index}") for index in range(vision.depth)),
        projector=(norm("visual.merger.norm"), JoinSpec(), *mlp),
    )


def _tower(
    vision: VisionConfig,
    processor: QwenProcessor,
    *,
    token_id: int,
    stem: Stages,
    layers: tuple[TowerLayerSpec, ...],
    projector: Stages,
) -> TowerSpec:
    check_heads(vision.hidden_size, vision.num_heads, multiple=4)
    check_agrees("patch_size", processor.patch_size, vision.patch_size)
    check_agrees("merge_size", processor.merge_size, vision.spatial_merge_size)
    frequencies = plain(vision.rope_parameters.rope_theta, vision.hidden_size // vision.num_heads // 2)
    still = (0.0,) * len(frequencies)
    return TowerSpec(
        token_id=token_id,
        tile_side=None,
        most_tokens=MOST_TOKENS,
        patch_side=vision.patch_size,
        merged_side=vision.spatial_merge_size,
        pixel_scales=processor.pixel_scales,
        pixel_shifts=processor.pixel_shifts,
        width=vision.hidden_size,
        stem=stem,
        rope=TowerRopeSpec(row_frequencies=frequencies + still, column_frequencies=still + frequencies),
        layers=layers,
        projector=projector,
        patterns=(TOWER_TENSORS,),
    )


def _interleaved_axes(text: LlamaLike, *, default: tuple[int, int, int]) -> tuple[int, ...]:
    """The frequencies go to time, row and column in turn. Time takes the turns of an axis that has enough."""
    sections = Sections.model_validate(text.rope_keys).mrope_section or default
    pairs = range(len(text.rope.frequencies))
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else TIME for pair in pairs)


def _axes_in_runs(text: LlamaLike, *, default: tuple[int, int, int]) -> tuple[int, ...]:
    sections = Sections.model_validate(text.rope_keys).mrope_section or default
    pairs = len(text.rope.frequencies)
    if sum(sections) != pairs:
        raise ImagesUnavailable(f"config.json has mrope_section {list(sections)}, for {pairs} pairs of channels")
    return tuple(axis for axis in (TIME, ROW, COLUMN) for _ in range(sections[axis]))


@dataclass(frozen=True, slots=True)
class _Rules:
    """Qwen's processor refuses an image that is over 200 times as long as it is wide. Here it is read all the same."""

    processor: QwenProcessor
    placeholder: str = IMAGE_TOKEN
    image_token: str = IMAGE_TOKEN

    def layout(self, size: images.Size) -> images.ImageLayout:
        side = self.processor.patch_size * self.processor.merge_size
        most_area = min(self.processor.most_area, MOST_TOKENS * side**2)
        least_area = self.processor.least_area
        area = size.width * size.height
        columns, rows = (round(length / side) for length in size)
        if columns * rows * side**2 > most_area:
            shrinking = math.sqrt(area / most_area)
            columns, rows = (max(1, math.floor(length / shrinking / side)) for length in size)
        elif columns * rows * side**2 < least_area:
            growth = math.sqrt(least_area / area)
            columns, rows = (math.ceil(length * growth / side) for length in size)
        tiling = one_tile(images.Size(columns * side, rows * side), self.processor.resample)
        return images.ImageLayout(tiling=tiling, text=IMAGE_TOKEN * columns * rows, image_tokens=columns * rows)
