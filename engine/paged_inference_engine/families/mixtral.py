"""Describes Mixtral, which is Mistral with MoE experts in every layer."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from ..spec.weights import SeparateExperts
from .config import Count, Size
from .llama_like import Routed
from .parts import as_in_memory, attention, experts, language_model


class MixtralConfig(Routed):
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: Count | None = None


def mixtral(config: Json) -> ModelSpec:
    keys = MixtralConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        published = SeparateExperts(
            router=f"{prefix}.block_sparse_moe.gate.weight",
            gate=f"{prefix}.block_sparse_moe.experts.{{}}.w1.weight",
            up=f"{prefix}.block_sparse_moe.experts.{{}}.w3.weight",
            down=f"{prefix}.block_sparse_moe.experts.{{}}.w2.weight",
        )
        layouts = as_in_memory(f"{prefix}.mlp", router="gate"), published
        moe = experts(keys, prefix, layouts=layouts, width=keys.intermediate_size)
        return attention(keys, prefix, window=keys.sliding_window), moe

    return language_model(keys, layer)
