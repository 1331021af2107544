"""Describes multi-head latent attention (MLA), which keeps one short vector for each position in place of K and V."""

from dataclasses import dataclass

from ..memory import ArraySpec, CacheConfig, Need
from ..rope import RopeSpec
from ..weights import LinearSpec, NormSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttentionSpec:
    """`ops.records.LatentAttention` says what it computes. Ranks divide the heads, and each keeps the whole latent."""

    norm: NormSpec
    # It gives the queries, or their low-rank form if there is a `q_up`. The latent and the shared key follow those.
    projection: LinearSpec
    q_norm: NormSpec | None  # It norms the input of `q_up`.
    q_up: LinearSpec | None
    latent_norm: NormSpec
    kv_up: LinearSpec  # From a latent, it gives each head's plain key and then its value.
    out: LinearSpec
    heads: int
    plain_dim: int  # A query or a key has so many channels that RoPE leaves alone, and then those that it rotates.
    value_dim: int
    scale: float  # It multiplies the scores.
    rope: RopeSpec
    interleaved: bool  # As stored, RoPE pairs adjacent channels.

    @property
    def latent_dim(self) -> int:
        return self.latent_norm.width

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def kept_dim(self) -> int:
        """Returns how many values are kept for a position, which are its latent and then its shared key."""
        return self.latent_dim + self.rope_dim

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    @property
    def working_values(self) -> int:
        queries = self.q_up.inputs + self.q_up.outputs if self.q_up else 0
        absorbed_queries = self.heads * self.latent_dim  # The heads' results then take their place.
        rotated_queries = self.heads * self.rope_dim
        expanded = self.kept_dim + self.kv_up.outputs  # A piece has as many positions as a step can have rows.
        attending = absorbed_queries + rotated_queries + expanded
        return self.norm.width + self.projection.outputs + queries + attending + self.width

    def weights_read(self, rows: float) -> float:
        return self.projection.size + (self.q_up.size if self.q_up else 0) + self.kv_up.size + self.out.size

    def need(self, cache: CacheConfig) -> Need:
        return Need(keeps="all", arrays=(ArraySpec(shape=(1, 1, self.kept_dim), dtype=cache.dtype),))
