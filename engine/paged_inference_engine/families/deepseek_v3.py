"""Describes DeepSeek V3 and R1, and Kimi K2, which has their structure. Kimi K2.5 and later are served as text."""

from dataclasses import replace
from typing import Literal

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .config import Config, Count, Factor, Size
from .glm4_moe import Glm4MoeConfig, sigmoid_experts
from .latent_attention import LatentKeys, latent_attention
from .mtp import with_mtp_layers
from .multimodal import text_of
from .parts import language_model, mlp


class DeepseekV3Config(LatentKeys, Glm4MoeConfig):
    rms_norm_eps: float = 1e-6
    first_k_dense_replace: Count = 3
    moe_intermediate_size: Size = 2048
    routed_scaling_factor: Factor = 2.5
    n_group: Size = 8
    topk_group: Size = 4
    # Only the code that comes with a checkpoint reads these three.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1


class TextConfig(Config):
    model_type: Literal["deepseek_v3", "kimi_k2"] = "deepseek_v3"


class KimiK25Config(Config):
    text_config: TextConfig


def deepseek_v3(config: Json) -> ModelSpec:
    keys = DeepseekV3Config.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        is_dense = index < keys.first_k_dense_replace
        return latent_attention(keys, prefix), mlp(keys, prefix) if is_dense else sigmoid_experts(keys, prefix)

    mtp_prefix = f"layers.{keys.num_hidden_layers}"
    mtp_layer = latent_attention(keys, mtp_prefix), sigmoid_experts(keys, mtp_prefix)
    return with_mtp_layers(language_model(keys, layer), keys.num_mtp_layers, mtp_layer)


def kimi_k25(config: Json) -> ModelSpec:
    KimiK25Config.model_validate(config)
    text = text_of(config, deepseek_v3)
    return replace(
        text,
        prefixes=("model.language_model.", "language_model.model.", "language_model.", "model."),
        ignored=(*text.ignored, r"vision_tower\.", r"mm_projector\."),
    )
