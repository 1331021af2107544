"""Holds what every draft head has: features from the target's taps, an embedding, parts with KV, and logits."""

from dataclasses import dataclass, replace
from typing import Generic, Self

import torch
from torch import Tensor

from ...ops.interface import Ops
from ...ops.records import Batch, Linear, Norm, Packed
from ..attention import AttentionPart
from ..part import KeepsMemory, Part, View
from ..vocab_split import VocabSplit
from .vocabulary import Vocabulary


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftHead(Generic[Packed]):
    ops: Ops[Packed]
    joined_norm: Norm | None  # A head without `fc` has the target's final norm here.
    tap_norms: list[Norm]
    fc: Linear[Packed] | None
    split: VocabSplit  # This is the target's, whose tokens `embedding` has.
    embedding: Tensor
    embedding_scale: float
    parts: list[Part]
    kv_products: dict[int, Linear[Packed]]  # Each attention with KV of its own has one, under its index in `parts`.
    norm: Norm
    vocabulary: Vocabulary[Packed]

    def with_memory(self, views: list[View | None]) -> Self:
        parts = list(self.parts)
        for index, (part, view) in enumerate(zip(self.parts, views, strict=True)):
            if view:
                assert isinstance(part, KeepsMemory)
                parts[index] = part.with_memory(view)
        return replace(self, parts=parts)

    def features(self, taps: list[Tensor]) -> Tensor:
        """Returns a feature for each row that the target has read."""
        joined = torch.cat(taps, 1) if len(taps) > 1 else taps[0]
        if self.joined_norm:
            joined = self.ops.normalize(joined, self.joined_norm)
        if self.tap_norms:
            each_tap = zip(joined.chunk(len(taps), 1), self.tap_norms, strict=True)
            joined = torch.cat([self.ops.normalize(tap.contiguous(), norm) for tap, norm in each_tap], 1)
        return self.ops.linear(joined, self.fc) if self.fc else joined

    def embed(self, tokens: Tensor) -> Tensor:
        embedded = self.split.look_up(self.embedding, tokens)
        return embedded if self.embedding_scale == 1 else embedded.mul_(self.embedding_scale)

    def attention(self, index: int) -> AttentionPart[Packed]:
        part = self.parts[index]
        assert isinstance(part, AttentionPart)
        return part

    def attend(self, index: int, inputs: Tensor, batch: Batch) -> Tensor:
        """Runs an attention on inputs that are normed already, up to but without its last product."""
        part = self.attention(index)
        assert part.kv
        return self.ops.attend(self.ops.linear(inputs, part.qkv), part.attention, part.kv, batch)

    def store_kv(self, index: int, inputs: Tensor, batch: Batch, *, norm: Norm | None = None) -> None:
        """Stores an attention's KV for these rows. Nothing reads their results, so neither Q nor the rest is run."""
        part = self.attention(index)
        assert part.kv
        self.ops.store_kv(self.ops.linear(inputs, self.kv_products[index], norm=norm), part.attention, part.kv, batch)
