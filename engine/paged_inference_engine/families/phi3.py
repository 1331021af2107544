"""Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini: Llama with its matrices stored fused."""

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .config import Count, Size
from .llama_like import LlamaLike
from .parts import attention, language_model, mlp


class Phi3Config(LlamaLike):
    rms_norm_eps: float = 1e-5
    original_max_position_embeddings: Size = 4096
    sliding_window: Count | None = None

    @property
    def rope_keys(self) -> Json:
        keys = super().rope_keys
        early_name = keys.get("rope_type", keys.get("type")) in ("su", "yarn") and "long_factor" in keys
        return keys | {"rope_type": "longrope"} if early_name else keys


def phi3(config: Json) -> ModelSpec:
    c = Phi3Config.model_validate(config)

    def layer(index: int, at: str) -> tuple[PartSpec, ...]:
        return attention(c, at, window=c.sliding_window, fused_qkv=True), mlp(c, at, fused_gate=True)

    return language_model(c, layer)
