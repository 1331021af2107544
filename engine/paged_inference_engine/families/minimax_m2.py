"""Describes MiniMax M2 to M2.7. They route by sigmoids, and their QK-norm spans all heads."""

from dataclasses import replace
from typing import Literal

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec, SigmoidRoutingSpec
from ..spec.weights import SeparateExperts
from .config import MtpLayers, Size
from .llama_like import Routed
from .mtp import with_mtp_layers
from .parts import as_in_memory, attention, experts, language_model, rms_norm


class MiniMaxM2Config(Routed):
    num_key_value_heads: Size | None = 8
    head_dim: Size = 128
    rope_theta: float = 5e6
    rotary_dim: Size | None = None
    num_experts_per_tok: Size = 8
    num_mtp_modules: MtpLayers = 0
    # Every published model has these values, and Transformers takes them for granted.
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0

    @property
    def rope_keys(self) -> Json:
        """`rotary_dim` counts only where the config has no `partial_rotary_factor`."""
        keys = super().rope_keys
        places = self.model_fields_set, self.rope_scaling or self.rope_parameters
        if self.rotary_dim and not any("partial_rotary_factor" in place for place in places):
            return keys | {"partial_rotary_factor": self.rotary_dim / self.head_dim}
        return keys


def minimax_m2(config: Json) -> ModelSpec:
    keys = MiniMaxM2Config.model_validate(config)

    def layer(_: int, prefix: str) -> tuple[PartSpec, ...]:
        attends = replace(
            attention(keys, prefix),
            whole_q_norm=rms_norm(keys, f"{prefix}.self_attn.q_norm", width=keys.num_attention_heads * keys.dim),
            whole_k_norm=rms_norm(keys, f"{prefix}.self_attn.k_norm", width=keys.kv_heads * keys.dim),
        )
        name = f"{prefix}.block_sparse_moe"
        published = SeparateExperts(
            router=f"{name}.gate.weight",
            gate=f"{name}.experts.{{}}.w1.weight",
            up=f"{name}.experts.{{}}.w3.weight",
            down=f"{name}.experts.{{}}.w2.weight",
        )
        layouts = as_in_memory(f"{prefix}.mlp", router="gate"), published
        bias_names = f"{name}.e_score_correction_bias", f"{prefix}.mlp.e_score_correction_bias"
        sigmoid = SigmoidRoutingSpec(bias_names=bias_names)
        return attends, experts(keys, prefix, layouts=layouts, width=keys.intermediate_size, sigmoid=sigmoid)

    return with_mtp_layers(language_model(keys, layer), keys.num_mtp_modules)
