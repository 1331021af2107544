"""Describes IBM's Granite 3, dense or MoE, which is Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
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
    return _model(keys, lambda prefix: mlp(keys, prefix, bias=keys.mlp_bias, out_scale=keys.residual_multiplier))


def granite_moe(config: Json) -> ModelSpec:
    keys = GraniteMoeConfig.model_validate(config)

    def moe(prefix: str) -> PartSpec:
        name = f"{prefix}.block_sparse_moe"
        published = StackedExperts(
            router=f"{name}.router.layer.weight",
            gate_up=f"{name}.input_linear.weight",
            down=f"{name}.output_linear.weight",
        )
        layouts = published, as_in_memory(name, router="router")
        return experts(keys, prefix, layouts=layouts, width=keys.intermediate_size, out_scale=keys.residual_multiplier)

    return _model(keys, moe)


def _model(keys: GraniteConfig, second_part: Callable[[str], PartSpec]) -> ModelSpec:
    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = attention(
            keys,
            prefix,
            qkv_bias=keys.attention_bias,
            out_bias=keys.attention_bias,
            score_scale=keys.attention_multiplier,
            out_scale=keys.residual_multiplier,
        )
        return attends, second_part(prefix)

    model = language_model(keys, layer)
    return replace(model, embedding_scale=keys.embedding_multiplier, logit_scale=1 / keys.logits_scaling)
