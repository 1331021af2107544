"""Describes the text part of Gemma 3, on which Gemma 4 builds. Each part's output is normed before it is added."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ..files.json_files import Json
from ..spec.model import AttentionSpec, EndingSpec, MlpSpec, ModelSpec, PartSpec
from .config import Factor, Size
from .llama_like import Windowed
from .multimodal import text_of
from .parts import attention, language_model, mlp, rms_norm

OTHER_MEDIA = (
    r"(vision_tower|vision_model|vision_embedder|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
)


class GemmaConfig(Windowed):
    """One of these describes the layers of one type: see `by_layer_type`."""

    vocab_size: Size = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131072
    hidden_act: str = ""  # type: ignore[assignment]  # Some files have it, and nothing reads it.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    rope_theta: float = 1e6
    sliding_window_pattern: Size = 6
    final_logit_softcapping: Factor | None = None

    def slides(self, layer: int) -> bool:
        return bool(self.window(layer, by_default=(layer + 1) % self.sliding_window_pattern != 0))


class Gemma3Config(GemmaConfig):
    gains_from_zero = True
    query_pre_attn_scalar: Factor = 256
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False


def by_layer_type(config: Json, *, slides: bool, default_rope: Json | None = None) -> Json:
    """Returns config.json as if all layers were of one type. Only those without a window take RoPE's older keys."""
    layer_type = "sliding_attention" if slides else "full_attention"
    by_type = config.get("rope_parameters")
    own = by_type.get(layer_type) if isinstance(by_type, dict) else None
    if slides:
        return config | {
            "rope_parameters": own,
            "rope_scaling": None,
            "rope_theta": config.get("rope_local_base_freq", 1e4),
        }
    return config | {"rope_parameters": own or default_rope}


def gemma3_text(config: Json) -> ModelSpec:
    full = Gemma3Config.model_validate(by_layer_type(config, slides=False))
    sliding = Gemma3Config.model_validate(by_layer_type(config, slides=True))

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        keys = sliding if full.slides(index) else full
        return gemma_attention(keys, index, prefix, score_scale=keys.query_pre_attn_scalar**-0.5), gemma_mlp(
            keys, prefix
        )

    return gemma_model(full, layer)


def gemma3(config: Json) -> ModelSpec:
    return text_of(config, gemma3_text)


def gemma_attention(keys: GemmaConfig, index: int, prefix: str, *, score_scale: float) -> AttentionSpec:
    window = keys.sliding_window if keys.slides(index) else None
    bias = keys.attention_bias
    attends = attention(
        keys, prefix, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias, score_scale=score_scale
    )
    return replace(attends, ending=EndingSpec(rms_norm(keys, f"{prefix}.post_attention_layernorm")))


def gemma_mlp(keys: GemmaConfig, prefix: str) -> MlpSpec:
    before = rms_norm(keys, f"{prefix}.pre_feedforward_layernorm")
    after = rms_norm(keys, f"{prefix}.post_feedforward_layernorm")
    return replace(mlp(keys, prefix), norm=before, activation="geglu", ending=EndingSpec(after))


def gemma_model(keys: GemmaConfig, layer: Callable[[int, str], tuple[PartSpec, ...]]) -> ModelSpec:
    model = language_model(keys, layer)
    return replace(
        model,
        embedding_scale=keys.hidden_size**0.5,
        logit_cap=keys.final_logit_softcapping,
        outgrows_float16=True,
        prefixes=("model.language_model.", "language_model.model.", "language_model.", "model."),
        ignored=(*model.ignored, OTHER_MEDIA),
    )
