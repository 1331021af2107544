"""Loads a gated delta net. Instead of KV it keeps a state, whose size does not grow with the sequence."""

import torch
from torch import Tensor

from ..ops.records import CONV_HISTORY, Delta, Packed
from ..spec.memory import CacheConfig
from ..spec.model import DeltaSpec
from ..weights.checkpoint import ALL
from ..weights.reader import Reader, with_outputs
from .part import Site
from .recurrent import RecurrentPart, aligned_outputs


def load_delta(
    spec: DeltaSpec, reader: Reader[Packed], site: Site[Packed], *, cache: CacheConfig
) -> RecurrentPart[Packed, Delta]:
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
    return RecurrentPart(
        site=site,
        norm=reader.norm(spec.norm),
        projection=reader.pack(with_outputs(projection, padded)),
        net=net,
        mix=site.ops.delta_rule,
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
