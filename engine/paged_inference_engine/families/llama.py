"""Describes Llama 2 and 3, and the models that borrow their architecture, such as SmolLM2."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .llama_like import LlamaLike
from .parts import attention, language_model, mlp


class LlamaConfig(LlamaLike):
    attention_bias: bool = False
    mlp_bias: bool = False


def llama(config: Json) -> ModelSpec:
    keys = LlamaConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = attention(keys, prefix, qkv_bias=keys.attention_bias, out_bias=keys.attention_bias)
        return attends, mlp(keys, prefix, bias=keys.mlp_bias)

    return language_model(keys, layer)
