"""IBM's Granite 3, dense or with experts: Llama with four multipliers."""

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
    attention_multiplier: Factor = 1.0  # replaces the usual scale of the scores
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0  # divides


class GraniteMoeConfig(GraniteConfig, Routed):
    pass


def granite(config: Json) -> ModelSpec:
    c = GraniteConfig.model_validate(config)
    return _model(c, lambda at: mlp(c, at, bias=c.mlp_bias, out_scale=c.residual_multiplier))


def granite_moe(config: Json) -> ModelSpec:
    c = GraniteMoeConfig.model_validate(config)

    def mixture(at: str) -> PartSpec:
        name = f"{at}.block_sparse_moe"
        published = StackedExperts(
            router=f"{name}.router.layer.weight",
            gate_up=f"{name}.input_linear.weight",
            down=f"{name}.output_linear.weight",
        )
        layouts = published, as_in_memory(name, router="router")
        return experts(c, at, layouts=layouts, width=c.intermediate_size, out_scale=c.residual_multiplier)

    return _model(c, mixture)


def _model(c: GraniteConfig, second_part: Callable[[str], PartSpec]) -> ModelSpec:
    def layer(index: int, at: str) -> tuple[PartSpec, ...]:
        bias, scores, out = c.attention_bias, c.attention_multiplier, c.residual_multiplier
        return attention(c, at, qkv_bias=bias, out_bias=bias, score_scale=scores, out_scale=out), second_part(at)

    return replace(language_model(c, layer), embedding_scale=c.embedding_multiplier, logit_scale=1 / c.logits_scaling)
