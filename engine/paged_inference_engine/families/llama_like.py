"""Lists the keys that Llama and its many descendants share."""

from functools import cached_property
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ..files.json_files import Json
from ..spec.rope import RopeSpec
from .config import Size, Stored
from .rope_config import RopeConfig

LayerType = Literal["full_attention", "sliding_attention"]


class LlamaLike(Stored):
    gains_from_zero: ClassVar[bool] = False  # If set, the norms multiply by 1 + what is stored.
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    is_causal: Literal[True] = True
    rms_norm_eps: float = Field(1e-6, ge=0)
    tie_word_embeddings: bool = False
    max_position_embeddings: Size
    rope_parameters: Json = {}
    # Older configs have these instead, and some have both.
    rope_scaling: Json = {}
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    original_max_position_embeddings: Size | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            heads = f"num_attention_heads {self.num_attention_heads}"
            raise ValueError(f"has {heads}, which num_key_value_heads {self.kv_heads} does not divide")
        _ = self.rope  # Reading it here reports its problems as this file's.
        return self

    def check_covers_layers(self, key: str) -> None:
        """Refuses a list that has fewer entries than there are layers. The key may be null."""
        listed = getattr(self, key)
        if listed is not None and len(listed) < self.num_hidden_layers:
            raise ValueError(f"has {len(listed)} {key} for {self.num_hidden_layers} layers")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope_keys(self) -> Json:
        """Gathers RoPE's keys from the old places and the new, with Transformers' order of precedence."""
        inner = {key: value for key, value in (self.rope_scaling or self.rope_parameters).items() if value is not None}
        fallbacks = self.model_dump(include={"rope_theta", "partial_rotary_factor"})
        outer = {"max_position_embeddings", "original_max_position_embeddings"}
        return fallbacks | inner | self.model_dump(include=outer, exclude_none=True)

    @cached_property
    def rope(self) -> RopeSpec:
        return RopeConfig.model_validate(self.rope_keys).spec(self.dim)

    @cached_property
    def context(self) -> int:
        return RopeConfig.model_validate(self.rope_keys).context


class Windowed(LlamaLike):
    """`layer_types` may say which layers have the window."""

    sliding_window: int | None = 4096
    layer_types: list[LayerType] | None = None

    @model_validator(mode="after")
    def _a_type_for_each_layer(self) -> Self:
        self.check_covers_layers("layer_types")
        return self

    def window(self, layer: int, *, by_default: bool) -> int | None:
        slides = by_default if self.layer_types is None else self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None


class Routed(LlamaLike):
    """Families have three names for the number of experts, and Transformers saves some under another one."""

    num_local_experts: Size = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
    )
    num_experts_per_tok: Size = 2

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError(f"has num_experts_per_tok {self.num_experts_per_tok}, of {self.num_local_experts} experts")
        return self
