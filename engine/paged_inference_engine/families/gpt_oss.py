"""Describes OpenAI's gpt-oss, which has MoE experts with biases, sinks, and a short window in every other layer."""

from dataclasses import replace

from pydantic import Field

from ..files.json_files import Json
from ..spec.activation import CLAMP, CLAMPED_SLOPE
from ..spec.model import ModelSpec, PartSpec
from ..spec.weights import InterleavedExperts
from .config import Size
from .llama_like import Routed, Windowed
from .parts import attention, experts, language_model

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(Windowed, Routed):
    head_dim: Size = 64
    num_key_value_heads: Size | None = 8
    num_experts_per_tok: Size = 4
    sliding_window: int | None = 128
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    rope_parameters: Json = YARN
    attention_bias: bool = True
    swiglu_alpha: float = Field(CLAMPED_SLOPE, ge=CLAMPED_SLOPE, le=CLAMPED_SLOPE)
    swiglu_limit: float = Field(CLAMP, ge=CLAMP, le=CLAMP)


def gpt_oss(config: Json) -> ModelSpec:
    keys = GptOssConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        window = keys.window(index, by_default=index % 2 == 0)
        bias = keys.attention_bias
        layout = InterleavedExperts(
            router=f"{prefix}.mlp.router.weight",
            router_bias=f"{prefix}.mlp.router.bias",
            gate_up=f"{prefix}.mlp.experts.gate_up_proj",
            down=f"{prefix}.mlp.experts.down_proj",
        )
        attends = attention(keys, prefix, window=window, qkv_bias=bias, out_bias=bias)
        moe = experts(keys, prefix, layouts=(layout,), width=keys.intermediate_size)
        return replace(attends, sinks=f"{prefix}.self_attn.sinks"), replace(moe, activation="clamped_swiglu")

    return language_model(keys, layer)
