"""This part is a Mamba-2 layer. Instead of KV it keeps a state, whose size does not grow with the sequence."""

from dataclasses import dataclass, replace
from typing import Generic, Self

import torch
from torch import Tensor

from ..ops.records import CONV_HISTORY, Batch, Linear, Mamba, Norm, Packed, States
from ..spec.memory import CacheConfig
from ..spec.model import MambaSpec
from ..weights.checkpoint import ALL
from ..weights.reader import Reader, with_outputs
from .part import Site, View
from .recurrent import aligned_outputs, states_in


@dataclass(frozen=True, slots=True, kw_only=True)
class MambaPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    projection: Linear[Packed]
    net: Mamba
    out: Linear[Packed]
    cache: CacheConfig
    states: States | None = None

    def with_memory(self, view: View) -> Self:
        return replace(self, states=states_in(view, self.cache))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.states
        projected = self.site.linear(x, self.projection, batch.adapters, norm=self.norm)
        mixed = self.site.ops.selective_scan(projected, self.net, self.states, batch)
        return self.site.add_mixed(x, mixed, self.out, batch)


def load_mamba(spec: MambaSpec, reader: Reader[Packed], site: Site[Packed], *, cache: CacheConfig) -> MambaPart[Packed]:
    """Reads this rank's groups. Each has its own heads, B, C and norm, so only the last product needs the others."""
    group = site.group
    taps = []
    biases = []
    for piece in spec.convolved:
        channels = reader.share_of(piece)
        taps.append(reader.exact(f"{spec.conv}.weight", (piece.stored, 1, CONV_HISTORY + 1), (channels, ALL, ALL)))
        biases.append(reader.exact(f"{spec.conv}.bias", (piece.stored,), (channels,)))
    heads = (group.share(spec.heads),)
    gain = reader.exact(spec.group_norm, (spec.width,), (group.share(spec.width),))
    net = Mamba(
        heads=spec.heads // group.size,
        head_dim=spec.head_dim,
        groups=spec.groups // group.size,
        state_size=spec.state_size,
        conv=torch.cat(taps)[:, 0].T.contiguous(),
        conv_bias=torch.cat(biases),
        decay_rates=reader.exact(spec.log_decay_rates, (spec.heads,), heads).exp(),
        step_biases=reader.exact(spec.step_biases, (spec.heads,), heads),
        skip_gains=reader.exact(spec.skip_gains, (spec.heads,), heads),
        norm=Norm(gain=gain, bias=None, eps=spec.norm.eps),
    )
    projection = reader.split_outputs(spec.projection)
    return MambaPart(
        site=site,
        norm=reader.norm(spec.norm),
        projection=reader.pack(with_outputs(projection, aligned_outputs(projection))),
        net=net,
        out=reader.pack(reader.split_inputs(spec.out)),
        cache=cache,
    )
