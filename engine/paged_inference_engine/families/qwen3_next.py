"""Describes Qwen3-Next and Qwen3-Coder-Next. They compute what Qwen3.5 does, and store their delta nets otherwise."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .config import Count, Size
from .parts import mlp
from .qwen3_5 import Qwen35MoeConfig, hybrid_model, moe


class Qwen3NextConfig(Qwen35MoeConfig):
    intermediate_size: Size = 5632
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[Count] = []


def qwen3_next(config: Json) -> ModelSpec:
    keys = Qwen3NextConfig.model_validate(config)

    def second_part(index: int, prefix: str) -> PartSpec:
        if index in keys.mlp_only_layers or (index + 1) % keys.decoder_sparse_step:
            return mlp(keys, prefix)
        return moe(keys, prefix, renormalize=keys.norm_topk_prob)

    return hybrid_model(keys, second_part, interleaved=True)
