"""Describes GPT-2, which has learned positions, LayerNorm, GELU, and matrices stored the other way round."""

from typing import Literal

from ..files.json_files import Json
from ..spec.model import AttentionSpec, MlpSpec, ModelSpec, PartSpec
from ..spec.weights import LinearSpec, NormSpec, fused
from .config import Size, Stored


class Gpt2Config(Stored):
    vocab_size: Size
    n_positions: Size
    n_embd: Size
    n_inner: Size | None = None
    n_layer: Size
    n_head: Size
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    is_causal: Literal[True] = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False


def gpt2(config: Json) -> ModelSpec:
    keys = Gpt2Config.model_validate(config)
    hidden = keys.n_embd
    width = keys.n_inner or 4 * hidden
    dim = max(1, hidden // keys.n_head)

    def norm(name: str) -> NormSpec:
        return NormSpec(name, hidden, keys.layer_norm_epsilon, layer_norm=True)

    def linear(name: str, *, inputs: int, outputs: list[int]) -> LinearSpec:
        return LinearSpec(pieces=fused(name, *outputs), inputs=inputs, bias=True, transposed=True)

    def layer(prefix: str) -> tuple[PartSpec, ...]:
        attention = AttentionSpec(
            norm=norm(f"{prefix}.ln_1"),
            qkv=linear(f"{prefix}.attn.c_attn", inputs=hidden, outputs=[hidden] * 3),
            out=linear(f"{prefix}.attn.c_proj", inputs=hidden, outputs=[hidden]),
            heads=keys.n_head,
            kv_heads=keys.n_head,
            dim=dim,
            scale=dim**-0.5,
            rope=None,
        )
        mlp = MlpSpec(
            norm=norm(f"{prefix}.ln_2"),
            up=linear(f"{prefix}.mlp.c_fc", inputs=hidden, outputs=[width]),
            down=linear(f"{prefix}.mlp.c_proj", inputs=width, outputs=[hidden]),
            activation="gelu",
        )
        return attention, mlp

    return ModelSpec(
        vocab_size=keys.vocab_size,
        max_positions=keys.n_positions,
        dtype=keys.stored_dtype,
        embedding="wte.weight",
        position_embedding="wpe.weight",
        layers=tuple(layer(f"h.{index}") for index in range(keys.n_layer)),
        norm=norm("ln_f"),
        tied_head=keys.tie_word_embeddings,
        prefixes=("transformer.",),
        ignored=(r"h\.\d+\.attn\.(masked_)?bias$",),  # the causal mask, which older versions of Transformers saved
    )
