"""Computes a head that makes all its drafts in one pass. See `BlockSpec`.

A pass stores its own rows' KV at their positions, so that they can see each other. The target reads those positions
next, and `absorb` then overwrites them.
"""

from dataclasses import dataclass
from typing import Generic

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.records import Batch, Linear, Norm, Packed
from ..attention import AttentionPart
from ..mlp import MlpPart
from .head import DraftHead


@dataclass(frozen=True, slots=True, kw_only=True)
class Convolution(Generic[Packed]):
    """Holds one part's weights of a `ConvolutionSpec`. Side 0 filters the part's input, and side 1 its output."""

    base: Tensor  # [side, tap, group, channel]. Tap s weighs the row that lies s rows earlier in the block.
    projection: Linear[Packed]  # From a row's normed input, it gives what is added to the base: [side, tap, group].

    def filter(self, values: Tensor, additions: Tensor, *, side: int, width: int) -> Tensor:
        """Filters the rows of blocks that have `width` rows each."""
        _, taps, groups, channels = self.base.shape
        blocks = values.view(-1, width, groups, channels)
        weights = self.base[side] + additions.view(-1, width, 2, taps, groups, 1)[:, :, side]
        filtered = blocks * weights[:, :, 0]
        for tap in range(1, min(taps, width)):
            filtered[:, tap:] += blocks[:, :-tap] * weights[:, tap:, tap]
        return filtered.view(values.shape)


@dataclass(frozen=True, slots=True, kw_only=True)
class Markov(Generic[Packed]):
    """Holds DSpark's logits for a token, given only the token before it, as a product of low rank."""

    embedding: Tensor
    head: Linear[Packed]


@dataclass(frozen=True, slots=True, kw_only=True)
class Selector(Generic[Packed]):
    """Holds the weights of a `SelectorSpec`."""

    predecessors: Tensor  # [token, rank]
    successors: Tensor  # [token, rank]
    projection: Linear[Packed]
    candidates: int


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockHead(DraftHead[Packed]):
    mask_token: int
    feature_norm: Norm
    predicts_next: bool
    convolutions: list[Convolution[Packed]]  # Each part has one, or none has.
    # With either of these two, each draft depends on the one before it.
    markov: Markov[Packed] | None
    selector: Selector[Packed] | None

    def absorb(self, features: Tensor, batch: Batch) -> None:
        """Stores every layer's KV of rows that the target has read."""
        context = self.ops.normalize(features, self.feature_norm)
        for index in self.kv_products:
            self.store_kv(index, context, batch)

    def forward(self, tokens: Tensor, batch: Batch, *, width: int) -> Tensor:
        """Runs blocks of `width` rows each, and returns their normed results."""
        x = self.embed(tokens)
        for index, part in enumerate(self.parts):
            x = self._convolved(index, x, batch, width) if self.convolutions else part(x, batch)
        return self.ops.normalize(x, self.norm)

    def after(self, previous_tokens: Tensor, logits: Tensor, normed: Tensor) -> Tensor:
        """Corrects the logits of one draft in each block, by the token before it. `normed` has those drafts' rows."""
        if self.markov:
            return logits + self.ops.linear(F.embedding(previous_tokens, self.markov.embedding), self.markov.head)
        assert self.selector
        selector = self.selector
        best = logits.topk(selector.candidates)
        context = F.embedding(previous_tokens, selector.predecessors) * self.ops.linear(normed, selector.projection)
        scores = best.values + (F.embedding(best.indices, selector.successors) * context[:, None]).sum(2)
        return torch.full_like(logits, -torch.inf).scatter_(1, best.indices, scores.to(logits.dtype))

    def _convolved(self, index: int, x: Tensor, batch: Batch, width: int) -> Tensor:
        part = self.parts[index]
        assert isinstance(part, AttentionPart | MlpPart)
        convolution = self.convolutions[index]
        normed = self.ops.normalize(x, part.norm)
        additions = self.ops.linear(normed, convolution.projection)
        inputs = convolution.filter(normed, additions, side=0, width=width)
        if isinstance(part, AttentionPart):
            outputs = self.ops.linear(self.attend(index, inputs, batch), part.out)
        else:
            outputs = self.ops.mlp(inputs, part.up, part.down, norm=None, activation=part.activation, add_to=None)
        return x + convolution.filter(part.site.group.sum(outputs), additions, side=1, width=width)
