"""Describes the text part of Qwen3.5, 3.6 and 3.8, dense or MoE. Three layers in four are gated delta nets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from ..files.json_files import Json
from ..spec.model import DeltaSpec, ModelSpec, PartSpec
from ..spec.weights import LinearSpec, NormSpec, SharedExpert, fused, separate
from .config import MtpLayers, Size
from .llama_like import LlamaLike, Routed
from .mtp import mtp_head
from .multimodal import text_of
from .parts import attention, experts, language_model, mlp, rms_norm
from .qwen3_moe import expert_layouts
from .qwen_vl import PREFIXES, TOWER_TENSORS

MTP = r"mtp\."


class Qwen35Config(LlamaLike):
    gains_from_zero = True
    num_key_value_heads: Size | None = 4
    head_dim: Size = 256
    partial_rotary_factor: float = 0.25
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"  # of the delta net
    full_attention_interval: Size = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    linear_conv_kernel_dim: Literal[4] = 4
    linear_key_head_dim: Literal[16, 32, 64, 128] = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    mtp_num_hidden_layers: MtpLayers = 0

    @model_validator(mode="after")
    def _supported(self) -> Self:
        self.check_covers_layers("layer_types")
        if self.linear_value_head_dim != self.linear_key_head_dim:
            raise ValueError("has a linear_value_head_dim unlike its linear_key_head_dim, which is not supported")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("has a linear_num_key_heads that does not divide its linear_num_value_heads")
        return self

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"


class Qwen35MoeConfig(Qwen35Config, Routed):
    intermediate_size: Size = 1  # No layer is dense.
    num_key_value_heads: Size | None = 2
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512


def qwen3_5_text(config: Json) -> ModelSpec:
    keys = Qwen35Config.model_validate(config)
    return hybrid_model(keys, lambda _, prefix: mlp(keys, prefix))


def qwen3_5_moe_text(config: Json) -> ModelSpec:
    keys = Qwen35MoeConfig.model_validate(config)
    return hybrid_model(keys, lambda _, prefix: moe(keys, prefix))


def qwen3_5(config: Json) -> ModelSpec:
    return text_of(config, qwen3_5_text)


def qwen3_5_moe(config: Json) -> ModelSpec:
    return text_of(config, qwen3_5_moe_text)


def moe(keys: Qwen35MoeConfig, prefix: str, *, renormalize: bool = True) -> PartSpec:
    shared = SharedExpert(
        modules=(f"{prefix}.mlp.shared_expert",),
        width=keys.shared_expert_intermediate_size,
        share=f"{prefix}.mlp.shared_expert_gate.weight",
    )
    layouts = expert_layouts(prefix)
    width = keys.moe_intermediate_size
    return experts(keys, prefix, layouts=layouts, width=width, renormalize=renormalize, shared=shared)


def hybrid_model(
    keys: Qwen35Config, second_part: Callable[[int, str], PartSpec], *, interleaved: bool = False
) -> ModelSpec:
    """`second_part` makes a layer's MLP or experts. For `interleaved`, see `DeltaSpec`."""

    def attending_layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        bias = keys.attention_bias
        attends = attention(keys, prefix, qk_norm=True, gated=True, qkv_bias=bias, out_bias=bias)
        return attends, second_part(index, prefix)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        if keys.attends(index):
            return attending_layer(index, prefix)
        return _delta(keys, prefix, interleaved=interleaved), second_part(index, prefix)

    model = language_model(keys, layer)
    head = None
    if keys.mtp_num_hidden_layers:
        head = mtp_head(
            model,
            attending_layer(keys.num_hidden_layers, "mtp.layers.0"),
            projection="mtp.fc",
            embedding_norm="mtp.pre_fc_norm_embedding",
            feature_norm="mtp.pre_fc_norm_hidden",
            norm="mtp.norm",
        )
    return replace(model, prefixes=PREFIXES, ignored=(*model.ignored, TOWER_TENSORS, MTP), mtp=MTP, mtp_head=head)


def _delta(keys: Qwen35Config, prefix: str, *, interleaved: bool) -> DeltaSpec:
    name = f"{prefix}.linear_attn"
    heads = keys.linear_num_value_heads
    dim = keys.linear_key_head_dim
    key_size = keys.linear_num_key_heads * dim
    value_size = heads * dim
    if interleaved:
        pieces = separate({f"{name}.in_proj_qkvz": 2 * (key_size + value_size), f"{name}.in_proj_ba": 2 * heads})
    else:
        pieces = fused(f"{name}.in_proj_qkv", key_size, key_size, value_size)
        pieces += separate({f"{name}.in_proj_z": value_size, f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads})
    return DeltaSpec(
        norm=rms_norm(keys, f"{prefix}.input_layernorm"),
        projection=LinearSpec(pieces=pieces, inputs=keys.hidden_size),
        out=LinearSpec(pieces=separate({f"{name}.out_proj": keys.hidden_size}), inputs=value_size),
        key_heads=keys.linear_num_key_heads,
        heads=heads,
        dim=dim,
        conv=f"{name}.conv1d.weight",
        log_decay_rates=f"{name}.A_log",
        decay_biases=f"{name}.dt_bias",
        head_norm=NormSpec(f"{name}.norm", dim, keys.rms_norm_eps),  # Only this norm's gains do not count from zero.
        interleaved=interleaved,
    )
