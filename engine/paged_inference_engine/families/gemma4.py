"""Describes the text part of Gemma 4.

Layers without a window have wider heads. Each size of model adds something: MoE experts beside the MLP, or an
embedding for each layer and layers that borrow an earlier one's KV.
"""

from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from ..api import SetupError
from ..files.json_files import Json
from ..spec.model import (
    AttentionSpec,
    BesideSpec,
    EndingSpec,
    ExpertsSpec,
    LayerInputSpec,
    LayerInputsSpec,
    MlpSpec,
    ModelSpec,
    PartSpec,
)
from ..spec.weights import LinearSpec, SeparateExperts, separate
from .config import Config, Count, Size
from .gemma3 import GemmaConfig, by_layer_type, gemma_attention, gemma_mlp, gemma_model
from .multimodal import text_of
from .parts import as_in_memory, rms_norm

PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class _Heads(Config):
    model_config = Config.model_config | {"extra": "forbid"}

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig):
    vocab_size: Size = 262144
    sliding_window: int | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    attention_k_eq_v: bool = False  # in the layers without a window
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, _Heads] | None = None  # how Transformers saves those two
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Size = 262144
    enable_moe_block: bool = False
    num_experts: Size = 1
    top_k_experts: Size = 1
    moe_intermediate_size: Size = 1

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("has a vocab_size_per_layer_input unlike its vocab_size, which is not supported")
        if self.top_k_experts > self.num_experts:
            raise ValueError(f"has top_k_experts {self.top_k_experts}, of {self.num_experts} experts")
        configured = [layer for layer in self.per_layer_config or () if layer < self.num_hidden_layers]
        if any(self.slides(layer) for layer in configured):
            raise ValueError("has a per_layer_config for a layer with a window, which is not supported")
        return self

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    @property
    def global_heads(self) -> Json:
        """Returns the keys that give the heads of the layers without a window."""
        if self.per_layer_config is None:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            return {"head_dim": self.global_head_dim, "num_key_value_heads": kv_heads or self.kv_heads}
        full = (layer for layer in range(self.num_hidden_layers) if not self.slides(layer))
        heads, *others = {self.per_layer_config.get(layer, _Heads()) for layer in full}
        if others:
            raise SetupError("per_layer_config differs between the layers without a window, which is not supported")
        return heads.model_dump(exclude_none=True)


def gemma4_text(config: Json) -> ModelSpec:
    sliding = Gemma4Config.model_validate(by_layer_type(config, slides=True))
    full = Gemma4Config.model_validate(
        by_layer_type(config, slides=False, default_rope=PROPORTIONAL) | sliding.global_heads
    )
    keepers = full.num_hidden_layers - full.num_kv_shared_layers

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        keys = sliding if full.slides(index) else full
        attends = _attention(keys, index, prefix, keepers)
        feeds = _mlp(keys, prefix, borrows=index >= keepers)
        scalar = f"{prefix}.layer_scalar"
        if keys.hidden_size_per_layer_input:
            return attends, feeds, _layer_input(keys, index, prefix, scalar)
        ending = EndingSpec(rms_norm(keys, f"{prefix}.post_feedforward_layernorm"), scalar)
        return attends, replace(feeds, ending=ending)

    model = gemma_model(full, layer)
    unused = (rf"layers\.{index}\.self_attn\.[kv]_" for index in range(keepers, full.num_hidden_layers))
    return replace(model, layer_inputs=_layer_inputs(full), ignored=(*model.ignored, *unused))


def gemma4_unified_text(config: Json) -> ModelSpec:
    return gemma4_text(unified_keys(config))


def unified_keys(config: Json) -> Json:
    """Spells out the keys in which unified Gemma 4's text model differs."""
    defaults = {"sliding_window": 1024, "max_position_embeddings": 262144, "use_bidirectional_attention": "vision"}
    return defaults | config | {"hidden_size_per_layer_input": 0}


def gemma4(config: Json) -> ModelSpec:
    return text_of(config, gemma4_text)


def gemma4_unified(config: Json) -> ModelSpec:
    return text_of(config, gemma4_unified_text)


def _attention(keys: Gemma4Config, index: int, prefix: str, keepers: int) -> AttentionSpec:
    attends = gemma_attention(keys, index, prefix, score_scale=1.0)
    q, k, v = attends.qkv.pieces
    if index < keepers:
        v = k if keys.attention_k_eq_v and not keys.slides(index) else v
        return replace(attends, qkv=replace(attends.qkv, pieces=(q, k, v)), norms_values=True)
    alike = [earlier for earlier in range(keepers) if keys.slides(earlier) == keys.slides(index)]
    if not alike:
        raise SetupError(f"num_kv_shared_layers leaves layer {index} no earlier layer of its type to take KV from")
    return replace(attends, qkv=replace(attends.qkv, pieces=(q,)), k_norm=None, borrows=alike[-1])


def _mlp(keys: Gemma4Config, prefix: str, *, borrows: bool) -> MlpSpec:
    if borrows and keys.use_double_wide_mlp:
        keys = keys.model_copy(update={"intermediate_size": 2 * keys.intermediate_size})
    if not keys.enable_moe_block:
        return gemma_mlp(keys, prefix)

    def apart(owner: str) -> SeparateExperts:
        """Quantising tools save each expert's matrices apart."""
        each = {name: f"{owner}.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")}
        return SeparateExperts(router=f"{prefix}.router.proj.weight", **each)

    experts = ExpertsSpec(
        norm=rms_norm(keys, f"{prefix}.pre_feedforward_layernorm_2"),
        layouts=(
            as_in_memory(prefix, router="router.proj"),
            apart(f"{prefix}.experts"),
            apart(f"{prefix}.moe.experts"),
        ),
        count=keys.num_experts,
        chosen=keys.top_k_experts,
        width=keys.moe_intermediate_size,
        renormalize=True,
        activation="geglu",
        router_gains=f"{prefix}.router.scale",
        share_scales=f"{prefix}.router.per_expert_scale",
    )
    mlp_norm = rms_norm(keys, f"{prefix}.post_feedforward_layernorm_1")
    experts_norm = rms_norm(keys, f"{prefix}.post_feedforward_layernorm_2")
    beside = BesideSpec(experts=experts, mlp_norm=mlp_norm, experts_norm=experts_norm)
    return replace(gemma_mlp(keys, prefix), beside=beside)


def _layer_input(keys: Gemma4Config, index: int, prefix: str, scalar: str) -> LayerInputSpec:
    width = keys.hidden_size_per_layer_input
    return LayerInputSpec(
        layer=index,
        gate=LinearSpec(pieces=separate({f"{prefix}.per_layer_input_gate": width}), inputs=keys.hidden_size),
        out=LinearSpec(pieces=separate({f"{prefix}.per_layer_projection": keys.hidden_size}), inputs=width),
        ending=EndingSpec(rms_norm(keys, f"{prefix}.post_per_layer_input_norm"), scalar),
    )


def _layer_inputs(keys: Gemma4Config) -> LayerInputsSpec | None:
    if not (width := keys.hidden_size_per_layer_input):
        return None
    pieces = separate({"per_layer_model_projection": keys.num_hidden_layers * width})
    return LayerInputsSpec(
        table="embed_tokens_per_layer.weight",
        projection=LinearSpec(pieces=pieces, inputs=keys.hidden_size, scale=keys.hidden_size**-0.5),
        norm=rms_norm(keys, "per_layer_projection_norm", width=width),
    )
