"""Parts as Llama names and shapes them, for a family to put together. `at` is the start of a layer's names."""

from collections.abc import Callable

from ..spec.model import AttentionSpec, ExpertsSpec, MlpSpec, ModelSpec, PartSpec
from ..spec.weights import ExpertLayout, LinearSpec, NormSpec, SharedExpert, StackedExperts, fused, separate
from .llama_like import LlamaLike, Routed


def language_model(c: LlamaLike, layer: Callable[[int, str], tuple[PartSpec, ...]]) -> ModelSpec:
    """`layer` is given each layer's number, and its `at`."""
    return ModelSpec(
        vocab_size=c.vocab_size,
        max_positions=c.context,
        dtype=c.stored_dtype,
        embedding="embed_tokens.weight",
        layers=tuple(layer(index, f"layers.{index}") for index in range(c.num_hidden_layers)),
        norm=rms_norm(c, "norm"),
        tied_head=c.tie_word_embeddings,
        prefixes=("model.",),
        ignored=(r"(.*\.)?rotary_emb\.",),  # older versions of Transformers saved RoPE's tables
    )


def attention(
    c: LlamaLike,
    at: str,
    *,
    window: int | None = None,
    qk_norm: bool = False,
    gated: bool = False,
    qkv_bias: bool = False,
    out_bias: bool = False,
    fused_qkv: bool = False,
    score_scale: float | None = None,
    out_scale: float = 1.0,
) -> AttentionSpec:
    name, q_size, kv_size = f"{at}.self_attn", c.num_attention_heads * c.dim, c.kv_heads * c.dim
    q_rows = 2 * q_size if gated else q_size
    if fused_qkv:
        qkv = fused(f"{name}.qkv_proj", q_rows, kv_size, kv_size)
    else:
        qkv = separate({f"{name}.q_proj": q_rows, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size})
    return AttentionSpec(
        norm=rms_norm(c, f"{at}.input_layernorm"),
        qkv=LinearSpec(pieces=qkv, inputs=c.hidden_size, bias=qkv_bias),
        out=LinearSpec(
            pieces=separate({f"{name}.o_proj": c.hidden_size}), inputs=q_size, bias=out_bias, scale=out_scale
        ),
        heads=c.num_attention_heads,
        kv_heads=c.kv_heads,
        dim=c.dim,
        scale=c.dim**-0.5 if score_scale is None else score_scale,
        rope=c.rope,
        window=window if window and 0 < window < c.context else 0,
        q_norm=rms_norm(c, f"{name}.q_norm", width=c.dim) if qk_norm else None,
        k_norm=rms_norm(c, f"{name}.k_norm", width=c.dim) if qk_norm else None,
        gated=gated,
    )


def mlp(c: LlamaLike, at: str, *, bias: bool = False, fused_gate: bool = False, out_scale: float = 1.0) -> MlpSpec:
    name, width = f"{at}.mlp", c.intermediate_size
    if fused_gate:
        up = fused(f"{name}.gate_up_proj", width, width)
    else:
        up = separate({f"{name}.gate_proj": width, f"{name}.up_proj": width})
    return MlpSpec(
        norm=_second_norm(c, at),
        up=LinearSpec(pieces=up, inputs=c.hidden_size, bias=bias),
        down=LinearSpec(
            pieces=separate({f"{name}.down_proj": c.hidden_size}), inputs=width, bias=bias, scale=out_scale
        ),
        activation="swiglu",
    )


def experts(
    c: Routed,
    at: str,
    *,
    layouts: tuple[ExpertLayout, ...],
    width: int,
    renormalize: bool = True,
    shared: SharedExpert | None = None,
    out_scale: float = 1.0,
) -> ExpertsSpec:
    return ExpertsSpec(
        norm=_second_norm(c, at),
        layouts=layouts,
        count=c.num_local_experts,
        chosen=c.num_experts_per_tok,
        width=width,
        renormalize=renormalize,
        shared=shared,
        scale=out_scale,
    )


def as_in_memory(name: str, *, router: str) -> StackedExperts:
    """How Transformers holds experts, and saves them with `save_original_format=False`."""
    return StackedExperts(
        router=f"{name}.{router}.weight", gate_up=f"{name}.experts.gate_up_proj", down=f"{name}.experts.down_proj"
    )


def rms_norm(c: LlamaLike, name: str, *, width: int | None = None) -> NormSpec:
    return NormSpec(name, width or c.hidden_size, c.rms_norm_eps, gains_from_zero=c.gains_from_zero)


def _second_norm(c: LlamaLike, at: str) -> NormSpec:
    return rms_norm(c, f"{at}.post_attention_layernorm")
