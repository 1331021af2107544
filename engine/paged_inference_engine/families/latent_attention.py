"""Reads the keys of multi-head latent attention (MLA), and makes the part as DeepSeek names and shapes it."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

from ..spec.model import LatentAttentionSpec
from ..spec.rope import RopeSpec
from ..spec.weights import LinearSpec, NormSpec, Piece, separate
from .config import Size
from .llama_like import LlamaLike
from .parts import rms_norm
from .rope_config import RopeConfig

INNER_EPS = 1e-6  # Transformers gives the two inner norms this epsilon, whatever `rms_norm_eps` says.


class LatentKeys(LlamaLike):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    attention_bias: Literal[False] = False

    @property
    def kv_heads(self) -> int:
        """Every head has keys and values of its own, whatever `num_key_value_heads` says."""
        return self.num_attention_heads

    @cached_property
    def rope(self) -> RopeSpec:
        """RoPE rotates all of `qk_rope_head_dim`. Where a config has a partial factor, that is of the whole head."""
        return RopeConfig.model_validate(self.rope_keys | {"partial_rotary_factor": 1.0}).spec(self.qk_rope_head_dim)


def latent_attention(keys: LatentKeys, prefix: str) -> LatentAttentionSpec:
    name = f"{prefix}.self_attn"
    heads = keys.num_attention_heads
    head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
    latent = _undivided(f"{name}.kv_a_proj_with_mqa", keys.kv_lora_rank + keys.qk_rope_head_dim)
    q_norm = None
    q_up = None
    if keys.q_lora_rank:
        queries = _undivided(f"{name}.q_a_proj", keys.q_lora_rank)
        q_norm = NormSpec(f"{name}.q_a_layernorm", keys.q_lora_rank, INNER_EPS)
        q_up = LinearSpec(pieces=separate({f"{name}.q_b_proj": heads * head_dim}), inputs=keys.q_lora_rank)
    else:
        (queries,) = separate({f"{name}.q_proj": heads * head_dim})
    key_and_value_dim = keys.qk_nope_head_dim + keys.v_head_dim
    return LatentAttentionSpec(
        norm=rms_norm(keys, f"{prefix}.input_layernorm"),
        projection=LinearSpec(pieces=(queries, latent), inputs=keys.hidden_size),
        q_norm=q_norm,
        q_up=q_up,
        latent_norm=NormSpec(f"{name}.kv_a_layernorm", keys.kv_lora_rank, INNER_EPS),
        kv_up=LinearSpec(pieces=separate({f"{name}.kv_b_proj": heads * key_and_value_dim}), inputs=keys.kv_lora_rank),
        out=LinearSpec(
            pieces=separate({f"{name}.o_proj": keys.hidden_size}),
            inputs=heads * keys.v_head_dim,
        ),
        heads=heads,
        plain_dim=keys.qk_nope_head_dim,
        value_dim=keys.v_head_dim,
        scale=head_dim**-0.5 * RopeConfig.model_validate(keys.rope_keys).all_dim_factor ** 2,
        rope=keys.rope,
        interleaved=keys.rope_interleave,
    )


def _undivided(name: str, outputs: int) -> Piece:
    """Returns a matrix of which every rank holds a copy, as it would of a single KV head."""
    (piece,) = separate({name: outputs})
    return replace(piece, kv_heads=1)
