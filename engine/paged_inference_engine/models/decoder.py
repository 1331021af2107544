"""The one model definition. Families differ only in their weights; devices differ only in `ops`."""

from dataclasses import dataclass

from torch import Tensor

from ..ops import Ops
from ..ops.records import KV, Activation, Attention, Batch, Linear, Norm
from ..parallel import Group


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class Decoder:
    ops: Ops
    group: Group
    embedding: Tensor
    position_embedding: Tensor | None
    layers: list[Layer]
    activation: Activation
    norm: Norm
    head: Linear | None  # only the leading rank samples

    def forward(self, batch: Batch, cache: list[KV]) -> Tensor:
        """Store every row's K and V, and return the hidden states of the output rows."""
        x = self.embedding.index_select(0, batch.tokens)
        if self.position_embedding is not None:
            x += self.position_embedding.index_select(0, batch.positions)
        for layer, kv in zip(self.layers, cache, strict=True):
            qkv = self.ops.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = self.ops.attend(qkv, layer.attention, kv, batch)
            if layer is self.layers[-1] and batch.outputs is not None:  # the other rows have now left all they need to
                x, attended = x.index_select(0, batch.outputs), attended.index_select(0, batch.outputs)
            x = self._add(x, attended, layer.out)
            wide = self.ops.linear(x, layer.up, norm=layer.mlp_norm, activation=self.activation)
            x = self._add(x, wide, layer.down)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head, norm=self.norm)

    def _add(self, x: Tensor, source: Tensor, projection: Linear) -> Tensor:
        """x + projection(source), summed over the ranks."""
        return self.group.sum(self.ops.linear(source, projection, add_to=x if self.group.leads else None))
