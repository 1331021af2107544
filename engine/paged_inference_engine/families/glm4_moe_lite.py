"""Describes GLM-4.7-Flash, which has GLM-4.5's experts and DeepSeek's latent attention."""

from typing import Literal, Self

from pydantic import model_validator

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .config import Factor, Size
from .glm4_moe import Glm4MoeConfig, sigmoid_experts
from .latent_attention import LatentKeys, latent_attention
from .mtp import with_mtp_layers
from .parts import language_model, mlp


class Glm4MoeLiteConfig(LatentKeys, Glm4MoeConfig):
    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    moe_intermediate_size: Size = 1536
    num_experts_per_tok: Size = 4
    routed_scaling_factor: Factor = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @model_validator(mode="after")
    def _a_type_for_each_layer(self) -> Self:
        self.check_covers_layers("mlp_layer_types")
        return self


def glm4_moe_lite(config: Json) -> ModelSpec:
    keys = Glm4MoeLiteConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        listed = keys.mlp_layer_types
        is_dense = listed[index] == "dense" if listed else index < keys.first_k_dense_replace
        return latent_attention(keys, prefix), mlp(keys, prefix) if is_dense else sigmoid_experts(keys, prefix)

    mtp_prefix = f"layers.{keys.num_hidden_layers}"
    mtp_layer = latent_attention(keys, mtp_prefix), sigmoid_experts(keys, mtp_prefix)
    return with_mtp_layers(language_model(keys, layer), keys.num_mtp_layers, mtp_layer)
