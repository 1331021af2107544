"""This part is a gated delta net. Instead of KV it keeps a state, whose size does not grow with the sequence."""

from dataclasses import dataclass, replace
from typing import Generic, Self

import torch
from torch import Tensor

from ..ops.records import CONV_HISTORY, Batch, Delta, Linear, Norm, Packed, States
from ..spec.memory import CacheConfig
from ..spec.model import DeltaSpec
from ..weights.checkpoint import ALL
from ..weights.reader import Reader, with_outputs
from .part import Site, View
from .recurrent import aligned_outputs, states_in


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    projection: Linear[Packed]
    net: Delta
    out: Linear[Packed]
    cache: CacheConfig
    states: States | None = None

    def with_memory(self, view: View) -> Self:
        return replace(self, states=states_in(view, self.cache))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.states
        projected = self.site.linear(x, self.projection, batch.adapters, norm=self.norm)
        mixed = self.site.ops.delta_rule(projected, self.net, self.states, batch)
        return self.site.add_mixed(x, mixed, self.out, batch)


def load_delta(spec: DeltaSpec, reader: Reader[Packed], site: Site[Packed], *, cache: CacheConfig) -> DeltaPart[Packed]:
    group = site.group
    projection = reader.split_outputs(spec.projection)
    padded = aligned_outputs(projection)
    if spec.interleaved:
        padded = _deinterleaved(spec, spec.key_heads // group.size).to(group.device)[padded]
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
        cache=cache,
    )


def _deinterleaved(spec: DeltaSpec, key_heads: int) -> Tensor:
    """Returns the stored outputs of so many key heads, in the order in which `Delta` takes them."""
    heads_each = spec.heads // spec.key_heads
    first_matrix = [spec.dim, spec.dim, heads_each * spec.dim, heads_each * spec.dim]  # Q, K, V and the output gates
    second_matrix = [heads_each, heads_each]  # the strengths and the decays
    first = torch.arange(key_heads * sum(first_matrix)).view(key_heads, -1)
    second = first.numel() + torch.arange(key_heads * sum(second_matrix)).view(key_heads, -1)
    return torch.cat([each.flatten() for each in (*first.split(first_matrix, 1), *second.split(second_matrix, 1))])
