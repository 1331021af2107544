"""Describes the dense Qwen2, Qwen2.5 and Qwen3."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .config import Size
from .llama_like import Windowed
from .parts import attention, language_model, mlp


class Qwen2Config(Windowed):
    use_sliding_window: bool = False
    max_window_layers: int = 28  # Despite its name, this is the first layer that has the window.

    def window_of(self, layer: int) -> int | None:
        return self.window(layer, by_default=layer >= self.max_window_layers) if self.use_sliding_window else None


class Qwen3Config(Qwen2Config):
    head_dim: Size = 128
    attention_bias: bool = False


def qwen2(config: Json) -> ModelSpec:
    keys = Qwen2Config.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        return attention(keys, prefix, window=keys.window_of(index), qkv_bias=True), mlp(keys, prefix)

    return language_model(keys, layer)


def qwen3(config: Json) -> ModelSpec:
    keys = Qwen3Config.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        bias = keys.attention_bias
        attends = attention(keys, prefix, window=keys.window_of(index), qk_norm=True, qkv_bias=bias, out_bias=bias)
        return attends, mlp(keys, prefix)

    return language_model(keys, layer)
