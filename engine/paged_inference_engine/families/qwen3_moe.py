"""Qwen3 with experts, such as Qwen3-30B-A3B and Qwen3-Coder. Some layers may stay dense."""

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
    c = Qwen3MoeConfig.model_validate(config)

    def layer(index: int, at: str) -> tuple[PartSpec, ...]:
        window, bias = c.sliding_window if c.use_sliding_window else None, c.attention_bias
        attends = attention(c, at, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias)
        if index in c.mlp_only_layers or (index + 1) % c.decoder_sparse_step:
            return attends, mlp(c, at)
        layouts = expert_layouts(at)
        return attends, experts(c, at, layouts=layouts, width=c.moe_intermediate_size, renormalize=c.norm_topk_prob)

    return language_model(c, layer)


def expert_layouts(at: str) -> tuple[ExpertLayout, ...]:
    apart = SeparateExperts(
        router=f"{at}.mlp.gate.weight",
        gate=f"{at}.mlp.experts.{{}}.gate_proj.weight",
        up=f"{at}.mlp.experts.{{}}.up_proj.weight",
        down=f"{at}.mlp.experts.{{}}.down_proj.weight",
    )
    return as_in_memory(f"{at}.mlp", router="gate"), apart
