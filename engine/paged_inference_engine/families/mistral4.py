"""Describes the text model of Mistral Small 4. It has latent attention, and routes by a softmax."""

from typing import Literal

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from ..spec.weights import SharedExpert
from .config import Count, Size
from .latent_attention import LatentKeys, latent_attention
from .llama_like import Routed
from .parts import experts, language_model, mlp
from .qwen3_moe import expert_layouts


class Mistral4Config(LatentKeys, Routed):
    q_lora_rank: Size | None = 1024
    kv_lora_rank: Size = 256
    qk_nope_head_dim: Size = 64
    first_k_dense_replace: Count = 0
    moe_intermediate_size: Size = 2048
    num_experts_per_tok: Size = 4
    n_shared_experts: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Literal[1] = 1
    n_group: Literal[1] = 1
    rope_parameters: Json = {
        "rope_type": "yarn",
        "factor": 128.0,
        "original_max_position_embeddings": 8192,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }


def mistral4(config: Json) -> ModelSpec:
    keys = Mistral4Config.model_validate(config)
    width = keys.moe_intermediate_size

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = latent_attention(keys, prefix)
        if index < keys.first_k_dense_replace:
            return attends, mlp(keys, prefix)
        shared = SharedExpert(modules=(f"{prefix}.mlp.shared_experts",), width=keys.n_shared_experts * width)
        return attends, experts(
            keys,
            prefix,
            layouts=expert_layouts(prefix),
            width=width,
            renormalize=keys.norm_topk_prob,
            shared=shared if keys.n_shared_experts else None,
        )

    return language_model(keys, layer)
