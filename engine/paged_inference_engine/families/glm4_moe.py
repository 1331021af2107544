"""Describes GLM-4.5 to 4.7 and GLM-4.5-Air. After a few dense layers, they route by sigmoids."""

from typing import Self

from pydantic import AliasChoices, Field, model_validator

from ..files.json_files import Json
from ..spec.model import ExpertsSpec, ModelSpec, PartSpec, SigmoidRoutingSpec
from ..spec.weights import SharedExpert
from .config import Count, Factor, MtpLayers, Size
from .llama_like import Routed
from .mtp import with_mtp_layers
from .parts import attention, experts, language_model, mlp
from .qwen3_moe import expert_layouts


class Glm4MoeConfig(Routed):
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    num_experts_per_tok: Size = 8
    n_shared_experts: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 1.0
    n_group: Size = 1
    topk_group: Size = 1
    num_mtp_layers: MtpLayers = Field(1, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers"))

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        group_size, left_over = divmod(self.num_local_experts, self.n_group)
        if left_over or group_size < 2:
            raise ValueError(f"has n_group {self.n_group}, which makes no equal groups of two or more experts")
        if self.topk_group > self.n_group:
            raise ValueError(f"has topk_group {self.topk_group}, of {self.n_group} groups")
        if self.topk_group * group_size < self.num_experts_per_tok:
            raise ValueError(f"has topk_group {self.topk_group}, which leaves fewer experts than num_experts_per_tok")
        return self


def glm4_moe(config: Json) -> ModelSpec:
    keys = Glm4MoeConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = attention(keys, prefix, qk_norm=keys.use_qk_norm, qkv_bias=keys.attention_bias)
        if index < keys.first_k_dense_replace:
            return attends, mlp(keys, prefix)
        return attends, sigmoid_experts(keys, prefix)

    last = keys.num_hidden_layers
    mtp_layer = layer(max(last, keys.first_k_dense_replace), f"layers.{last}")
    return with_mtp_layers(language_model(keys, layer), keys.num_mtp_layers, mtp_layer)


def sigmoid_experts(keys: Glm4MoeConfig, prefix: str) -> ExpertsSpec:
    """Makes the experts of GLM, which are also DeepSeek V3's."""
    width = keys.moe_intermediate_size
    sigmoid = SigmoidRoutingSpec(
        bias_names=(f"{prefix}.mlp.gate.e_score_correction_bias",),
        scale=keys.routed_scaling_factor,
        groups=keys.n_group,
        chosen_groups=keys.topk_group,
    )
    shared = SharedExpert(modules=(f"{prefix}.mlp.shared_experts",), width=keys.n_shared_experts * width)
    return experts(
        keys,
        prefix,
        layouts=expert_layouts(prefix),
        width=width,
        renormalize=keys.norm_topk_prob,
        sigmoid=sigmoid,
        shared=shared if keys.n_shared_experts else None,
        float32_router=True,
    )
