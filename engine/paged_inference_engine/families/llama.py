"""Llama 2 and 3, and the models that borrow their architecture, such as SmolLM2."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .llama_like import LlamaLike
from .parts import attention, language_model, mlp


class LlamaConfig(LlamaLike):
    attention_bias: bool = False
    mlp_bias: bool = False


def llama(config: Json) -> ModelSpec:
    c = LlamaConfig.model_validate(config)

    def layer(index: int, at: str) -> tuple[PartSpec, ...]:
        return attention(c, at, qkv_bias=c.attention_bias, out_bias=c.attention_bias), mlp(c, at, bias=c.mlp_bias)

    return language_model(c, layer)
