"""Loads a Mamba-2 layer. Instead of KV it keeps a state, whose size does not grow with the sequence."""

import torch

from ..ops.records import CONV_HISTORY, Mamba, Norm, Packed
from ..spec.memory import CacheConfig
from ..spec.model import MambaSpec
from ..weights.checkpoint import ALL
from ..weights.reader import Reader, with_outputs
from .part import Site
from .recurrent import RecurrentPart, aligned_outputs


def load_mamba(
    spec: MambaSpec, reader: Reader[Packed], site: Site[Packed], *, cache: CacheConfig
) -> RecurrentPart[Packed, Mamba]:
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
    return RecurrentPart(
        site=site,
        norm=reader.norm(spec.norm),
        projection=reader.pack(with_outputs(projection, aligned_outputs(projection))),
        net=net,
        mix=site.ops.selective_scan,
        out=reader.pack(reader.split_inputs(spec.out)),
        cache=cache,
    )
