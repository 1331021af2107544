"""Describes Tencent's Hy3. It has QK-norm, and after a dense layer it routes by sigmoids."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec, SigmoidRoutingSpec
from ..spec.weights import SharedExpert
from .config import Count, Factor, MtpLayers, Size
from .llama_like import Routed
from .mtp import with_mtp_layers
from .parts import attention, experts, language_model, mlp
from .qwen3_moe import expert_layouts


class Hy3Config(Routed):
    num_key_value_heads: Size | None = 8
    head_dim: Size = 128
    rms_norm_eps: float = 1e-5
    rope_theta: float = 11158840.0
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1536
    num_experts_per_tok: Size = 8
    num_shared_experts: Count = 1
    router_scaling_factor: Factor = 2.826
    num_nextn_predict_layers: MtpLayers = 1
    # The published models have these values, and Transformers takes them for granted.
    qk_norm: Literal[True] = True
    route_norm: Literal[True] = True
    moe_router_use_sigmoid: Literal[True] = True
    moe_router_enable_expert_bias: Literal[True] = True

    @model_validator(mode="after")
    def _an_mlp_type_for_each_layer(self) -> Self:
        self.check_covers_layers("mlp_layer_types")
        return self

    def is_dense(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else layer < self.first_k_dense_replace


def hy3(config: Json) -> ModelSpec:
    keys = Hy3Config.model_validate(config)
    width = keys.moe_intermediate_size

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = attention(keys, prefix, qk_norm=True, qkv_bias=keys.attention_bias, out_bias=keys.attention_bias)
        if keys.is_dense(index):
            return attends, mlp(keys, prefix)
        name = f"{prefix}.mlp"
        in_memory, apart = expert_layouts(prefix)
        published = replace(apart, router=f"{name}.router.gate.weight")
        bias_names = f"{name}.expert_bias", f"{name}.e_score_correction_bias"
        modules = f"{name}.shared_mlp", f"{name}.shared_experts"
        shared = SharedExpert(modules=modules, width=keys.num_shared_experts * width)
        return attends, experts(
            keys,
            prefix,
            layouts=(in_memory, published),
            width=width,
            sigmoid=SigmoidRoutingSpec(bias_names=bias_names, scale=keys.router_scaling_factor),
            shared=shared if keys.num_shared_experts else None,
            float32_router=True,
        )

    return with_mtp_layers(language_model(keys, layer), keys.num_nextn_predict_layers)
