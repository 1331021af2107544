"""The part that is a gated delta net. Instead of KV it keeps a state, whose size does not grow with the sequence."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from ..ops.records import CONV_HISTORY, Batch, Delta, Linear, Norm, Packed, Stores
from ..spec.model import DeltaSpec
from ..weights.checkpoint import ALL
from ..weights.reader import Reader, with_outputs
from .part import Site

ROW_MULTIPLE = 16  # a few heads' gates would leave the projected rows unaligned, so the last output is repeated


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    projection: Linear[Packed]
    net: Delta
    out: Linear[Packed]
    state_index: int

    def __call__(self, x: Tensor, batch: Batch, stores: Stores) -> Tensor:
        projected = self.site.linear(x, self.projection, batch.adapters, norm=self.norm)
        recalled = self.site.ops.delta_rule(projected, self.net, stores.states[self.state_index], batch)
        return self.site.add_mixed(x, recalled, self.out, batch)


def load_delta(spec: DeltaSpec, reader: Reader[Packed], site: Site[Packed], *, state_index: int) -> DeltaPart[Packed]:
    group, projection = site.group, reader.split_outputs(spec.projection)
    outputs = sum(weight.outputs for weight in projection.weights)
    padded = torch.arange(outputs + -outputs % ROW_MULTIPLE, device=group.device).clamp(max=outputs - 1)
    taps = [
        reader.exact(spec.conv, (piece.stored, 1, CONV_HISTORY + 1), (group.share(piece.count, piece.first), ALL, ALL))
        for piece in spec.convolved
    ]
    heads = (group.share(spec.heads),)
    net = Delta(
        key_heads=spec.key_heads // group.size,
        heads=spec.heads // group.size,
        dim=spec.dim,
        conv=torch.cat(taps)[:, 0].T.contiguous(),
        decay_rates=reader.exact(spec.log_decay_rates, (spec.heads,), heads).exp(),
        decay_biases=reader.exact(spec.decay_biases, (spec.heads,), heads),
        norm=reader.norm(spec.head_norm),
    )
    return DeltaPart(
        site=site,
        norm=reader.norm(spec.norm),
        projection=reader.pack(with_outputs(projection, padded)),
        net=net,
        out=reader.pack(reader.split_inputs(spec.out)),
        state_index=state_index,
    )
