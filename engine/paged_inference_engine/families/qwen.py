"""The dense Qwen2, Qwen2.5 and Qwen3."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .config import Size
from .llama_like import Windowed
from .parts import attention, language_model, mlp


class Qwen2Config(Windowed):
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the first layer that has the window

    def window_of(self, layer: int) -> int | None:
        return self.window(layer, by_default=layer >= self.max_window_layers) if self.use_sliding_window else None


class Qwen3Config(Qwen2Config):
    head_dim: Size = 128
    attention_bias: bool = False


def qwen2(config: Json) -> ModelSpec:
    c = Qwen2Config.model_validate(config)

    def layer(index: int, at: str) -> tuple[PartSpec, ...]:
        return attention(c, at, window=c.window_of(index), qkv_bias=True), mlp(c, at)

    return language_model(c, layer)


def qwen3(config: Json) -> ModelSpec:
    c = Qwen3Config.model_validate(config)

    def layer(index: int, at: str) -> tuple[PartSpec, ...]:
        bias = c.attention_bias
        return attention(c, at, window=c.window_of(index), qk_norm=True, qkv_bias=bias, out_bias=bias), mlp(c, at)

    return language_model(c, layer)
