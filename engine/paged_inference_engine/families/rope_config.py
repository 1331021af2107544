"""Reads RoPE's keys in config.json, which are the same for every family."""

import math
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ..spec.rope import Frequencies, RopeSpec, kept_by_llama3, kept_by_yarn, plain, stretched
from .config import Config, Factor, Size

NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


class RopeConfig(Config):
    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_position_embeddings: Size
    original_max_position_embeddings: Annotated[Size, Field(gt=1)] | None = None
    factor: Factor | None = None
    attention_factor: Factor | None = None
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factor: list[Factor] = []
    long_factor: list[Factor] = []
    llama_4_scaling_beta: float = 0.0

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for key in NEEDED.get(self.rope_type, ()):
            if key not in self.model_fields_set or getattr(self, key) is None:
                raise ValueError(f"lacks {key!r}, which rope_type {self.rope_type!r} needs")
        return self

    @property
    def original(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original

    @property
    def context(self) -> int:
        """Qwen's instructions have users add YaRN to config.json, and leave its limit as it was."""
        reach = int(self.original * self.stretch) if self.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, reach)

    @property
    def all_dim_factor(self) -> float:
        """Returns what latent attention multiplies all channels of a query and of a key by, in a stretched context."""
        if self.rope_type == "default":
            return 1.0
        return 1 + 0.1 * self.mscale_all_dim * math.log(max(self.stretch, 1))

    def spec(self, head_dim: int) -> RopeSpec:
        rotary_dim = int(head_dim * self.partial_rotary_factor)
        if rotary_dim < 2 or rotary_dim % 2:
            raise ValueError(f"has RoPE turn {rotary_dim} of a head's {head_dim} channels, and it turns them in pairs")
        if self.rope_type == "proportional":  # The pairs span the whole head, and the slowest do not rotate.
            rotating = [each / (self.factor or 1) for each in plain(self.rope_theta, head_dim)[: rotary_dim // 2]]
            still = [0.0] * ((head_dim - rotary_dim) // 2)
            return RopeSpec(frequencies=(*rotating, *still), original_positions=self.original)
        frequencies = plain(self.rope_theta, rotary_dim)
        long_frequencies = None
        amplitude = 1.0
        if self.rope_type == "longrope":
            long_frequencies = _divided(frequencies, self.long_factor, "long_factor")
            frequencies = _divided(frequencies, self.short_factor, "short_factor")
            amplitude = self.attention_factor or math.sqrt(1 + math.log(max(self.stretch, 1), self.original))
        elif self.rope_type != "default":
            frequencies = stretched(frequencies, self.stretch, self._kept(frequencies))
        if self.rope_type == "yarn":
            amplitude = self.attention_factor or self._yarn_amplitude()
        return RopeSpec(
            frequencies=frequencies,
            amplitude=amplitude,
            original_positions=self.original,
            long_frequencies=long_frequencies,
            query_growth=self.llama_4_scaling_beta,
        )

    def _kept(self, frequencies: Frequencies) -> list[float]:
        """Returns the share of each frequency that stretching leaves as it is."""
        if self.rope_type == "llama3":
            return kept_by_llama3(frequencies, self.original, fewest=self.low_freq_factor, most=self.high_freq_factor)
        if self.rope_type == "yarn":
            rotary_dim = 2 * len(frequencies)
            return kept_by_yarn(
                self.rope_theta,
                rotary_dim,
                self.original,
                fewest=self.beta_slow,
                most=self.beta_fast,
                whole=self.truncate,
            )
        return [0.0] * len(frequencies)

    def _yarn_amplitude(self) -> float:
        growth = 0.1 * math.log(max(self.stretch, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


def _divided(frequencies: Frequencies, factors: list[float], key: str) -> Frequencies:
    if len(factors) != len(frequencies):
        raise ValueError(f"has {len(factors)} numbers in {key}, for {len(frequencies)} pairs of channels")
    return tuple(frequency / factor for frequency, factor in zip(frequencies, factors, strict=True))
