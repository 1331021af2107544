"""Describes IBM's Granite 3, dense or MoE, which is Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from ..files.json_files import Json
from ..spec.model import AttentionSpec, ExpertsSpec, ModelSpec, PartSpec
from ..spec.weights import StackedExperts
from .config import Factor
from .llama import LlamaConfig
from .llama_like import Routed
from .parts import as_in_memory, attention, experts, language_model, mlp


class GraniteConfig(LlamaConfig):
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0  # This replaces the usual scale of the scores.
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0  # This one divides.


class GraniteMoeConfig(GraniteConfig, Routed):
    pass


def granite(config: Json) -> ModelSpec:
    keys = GraniteConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        dense = mlp(keys, prefix, bias=keys.mlp_bias, out_scale=keys.residual_multiplier)
        return granite_attention(keys, prefix), dense

    return granite_model(keys, layer)


def granite_moe(config: Json) -> ModelSpec:
    keys = GraniteMoeConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        return granite_attention(keys, prefix), granite_experts(keys, prefix, out_scale=keys.residual_multiplier)

    return granite_model(keys, layer)


def granite_attention(keys: GraniteConfig, prefix: str) -> AttentionSpec:
    return attention(
        keys,
        prefix,
        qkv_bias=keys.attention_bias,
        out_bias=keys.attention_bias,
        score_scale=keys.attention_multiplier,
        out_scale=keys.residual_multiplier,
    )


def granite_experts(keys: Routed, prefix: str, *, out_scale: float) -> ExpertsSpec:
    name = f"{prefix}.block_sparse_moe"
    published = StackedExperts(
        router=f"{name}.router.layer.weight",
        gate_up=f"{name}.input_linear.weight",
        down=f"{name}.output_linear.weight",
    )
    layouts = published, as_in_memory(name, router="router")
    return experts(keys, prefix, layouts=layouts, width=keys.intermediate_size, out_scale=out_scale)


def granite_model(keys: GraniteConfig, layer: Callable[[int, str], tuple[PartSpec, ...]]) -> ModelSpec:
    model = language_model(keys, layer)
    return replace(model, embedding_scale=keys.embedding_multiplier, logit_scale=1 / keys.logits_scaling)
