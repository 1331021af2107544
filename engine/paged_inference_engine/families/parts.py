"""Makes parts as Llama names and shapes them, for a family to put together. `prefix` starts the names of a layer."""

from collections.abc import Callable
from dataclasses import replace

from ..spec.model import AttentionSpec, ExpertsSpec, MlpSpec, ModelSpec, PartSpec, SigmoidRoutingSpec
from ..spec.weights import ExpertLayout, LinearSpec, NormSpec, SharedExpert, StackedExperts, fused, separate
from .llama_like import LlamaLike, Routed


def language_model(keys: LlamaLike, layer: Callable[[int, str], tuple[PartSpec, ...]]) -> ModelSpec:
    """Builds a decoder. `layer` is given each layer's number and its `prefix`, and returns its parts."""
    return ModelSpec(
        vocab_size=keys.vocab_size,
        max_positions=keys.context,
        dtype=keys.stored_dtype,
        embedding="embed_tokens.weight",
        layers=tuple(layer(index, f"layers.{index}") for index in range(keys.num_hidden_layers)),
        norm=rms_norm(keys, "norm"),
        tied_head=keys.tie_word_embeddings,
        prefixes=("model.",),
        ignored=(r"(.*\.)?rotary_emb\.",),  # Older versions of Transformers saved RoPE's tables.
    )


def attention(
    keys: LlamaLike,
    prefix: str,
    *,
    module: str = "self_attn",
    window: int | None = None,
    qk_norm: bool = False,
    gated: bool = False,
    qkv_bias: bool = False,
    out_bias: bool = False,
    fused_qkv: bool = False,
    score_scale: float | None = None,
    out_scale: float = 1.0,
) -> AttentionSpec:
    name = f"{prefix}.{module}"
    q_size = keys.num_attention_heads * keys.dim
    kv_size = keys.kv_heads * keys.dim
    q_rows = 2 * q_size if gated else q_size
    if fused_qkv:
        q, k, v = fused(f"{name}.qkv_proj", q_rows, kv_size, kv_size)
    else:
        q, k, v = separate({f"{name}.q_proj": q_rows, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size})
    qkv = q, replace(k, kv_heads=keys.kv_heads), replace(v, kv_heads=keys.kv_heads)
    return AttentionSpec(
        norm=rms_norm(keys, f"{prefix}.input_layernorm"),
        qkv=LinearSpec(pieces=qkv, inputs=keys.hidden_size, bias=qkv_bias),
        out=LinearSpec(
            pieces=separate({f"{name}.o_proj": keys.hidden_size}), inputs=q_size, bias=out_bias, scale=out_scale
        ),
        heads=keys.num_attention_heads,
        kv_heads=keys.kv_heads,
        dim=keys.dim,
        scale=keys.dim**-0.5 if score_scale is None else score_scale,
        rope=keys.rope,
        window=window if window and 0 < window < keys.context else 0,
        q_norm=rms_norm(keys, f"{name}.q_norm", width=keys.dim) if qk_norm else None,
        k_norm=rms_norm(keys, f"{name}.k_norm", width=keys.dim) if qk_norm else None,
        gates="beside_q" if gated else None,
    )


def mlp(
    keys: LlamaLike, prefix: str, *, bias: bool = False, fused_gate: bool = False, out_scale: float = 1.0
) -> MlpSpec:
    name = f"{prefix}.mlp"
    width = keys.intermediate_size
    if fused_gate:
        up = fused(f"{name}.gate_up_proj", width, width)
    else:
        up = separate({f"{name}.gate_proj": width, f"{name}.up_proj": width})
    return MlpSpec(
        norm=_second_norm(keys, prefix),
        up=LinearSpec(pieces=up, inputs=keys.hidden_size, bias=bias),
        down=LinearSpec(
            pieces=separate({f"{name}.down_proj": keys.hidden_size}), inputs=width, bias=bias, scale=out_scale
        ),
        activation="swiglu",
    )


def experts(
    keys: Routed,
    prefix: str,
    *,
    layouts: tuple[ExpertLayout, ...],
    width: int,
    renormalize: bool = True,
    sigmoid: SigmoidRoutingSpec | None = None,
    shared: SharedExpert | None = None,
    float32_router: bool = False,
    out_scale: float = 1.0,
) -> ExpertsSpec:
    return ExpertsSpec(
        norm=_second_norm(keys, prefix),
        layouts=layouts,
        count=keys.num_local_experts,
        chosen=keys.num_experts_per_tok,
        width=width,
        renormalize=renormalize,
        sigmoid=sigmoid,
        shared=shared,
        float32_router=float32_router,
        scale=out_scale,
    )


def as_in_memory(name: str, *, router: str) -> StackedExperts:
    """Returns the layout in which Transformers holds experts, and saves them with `save_original_format=False`."""
    return StackedExperts(
        router=f"{name}.{router}.weight", gate_up=f"{name}.experts.gate_up_proj", down=f"{name}.experts.down_proj"
    )


def rms_norm(keys: LlamaLike, name: str, *, width: int | None = None) -> NormSpec:
    return NormSpec(name, width or keys.hidden_size, keys.rms_norm_eps, gains_from_zero=keys.gains_from_zero)


def _second_norm(keys: LlamaLike, prefix: str) -> NormSpec:
    return rms_norm(keys, f"{prefix}.post_attention_layernorm")
