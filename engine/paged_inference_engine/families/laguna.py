"""Describes Poolside's Laguna. It routes by sigmoids, gates each head, and has more heads in layers with a window."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from ..files.json_files import Json
from ..spec.model import AttentionSpec, ModelSpec, PartSpec, SigmoidRoutingSpec
from ..spec.weights import LinearSpec, SharedExpert, separate
from .config import Config, Factor, Size
from .llama_like import LayerType, Routed, Windowed
from .parts import attention, experts, language_model, mlp
from .qwen3_moe import expert_layouts

DEFAULT_ROPE: dict[str, Json] = {
    "full_attention": {"rope_theta": 500000.0, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 10000.0, "partial_rotary_factor": 1.0},
}


class LagunaRopes(Config):
    """`rope_parameters` has a RoPE for each type of layer.

    In older configs it is only that of full attention, and the layers with a window have `swa_rope_parameters`.
    """

    layer_types: list[LayerType] = []
    rope_parameters: Json = {}
    swa_rope_parameters: Json = {}
    rope_scaling: Json = {}
    rope_theta: float | None = None

    @model_validator(mode="after")
    def _each_layer_has_one(self) -> Self:
        if self.rope_scaling and self.rope_scaling != self.rope_parameters:
            raise ValueError("has a rope_scaling, which names no type of layer: change rope_parameters instead")
        for layer_type in "full_attention", *self.layer_types:
            if layer_type not in self.by_layer_type:
                raise ValueError(f"has no rope_parameters for its {layer_type} layers")
        return self

    @property
    def by_layer_type(self) -> Json:
        given = self.rope_parameters
        if not given and self.rope_theta is None:
            ropes = {**DEFAULT_ROPE}
        elif given.keys() & DEFAULT_ROPE.keys():
            ropes = {layer_type: given[layer_type] for layer_type in DEFAULT_ROPE if given.get(layer_type)}
        else:
            ropes = {"full_attention": given}
        if self.swa_rope_parameters:
            ropes["sliding_attention"] = self.swa_rope_parameters
        return ropes


class LagunaConfig(Windowed, Routed):
    """Holds the keys of config.json, with the RoPE of one type of layer as its `rope_parameters`."""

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
    moe_router_use_sigmoid: Literal[True] = True
    moe_router_score_func: Literal["sigmoid"] = "sigmoid"
    use_bidirectional_attention: Literal[False] = False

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
    keys_by_type = {
        layer_type: LagunaConfig.model_validate(config | {"rope_parameters": rope, "rope_scaling": None})
        for layer_type, rope in LagunaRopes.model_validate(config).by_layer_type.items()
    }
    full = keys_by_type["full_attention"]

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        keys = keys_by_type[full.layer_types[index]] if full.layer_types else full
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


def _attention(keys: LagunaConfig, index: int, prefix: str) -> AttentionSpec:
    if keys.num_attention_heads_per_layer:
        keys = keys.model_copy(update={"num_attention_heads": keys.num_attention_heads_per_layer[index]})
    window = keys.window(index, by_default=False)
    bias = keys.attention_bias
    attends = attention(keys, prefix, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias)
    gates = attends.width if keys.gating == "per-element" else attends.heads
    gate = LinearSpec(pieces=separate({f"{prefix}.self_attn.g_proj": gates}), inputs=keys.hidden_size)
    return replace(attends, softplus_gate=gate)
