"""Describes Qwen3's MoE models, such as Qwen3-30B-A3B and Qwen3-Coder. Some layers may stay dense."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from ..spec.weights import ExpertLayout, SeparateExperts
from .config import Count, Size
from .llama_like import Routed
from .parts import as_in_memory, attention, experts, language_model, mlp


class Qwen3MoeConfig(Routed):
    num_key_value_heads: Size | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    moe_intermediate_size: Size = 768
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[Count] = []


def qwen3_moe(config: Json) -> ModelSpec:
    keys = Qwen3MoeConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        window = keys.sliding_window if keys.use_sliding_window else None
        bias = keys.attention_bias
        attends = attention(keys, prefix, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias)
        if index in keys.mlp_only_layers or (index + 1) % keys.decoder_sparse_step:
            return attends, mlp(keys, prefix)
        layouts = expert_layouts(prefix)
        moe = experts(keys, prefix, layouts=layouts, width=keys.moe_intermediate_size, renormalize=keys.norm_topk_prob)
        return attends, moe

    return language_model(keys, layer)


def expert_layouts(prefix: str) -> tuple[ExpertLayout, ...]:
    apart = SeparateExperts(
        router=f"{prefix}.mlp.gate.weight",
        gate=f"{prefix}.mlp.experts.{{}}.gate_proj.weight",
        up=f"{prefix}.mlp.experts.{{}}.up_proj.weight",
        down=f"{prefix}.mlp.experts.{{}}.down_proj.weight",
    )
    return as_in_memory(f"{prefix}.mlp", router="gate"), apart
