"""Describes the parts that mix rows, and the memory that each needs."""

import math
from dataclasses import dataclass, field
from typing import Literal

from ..memory import CONV_HISTORY, INPUT_ROWS, ArraySpec, CacheConfig, Need
from ..rope import RopeSpec
from ..weights import LinearSpec, NormSpec, Piece, fused
from .ending import EndingSpec
from .latent_attention import LatentAttentionSpec

KV_HEADS = "KV heads"  # Of the counts that ranks divide, only this one may be smaller than their number.


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    norm: NormSpec
    qkv: LinearSpec
    out: LinearSpec
    heads: int
    kv_heads: int
    dim: int
    scale: float  # It multiplies the scores.
    rope: RopeSpec | None
    window: int = 0  # A row sees so many positions, or all if this is 0.
    value_dim: int | None = None  # Values have only so many channels. They are padded to `dim`, in the cache too.
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    # These two norm all heads of Q together, and all heads of K. They take the place of `q_norm` and `k_norm`.
    whole_q_norm: NormSpec | None = None
    whole_k_norm: NormSpec | None = None
    # The sigmoid of a gate multiplies each channel of the result. As stored, each head of Q is followed by its gates,
    # or else all of them are one more piece of `qkv`.
    gates: Literal["beside_q", "after_v"] | None = None
    softplus_gate: LinearSpec | None = None  # The softplus of each output multiplies a head or a channel of the result.
    causal: bool = True  # Otherwise each position sees the whole prompt.
    norms_values: bool = False
    sinks: str | None = field(default=None, compare=False)
    borrows: int | None = None  # It has only Q, and reads the KV of this one of `ModelSpec.keepers`.
    ending: EndingSpec | None = None

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"attention heads": self.heads, KV_HEADS: self.kv_heads}

    def kv_heads_per_rank(self, ranks: int) -> int:
        """Where there are more ranks than KV heads, each has a copy of the one that its query heads read."""
        return max(1, self.kv_heads // ranks)

    @property
    def working_values(self) -> int:
        # What cuDNN adds for long chunks fits in the MLP's share.
        padding = (self.heads + self.kv_heads) * self.dim if self.value_dim else 0
        return self.norm.width + self.qkv.outputs + self.width + padding

    def weights_read(self, rows: float) -> float:
        return self.qkv.size + self.out.size + (self.softplus_gate.size if self.softplus_gate else 0)

    def need(self, cache: CacheConfig) -> Need:
        """Declares K and V, and then their scales if they are kept as int8."""
        kv_heads = self.kv_heads_per_rank(cache.ranks)
        arrays = [ArraySpec(shape=(2, kv_heads, self.dim), dtype="int8" if cache.int8_kv else cache.dtype)]
        if cache.int8_kv:
            arrays.append(ArraySpec(shape=(2, kv_heads, 1), dtype="float16"))
        return Need(keeps="window" if self.window else "all", window=self.window, arrays=tuple(arrays))


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaSpec:
    """Describes a gated delta net. `ops.records.Delta` says what it computes."""

    norm: NormSpec
    projection: LinearSpec
    out: LinearSpec
    key_heads: int
    heads: int
    dim: int
    conv: str = field(compare=False)
    log_decay_rates: str = field(compare=False)
    decay_biases: str = field(compare=False)
    head_norm: NormSpec
    # As stored, each key head's Q, K, V and output gates lie together, and then so do its strengths and decays.
    interleaved: bool = False

    @property
    def convolved(self) -> tuple[Piece, ...]:
        """Returns the convolution's channels, as a piece each for Q, K and V."""
        key_size = self.key_heads * self.dim
        return fused(self.conv, key_size, key_size, self.heads * self.dim)

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"delta-net key heads": self.key_heads}

    @property
    def working_values(self) -> int:
        return self.norm.width + 2 * self.projection.outputs + self.width  # A prefill's scratch fits in that too.

    @property
    def state_values(self) -> int:
        return self.heads * self.dim**2

    def weights_read(self, rows: float) -> float:
        return self.projection.size + self.out.size

    def need(self, cache: CacheConfig) -> Need:
        """Declares each head's state, and then the inputs of its recent tokens."""
        heads = self.heads // cache.ranks
        states = ArraySpec(shape=(heads * self.dim, self.dim), dtype="float32")
        inputs = ArraySpec(shape=(heads * recent_tokens(cache) * INPUT_ROWS, self.dim), dtype="float32")
        return Need(keeps="state", arrays=(states, inputs))


@dataclass(frozen=True, slots=True, kw_only=True)
class MambaSpec:
    """Describes a Mamba-2 layer. `ops.records.Mamba` says what it computes."""

    norm: NormSpec
    projection: LinearSpec
    out: LinearSpec
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv: str = field(compare=False)  # This module has a weight and a bias.
    log_decay_rates: str = field(compare=False)
    step_biases: str = field(compare=False)
    skip_gains: str = field(compare=False)
    group_norm: str = field(compare=False)  # These gains go with the epsilon of `norm`.

    @property
    def convolved(self) -> tuple[Piece, ...]:
        """Returns the convolution's channels, as a piece each for x, B and C."""
        group_channels = self.groups * self.state_size
        return fused(self.conv, self.width, group_channels, group_channels)

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"Mamba-2 groups": self.groups}

    @property
    def working_values(self) -> int:
        convolved = sum(piece.count for piece in self.convolved)
        before_norm = 2 * self.width  # These are in float32.
        return self.norm.width + self.projection.outputs + convolved + before_norm + self.width

    @property
    def state_values(self) -> int:
        return self.width * self.state_size

    def weights_read(self, rows: float) -> float:
        return self.projection.size + self.out.size

    def kept_rows(self, ranks: int) -> int:
        """Returns how many rows of `state_size` values one token's inputs take on each rank."""
        kept_channels = (self.projection.outputs - self.width) // ranks  # All but the output gates are kept.
        return math.ceil(kept_channels / self.state_size)

    def need(self, cache: CacheConfig) -> Need:
        """Declares each head's state, and then the inputs of the recent tokens."""
        states = ArraySpec(shape=(self.width // cache.ranks, self.state_size), dtype="float32")
        input_rows = recent_tokens(cache) * self.kept_rows(cache.ranks)
        inputs = ArraySpec(shape=(input_rows, self.state_size), dtype="float32")
        return Need(keeps="state", arrays=(states, inputs))


def recent_tokens(cache: CacheConfig) -> int:
    """Returns how many tokens' inputs lie beside a state: its convolution's, those that it lacks, and drafts."""
    return CONV_HISTORY + cache.state_interval - 1 + cache.speculative_tokens


RecurrentSpec = DeltaSpec | MambaSpec
# A mixer's result for one position depends on other positions. So it keeps memory, which its `need` declares.
MixerSpec = AttentionSpec | LatentAttentionSpec | RecurrentSpec
