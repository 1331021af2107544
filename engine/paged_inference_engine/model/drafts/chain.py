"""Computes a head that makes one draft in each pass. See `ChainSpec`.

The row of position p reads the token at p and the feature of p - 1, and its KV is kept at p. A block's KV therefore
depends only on that block's tokens and earlier ones, as the prefix cache requires. Position 0 has no such pair, and no
row attends to it.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ...ops.records import Batch, Linear, Norm, Packed
from ..latent_attention import LatentAttentionPart
from .head import DraftHead

FIRST_SEEN = 1


class Guess(NamedTuple):
    normed: Tensor  # The logits of the next token come from these.
    features: Tensor  # These stand in for the target's features of the rows' own positions.


@dataclass(frozen=True, slots=True, kw_only=True)
class Clusters(Generic[Packed]):
    """Holds the weights of a `ClustersSpec`."""

    centroids: Linear[Packed]
    chosen: int
    of_token: Tensor  # int64 [token]. Each token is in this cluster.


@dataclass(frozen=True, slots=True, kw_only=True)
class ChainHead(DraftHead[Packed]):
    embedding_norm: Norm | None
    feature_norm: Norm | None
    projection: Linear[Packed] | None
    adds_to_normed: bool
    feeds_back_normed: bool
    feedback: Linear[Packed] | None
    clusters: Clusters[Packed] | None
    keeps_kv: bool  # Otherwise it reads the target's.

    def absorb(self, earlier_features: Tensor, batch: Batch) -> None:
        """Stores the KV of rows that the target has read. Only the first part keeps any, so no row has to attend."""
        joined, _ = self._joined(earlier_features, batch)
        first = self.parts[0]
        if not self.projection:
            self.store_kv(0, joined, batch)
        elif isinstance(first, LatentAttentionPart):
            first.store(self.ops.linear(joined, self.projection), batch)
        else:
            self.store_kv(0, self.ops.linear(joined, self.projection), batch, norm=self.attention(0).norm)

    def advance(self, earlier_features: Tensor, batch: Batch) -> Guess:
        joined, normed_features = self._joined(earlier_features, batch)
        if self.projection:
            x = self.parts[0](self.ops.linear(joined, self.projection), batch)
        else:
            first = self.attention(0)
            residual = normed_features if self.adds_to_normed else earlier_features
            x = first.site.add_mixed(residual, self.attend(0, joined, batch), first.out, batch)
        for part in self.parts[1:]:
            x = part(x, batch)
        normed = self.ops.normalize(x, self.norm)
        features = normed if self.feeds_back_normed else x
        return Guess(normed, self.ops.linear(features, self.feedback) if self.feedback else features)

    def logits(self, normed: Tensor) -> Tensor:
        """Returns a logit for each of the target's tokens. Those that the head cannot give have negative infinity."""
        logits = self.vocabulary.for_all_tokens(self.vocabulary.logits(self.ops, normed))
        if self.clusters:
            scores = self.ops.linear(normed, self.clusters.centroids)
            best = scores.topk(self.clusters.chosen).indices
            is_left_out = torch.ones_like(scores, dtype=torch.bool).scatter_(1, best, False)
            logits.masked_fill_(is_left_out.index_select(1, self.clusters.of_token), -torch.inf)
        return logits

    def _joined(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each row's embedding beside its feature, and the features alone, all after their norms."""
        embedded = self.embed(batch.tokens)
        if self.embedding_norm:
            embedded = self.ops.normalize(embedded, self.embedding_norm)
        if self.feature_norm:
            features = self.ops.normalize(features, self.feature_norm)
        return torch.cat([embedded, features], 1), features
