"""Describes Muse Glimmer's text part. It has Gemma's four norms, gated attention, and layers without RoPE."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from ..files.json_files import Json
from ..spec.model import AttentionSpec, EndingSpec, ModelSpec, PartSpec
from ..spec.weights import NormSpec, separate
from .config import Factor, Size
from .llama_like import Windowed
from .multimodal import text_of
from .parts import attention, language_model, mlp, rms_norm


class MuseGlimmerConfig(Windowed):
    gains_from_zero = True
    num_key_value_heads: Size | None = 2
    head_dim: Size = 128
    hidden_activation: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    rms_norm_eps: float = Field(1e-5, ge=0)
    post_norm_eps: float = Field(1e-8, ge=0)
    sliding_window: int | None = 2048
    layer_rope_theta: list[float] | None = None  # A layer with 0 has no RoPE.
    qk_scale_factor: Factor = 3.87
    output_multiplier: Factor = 0.19611613513818404
    final_logit_softcapping: Factor = 20.0

    @model_validator(mode="after")
    def _one_theta(self) -> Self:
        self.check_covers_layers("layer_rope_theta")
        if set(self.layer_rope_theta or ()) - {0, self.rope_keys["rope_theta"]}:
            raise ValueError("has a layer_rope_theta that is neither 0 nor its rope_theta, which is not supported")
        return self


def muse_glimmer(config: Json) -> ModelSpec:
    return text_of(config, _text)


def _text(config: Json) -> ModelSpec:
    keys = MuseGlimmerConfig.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = replace(_attention(keys, index, prefix), ending=_ending(keys, f"{prefix}.post_attention_layernorm"))
        before = rms_norm(keys, f"{prefix}.pre_feedforward_layernorm")
        after = _ending(keys, f"{prefix}.post_feedforward_layernorm")
        return attends, replace(mlp(keys, prefix), norm=before, ending=after)

    model = language_model(keys, layer)
    return replace(
        model,
        embedding_eps=keys.rms_norm_eps,
        norm=replace(model.norm, gains_from_zero=False),
        logit_scale=keys.output_multiplier,
        logit_cap=keys.final_logit_softcapping,
        prefixes=("model.language_model.", "language_model.", "model."),
        ignored=(*model.ignored, r"(vision_tower|vision_adapter|vision_projection)\."),
    )


def _attention(keys: MuseGlimmerConfig, index: int, prefix: str) -> AttentionSpec:
    is_local = (keys.num_hidden_layers - 1 - index) % 4 != 0  # The config's lists may say otherwise.
    has_rope = keys.layer_rope_theta[index] != 0 if keys.layer_rope_theta else is_local
    window = keys.window(index, by_default=is_local)
    attends = attention(keys, prefix, window=window, score_scale=keys.qk_scale_factor * keys.dim**-0.5)
    gates = separate({f"{prefix}.self_attn.gate_proj": attends.width})
    head_norm = NormSpec(f"{prefix}.self_attn.qk_norm", keys.dim, keys.rms_norm_eps, has_gains=False)
    return replace(
        attends,
        qkv=replace(attends.qkv, pieces=attends.qkv.pieces + gates),
        gates="after_v",
        q_norm=head_norm,
        k_norm=head_norm,
        rope=attends.rope if has_rope else None,
    )


def _ending(keys: MuseGlimmerConfig, name: str) -> EndingSpec:
    return EndingSpec(replace(rms_norm(keys, name), eps=keys.post_norm_eps))
