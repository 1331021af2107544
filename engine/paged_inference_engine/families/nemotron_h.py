"""Describes NVIDIA's Nemotron-H, 3 and 3.5. Each layer is one part: Mamba-2, attention, experts or an MLP.

Attention has no positions, though the config may have keys for RoPE. MLPs and experts have no gate.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ..files.json_files import Json
from ..spec.model import ExpertsSpec, LatentSpec, MlpSpec, ModelSpec, PartSpec, SigmoidRoutingSpec
from ..spec.model.drafts import DraftSpec
from ..spec.weights import LinearSpec, NormSpec, SeparateExperts, SharedExpert, StackedExperts, separate
from .config import Factor, MtpLayers, Size
from .llama_like import Routed
from .mamba import HeadDim, NoStepLimit, StateSize, mamba
from .mtp import mtp_head
from .parts import attention, language_model, rms_norm

MTP = r"mtp\."
# The published models have the first two names, and Transformers saves the next two in their place.
BlockType = Literal["mamba", "attention", "linear_attention", "full_attention", "moe", "mlp"]
BLOCK_OF_SIGN: dict[str, BlockType] = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}


class NemotronHConfig(Routed):
    # Either of these lists the layers. As in Transformers, the first wins, and num_hidden_layers is ignored.
    layers_block_type: list[BlockType] | None = None
    hybrid_override_pattern: Annotated[str, Field(pattern=r"^[M*E-]+$")] | None = None
    num_hidden_layers: Size = 1
    num_key_value_heads: Size | None = 8
    head_dim: Size = 128
    rms_norm_eps: float = Field(1e-5, ge=0, validation_alias="layer_norm_epsilon")
    attention_bias: Literal[False] = False
    sliding_window: None = None
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: Literal[False] = False
    mamba_num_heads: Size = 128
    mamba_head_dim: HeadDim = 64
    n_groups: Size = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    ssm_state_size: StateSize = 128
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    conv_kernel: Literal[4] = 4
    use_conv_bias: Literal[True] = True
    use_bias: Literal[False] = False
    time_step_limit: NoStepLimit = Field(None, validation_alias=AliasChoices("mamba_dt_limit", "time_step_limit"))
    num_local_experts: Size = Field(8, validation_alias="n_routed_experts")
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    n_shared_experts: Literal[1] = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 1.0
    n_group: Literal[1] = 1  # These are groups of experts, and `n_groups` are Mamba-2's.
    num_nextn_predict_layers: MtpLayers = 0
    mtp_layers_block_type: list[str] | None = None
    mtp_hybrid_override_pattern: str = "*E"

    @model_validator(mode="before")
    @classmethod
    def _count_layers(cls, given: Any) -> Any:
        listed = given.get("layers_block_type") or given.get("hybrid_override_pattern")
        return given | {"num_hidden_layers": len(listed)} if isinstance(listed, list | str) and listed else given

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if set(self.blocks) <= {"moe", "mlp"}:
            raise ValueError("lists no Mamba-2 or attention layer, in layers_block_type or hybrid_override_pattern")
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("has an n_groups that does not divide its mamba_num_heads")
        return self

    @property
    def blocks(self) -> list[BlockType]:
        return self.layers_block_type or [BLOCK_OF_SIGN[sign] for sign in self.hybrid_override_pattern or ""]


def nemotron_h(config: Json) -> ModelSpec:
    keys = NemotronHConfig.model_validate(config)
    model = language_model(keys, lambda index, prefix: (_part(keys, keys.blocks[index], prefix),))
    return replace(
        model,
        embedding="embeddings.weight",
        norm=rms_norm(keys, "norm_f"),
        prefixes=("backbone.", "model."),
        ignored=(*model.ignored, MTP),
        mtp=MTP,
        mtp_head=_mtp_head(keys, model),
    )


def _mtp_head(keys: NemotronHConfig, model: ModelSpec) -> DraftSpec | None:
    """Only the published kind of head, which is attention and then experts, is run."""
    blocks = keys.mtp_layers_block_type or [BLOCK_OF_SIGN.get(sign, sign) for sign in keys.mtp_hybrid_override_pattern]
    if not keys.num_nextn_predict_layers or blocks not in (["attention", "moe"], ["full_attention", "moe"]):
        return None
    return mtp_head(
        model,
        (_part(keys, "attention", "mtp.layers.0"), _part(keys, "moe", "mtp.layers.1")),
        projection="mtp.layers.0.eh_proj",
        embedding_norm="mtp.layers.0.enorm",
        feature_norm="mtp.layers.0.hnorm",
        norm="mtp.layers.1.final_layernorm",
    )


def _part(keys: NemotronHConfig, block: BlockType, prefix: str) -> PartSpec:
    name = f"{prefix}.mixer"
    norm = rms_norm(keys, f"{prefix}.norm")
    match block:
        case "mamba" | "linear_attention":
            return mamba(
                name,
                norm,
                heads=keys.mamba_num_heads,
                head_dim=keys.mamba_head_dim,
                groups=keys.n_groups,
                state_size=keys.ssm_state_size,
            )
        case "attention" | "full_attention":
            return replace(attention(keys, prefix, module="mixer"), norm=norm, rope=None)
        case "moe":
            return _experts(keys, name, norm)
        case "mlp":
            up = _linear(f"{name}.up_proj", inputs=keys.hidden_size, outputs=keys.intermediate_size)
            down = _linear(f"{name}.down_proj", inputs=keys.intermediate_size, outputs=keys.hidden_size)
            return MlpSpec(norm=norm, up=up, down=down, activation="relu2")


def _experts(keys: NemotronHConfig, name: str, norm: NormSpec) -> ExpertsSpec:
    router = f"{name}.gate.weight"
    published = SeparateExperts(
        router=router,
        gate=None,
        up=f"{name}.experts.{{}}.up_proj.weight",
        down=f"{name}.experts.{{}}.down_proj.weight",
    )
    in_memory = StackedExperts(router=router, gate_up=f"{name}.experts.up_proj", down=f"{name}.experts.down_proj")
    latent = None
    if keys.moe_latent_size:
        latent = LatentSpec(
            narrow=_linear(f"{name}.fc1_latent_proj", inputs=keys.hidden_size, outputs=keys.moe_latent_size),
            widen=_linear(f"{name}.fc2_latent_proj", inputs=keys.moe_latent_size, outputs=keys.hidden_size),
        )
    bias_names = (f"{name}.gate.e_score_correction_bias",)
    shared_width = keys.moe_shared_expert_intermediate_size
    return ExpertsSpec(
        norm=norm,
        layouts=(in_memory, published),
        count=keys.num_local_experts,
        chosen=keys.num_experts_per_tok,
        width=keys.moe_intermediate_size,
        renormalize=keys.norm_topk_prob,
        sigmoid=SigmoidRoutingSpec(bias_names=bias_names, scale=keys.routed_scaling_factor),
        shared=SharedExpert(modules=(f"{name}.shared_experts",), width=shared_width, up=("up_proj",)),
        activation="relu2",
        float32_router=True,
        latent=latent,
    )


def _linear(name: str, *, inputs: int, outputs: int) -> LinearSpec:
    return LinearSpec(pieces=separate({name: outputs}), inputs=inputs)
