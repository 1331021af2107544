"""Describes Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini, which are Llama with its matrices stored fused."""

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
        """Early configs call LongRoPE by other names."""
        rope = super().rope_keys
        has_early_name = rope.get("rope_type", rope.get("type")) in ("su", "yarn") and "long_factor" in rope
        return rope | {"rope_type": "longrope"} if has_early_name else rope


def phi3(config: Json) -> ModelSpec:
    keys = Phi3Config.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        return attention(keys, prefix, window=keys.sliding_window, fused_qkv=True), mlp(keys, prefix, fused_gate=True)

    return language_model(keys, layer)
