"""Describes Poolside's Laguna. It routes by sigmoids, gates each head, and has more heads in layers with a window."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from ..files.json_files import Json
from ..spec.model import AttentionSpec, ModelSpec, PartSpec, SigmoidRoutingSpec
from ..spec.weights import LinearSpec, SharedExpert, separate
from .config import Factor, Size
from .llama_like import LayerType, Routed, Windowed
from .parts import attention, experts, language_model, mlp
from .qwen3_moe import expert_layouts

DEFAULT_ROPE: dict[LayerType, Json] = {
    "full_attention": {"rope_theta": 500000.0, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 10000.0},
}


class LagunaConfig(Windowed, Routed):
    """One of these describes the layers of one type: see `_for_layer_type`."""

    num_key_value_heads: Size | None = 8
    head_dim: Size = 128
    num_attention_heads_per_layer: list[Size] | None = None
    sliding_window: int | None = 512
    attention_bias: bool = False
    gating: Literal[True, "per-head", "per-element"] = True
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts_per_tok: Size = 8
    norm_topk_prob: Literal[True] = True
    moe_routed_scaling_factor: Factor = 1.0
    moe_router_logit_softcapping: float = Field(0.0, le=0)
    moe_apply_router_weight_on_input: Literal[False] = False

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        self.check_covers_layers("mlp_layer_types")
        self.check_covers_layers("num_attention_heads_per_layer")
        if any(heads % self.kv_heads for heads in self.num_attention_heads_per_layer or ()):
            raise ValueError(f"has num_attention_heads_per_layer that {self.kv_heads} KV heads do not divide")
        return self

    def is_dense(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else layer == 0


def laguna(config: Json) -> ModelSpec:
    full = _for_layer_type(config, "full_attention")
    sliding = _for_layer_type(config, "sliding_attention")

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        keys = sliding if full.layer_types and full.layer_types[index] == "sliding_attention" else full
        attends = _attention(keys, index, prefix)
        if keys.is_dense(index):
            return attends, mlp(keys, prefix)
        name = f"{prefix}.mlp"
        bias_names = f"{name}.experts.e_score_correction_bias", f"{name}.gate.e_score_correction_bias"
        modules = f"{name}.shared_expert", f"{name}.shared_experts"
        return attends, experts(
            keys,
            prefix,
            layouts=expert_layouts(prefix),
            width=keys.moe_intermediate_size,
            sigmoid=SigmoidRoutingSpec(bias_names=bias_names, scale=keys.moe_routed_scaling_factor),
            shared=SharedExpert(modules=modules, width=keys.shared_expert_intermediate_size),
        )

    return language_model(full, layer)


def _for_layer_type(config: Json, layer_type: LayerType) -> LagunaConfig:
    """Reads config.json with the RoPE of one type of layer."""
    by_type = config.get("rope_parameters") or DEFAULT_ROPE
    own = by_type.get(layer_type, by_type) if isinstance(by_type, dict) else by_type
    return LagunaConfig.model_validate(config | {"rope_parameters": own, "rope_scaling": None})


def _attention(keys: LagunaConfig, index: int, prefix: str) -> AttentionSpec:
    if keys.num_attention_heads_per_layer:
        keys = keys.model_copy(update={"num_attention_heads": keys.num_attention_heads_per_layer[index]})
    window = keys.window(index, by_default=False)
    bias = keys.attention_bias
    attends = attention(keys, prefix, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias)
    gates = attends.width if keys.gating == "per-element" else attends.heads
    gate = LinearSpec(pieces=separate({f"{prefix}.self_attn.g_proj": gates}), inputs=keys.hidden_size)
    return replace(attends, softplus_gate=gate)
