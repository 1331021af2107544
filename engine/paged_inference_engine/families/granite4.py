"""Describes IBM's Granite 4, which is Granite 3 with Mamba-2 in some layers, and a shared MLP beside any experts."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from ..files.json_files import Json
from ..spec.model import ExpertsSpec, MlpSpec, ModelSpec, PartSpec
from ..spec.weights import LinearSpec, SharedExpert, fused, separate
from .config import Count, Size
from .granite import GraniteConfig, granite_attention, granite_experts, granite_model
from .llama_like import Routed
from .mamba import HEAD_MULTIPLE, NoStepLimit, StateSize, mamba
from .parts import rms_norm


class Granite4Config(GraniteConfig, Routed):
    num_local_experts: Count = 8  # A dense model has 0.
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Size = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    # The published models have the first two names, and Transformers saves the others.
    layer_types: list[Literal["mamba", "attention", "linear_attention", "full_attention"]] | None = None
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: StateSize = 256
    mamba_expand: Size = 2
    mamba_d_conv: Literal[4] = 4
    mamba_conv_bias: Literal[True] = True
    mamba_proj_bias: Literal[False] = False
    time_step_limit: NoStepLimit = None

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.num_local_experts and not 0 < self.num_experts_per_tok <= self.num_local_experts:
            raise ValueError(f"has num_experts_per_tok {self.num_experts_per_tok}, of {self.num_local_experts} experts")
        return self

    @model_validator(mode="after")
    def _supported(self) -> Self:
        self.check_covers_layers("layer_types")
        if all(map(self.attends, range(self.num_hidden_layers))):
            return self
        if self.mamba_expand * self.hidden_size % (self.mamba_n_heads * HEAD_MULTIPLE):
            raise ValueError(f"has mamba_n_heads {self.mamba_n_heads}, whose size is no multiple of {HEAD_MULTIPLE}")
        if self.mamba_n_heads % self.mamba_n_groups:
            raise ValueError("has a mamba_n_groups that does not divide its mamba_n_heads")
        return self

    def attends(self, layer: int) -> bool:
        return self.layer_types is not None and self.layer_types[layer] in ("attention", "full_attention")


def granite4(config: Json) -> ModelSpec:
    keys = Granite4Config.model_validate(config)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        second_part = _experts(keys, prefix) if keys.num_local_experts else _mlp(keys, prefix)
        if keys.attends(index):
            rope = keys.rope if keys.position_embedding_type == "rope" else None
            return replace(granite_attention(keys, prefix), rope=rope), second_part
        recurrent = mamba(
            f"{prefix}.mamba",
            rms_norm(keys, f"{prefix}.input_layernorm"),
            heads=keys.mamba_n_heads,
            head_dim=keys.mamba_expand * keys.hidden_size // keys.mamba_n_heads,
            groups=keys.mamba_n_groups,
            state_size=keys.mamba_d_state,
            out_scale=keys.residual_multiplier,
        )
        return recurrent, second_part

    return granite_model(keys, layer)


def _experts(keys: Granite4Config, prefix: str) -> ExpertsSpec:
    shared = SharedExpert(
        modules=(f"{prefix}.shared_mlp",),
        width=keys.shared_intermediate_size,
        up=("input_linear",),
        down="output_linear",
    )
    return replace(granite_experts(keys, prefix, out_scale=keys.residual_multiplier), shared=shared)


def _mlp(keys: Granite4Config, prefix: str) -> MlpSpec:
    name = f"{prefix}.shared_mlp"
    width = keys.shared_intermediate_size
    down = separate({f"{name}.output_linear": keys.hidden_size})
    return MlpSpec(
        norm=rms_norm(keys, f"{prefix}.post_attention_layernorm"),
        up=LinearSpec(pieces=fused(f"{name}.input_linear", width, width), inputs=keys.hidden_size),
        down=LinearSpec(pieces=down, inputs=width, scale=keys.residual_multiplier),
        activation="swiglu",
    )
