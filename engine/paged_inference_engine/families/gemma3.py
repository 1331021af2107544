"""The text part of Gemma 3, and what Gemma 4 keeps of it. Each part's output is normed before it is added."""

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
    """For the layers of one type: see `by_layer_type`."""

    vocab_size: Size = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131072
    hidden_act: str = ""  # type: ignore[assignment]  # some files have it, and nothing reads it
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
    """config.json as if all layers were of one type. Only those without a window take the older keys of RoPE."""
    each = config.get("rope_parameters")
    own = each.get("sliding_attention" if slides else "full_attention") if isinstance(each, dict) else None
    if slides:
        return config | {
            "rope_parameters": own,
            "rope_scaling": None,
            "rope_theta": config.get("rope_local_base_freq", 1e4),
        }
    return config | {"rope_parameters": own or default_rope}


def gemma3_text(config: Json) -> ModelSpec:
    full, sliding = (Gemma3Config.model_validate(by_layer_type(config, slides=slides)) for slides in (False, True))

    def layer(index: int, at: str) -> tuple[PartSpec, ...]:
        c = sliding if full.slides(index) else full
        return gemma_attention(c, index, at, score_scale=c.query_pre_attn_scalar**-0.5), gemma_mlp(c, at)

    return gemma_model(full, layer)


def gemma3(config: Json) -> ModelSpec:
    return text_of(config, gemma3_text)


def gemma_attention(c: GemmaConfig, index: int, at: str, *, score_scale: float) -> AttentionSpec:
    window, bias = c.sliding_window if c.slides(index) else None, c.attention_bias
    attends = attention(c, at, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias, score_scale=score_scale)
    return replace(attends, ending=EndingSpec(rms_norm(c, f"{at}.post_attention_layernorm")))


def gemma_mlp(c: GemmaConfig, at: str) -> MlpSpec:
    before, after = (rms_norm(c, f"{at}.{when}_feedforward_layernorm") for when in ("pre", "post"))
    return replace(mlp(c, at), norm=before, activation="geglu", ending=EndingSpec(after))


def gemma_model(c: GemmaConfig, layer: Callable[[int, str], tuple[PartSpec, ...]]) -> ModelSpec:
    model = language_model(c, layer)
    return replace(
        model,
        embedding_scale=c.hidden_size**0.5,
        logit_cap=c.final_logit_softcapping,
        outgrows_float16=True,
        prefixes=("model.language_model.", "language_model.model.", "language_model.", "model."),
        ignored=(*model.ignored, OTHER_MEDIA),
    )
