"""Describes Xiaomi's MiMo-V2-Flash. Its values are narrower than its keys, and most layers have a window and sinks."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ..files.json_files import Json
from ..spec.model import AttentionSpec, ModelSpec, PartSpec
from .config import Config, Factor, Size
from .glm4_moe import Glm4MoeConfig, sigmoid_experts
from .llama_like import LayerType
from .parts import attention, language_model, mlp

MTP = r"mtp\."


class MimoRopes(Config):
    """Transformers saves a RoPE for each type of layer. Xiaomi's config has only a base for each."""

    rope_parameters: dict[LayerType, Json] = {}
    rope_scaling: None = None
    rope_theta: float = 5e6
    swa_rope_theta: float = 1e4


class MimoConfig(Glm4MoeConfig):
    """Holds the keys of config.json, with the RoPE of one type of layer as its `rope_parameters`."""

    num_key_value_heads: Size | None = 4
    head_dim: Size = 192
    v_head_dim: Size = 128
    partial_rotary_factor: float = 0.334
    rms_norm_eps: float = Field(1e-5, ge=0, validation_alias=AliasChoices("rms_norm_eps", "layernorm_epsilon"))
    attention_value_scale: Factor | None = 0.707
    sliding_window: Size = 129
    sliding_window_size: Size | None = None  # This one does not count a row's own position.
    moe_intermediate_size: Size = 2048
    n_shared_experts: Literal[0] = 0
    scoring_func: Literal["sigmoid"] = "sigmoid"
    add_swa_attention_sink_bias: Literal[True] = True
    add_full_attention_sink_bias: Literal[False] = False
    layer_types: list[LayerType] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    # Xiaomi's config has these two instead, with a 1 for each layer that has a window, or experts.
    hybrid_layer_pattern: list[Literal[0, 1]] | None = None
    moe_layer_freq: list[Literal[0, 1]] | None = None

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        for key in "layer_types", "mlp_layer_types", "hybrid_layer_pattern", "moe_layer_freq":
            self.check_covers_layers(key)
        if self.v_head_dim > self.head_dim:
            raise ValueError(f"has v_head_dim {self.v_head_dim}, which is more than head_dim {self.head_dim}")
        if self.num_attention_heads % (2 * self.kv_heads):
            raise ValueError(f"has num_attention_heads that the {2 * self.kv_heads} KV heads of a window do not divide")
        return self

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        if self.hybrid_layer_pattern:
            return self.hybrid_layer_pattern[layer] == 1
        return layer > 0 and (layer + 1) % 6 > 0

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "dense"
        return self.moe_layer_freq[layer] == 0 if self.moe_layer_freq else layer == 0


def mimo_v2_flash(config: Json) -> ModelSpec:
    ropes = MimoRopes.model_validate(config)

    def keys_of(layer_type: LayerType, theta: float) -> MimoConfig:
        rope = ropes.rope_parameters.get(layer_type, {"rope_theta": theta})
        return MimoConfig.model_validate(config | {"rope_parameters": rope})

    full = keys_of("full_attention", ropes.rope_theta)
    sliding = keys_of("sliding_attention", ropes.swa_rope_theta)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = _sliding_attention(sliding, prefix) if full.slides(index) else _attention(full, prefix, window=None)
        return attends, mlp(full, prefix) if full.is_dense(index) else sigmoid_experts(full, prefix)

    model = language_model(full, layer)
    return replace(model, mtp=MTP, ignored=(*model.ignored, MTP))


def _sliding_attention(keys: MimoConfig, prefix: str) -> AttentionSpec:
    window = keys.sliding_window_size + 1 if keys.sliding_window_size else keys.sliding_window
    keys = keys.model_copy(update={"num_key_value_heads": 2 * keys.kv_heads})
    return replace(_attention(keys, prefix, window=window), sinks=f"{prefix}.self_attn.attention_sink_bias")


def _attention(keys: MimoConfig, prefix: str, *, window: int | None) -> AttentionSpec:
    """The result is linear in the values, so their scale goes to the last product."""
    value_scale = keys.attention_value_scale or 1.0
    attends = attention(keys, prefix, window=window, qkv_bias=keys.attention_bias, out_scale=value_scale)
    q, k, v = attends.qkv.pieces
    value_size = keys.kv_heads * keys.v_head_dim
    return replace(
        attends,
        qkv=replace(attends.qkv, pieces=(q, k, replace(v, count=value_size, stored=value_size))),
        out=replace(attends.out, inputs=attends.heads * keys.v_head_dim),
        value_dim=keys.v_head_dim,
    )
