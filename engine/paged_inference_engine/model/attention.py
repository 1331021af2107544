"""This part attends, and keeps KV."""

from dataclasses import dataclass, replace
from typing import Generic, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.records import KV, Attention, Batch, Linear, Norm, Packed, Rotation, Spread
from ..ops.weight import Weight
from ..spec.model import AttentionSpec
from ..spec.rope import RopeSpec
from ..weights.head_blocks import with_head_blocks
from ..weights.reader import Reader, with_outputs
from .balance import balance, balance_whole_norm
from .part import Site, View
from .whole_qk_norm import WholeQkNorm, load_whole_qk_norm


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    qkv: Linear[Packed]
    attention: Attention
    out: Linear[Packed]
    whole_qk_norm: WholeQkNorm | None
    softplus_gate: Linear[Packed] | None
    value_dim: int | None = None  # See `AttentionSpec`.
    kv: KV | None = None

    def with_memory(self, view: View) -> Self:
        data, *scales = view.arrays
        spread = _spread(view, self.attention.kv_heads) if view.store.window else None
        return replace(self, kv=KV(data, scales[0].squeeze(4) if scales else None, spread))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.kv
        x, norm = self.site.enter(x, self.norm)
        qkv = self.site.linear(x, self.qkv, batch.adapters, norm=norm)
        if self.whole_qk_norm:
            self.whole_qk_norm.apply(qkv, self.site.group)
        only_outputs = self.site.kept_rows(batch) is not None
        attended = self.site.ops.attend(qkv, self.attention, self.kv, batch, only_outputs=only_outputs)
        if only_outputs and batch.row_sums is not None:  # No result shows that a dropped row's K or V overflowed.
            batch.row_sums.add_(self.site.group.sum(qkv[:, 0].float()))
        if self.value_dim:
            attended = attended.unflatten(1, (self.attention.heads, -1))[:, :, : self.value_dim].contiguous().flatten(1)
        if self.softplus_gate:
            gates = F.softplus(self.site.linear(x, self.softplus_gate, batch.adapters, norm=norm))
            attended.unflatten(1, (gates.shape[1], -1)).mul_(gates[:, :, None])
        return self.site.add_mixed(x, attended, self.out, batch)


def _spread(view: View, kv_heads: int) -> Spread:
    """Finds the heads of a layer with a window. They fill one pair of slabs, for K and V, after another."""
    data = view.arrays[0]
    slabs, pages, slab_heads, _, _ = data.shape
    pages_per_block = view.store.pages_per_block
    heads = np.arange(kv_heads) + view.firsts[0]
    page, pair, head_in_slab = np.unravel_index(heads, (pages_per_block, slabs // 2, slab_heads))
    heads_in_pair = 2 * pages * slab_heads
    places = np.stack([page, pair * heads_in_pair + head_in_slab], 1)
    return Spread(torch.tensor(places, dtype=torch.int32, device=data.device), pages_per_block)


def load_attention(
    spec: AttentionSpec,
    reader: Reader[Packed],
    site: Site[Packed],
    *,
    rotation: Rotation | None,
    balanced: bool,  # An int8 cache wants K's channels evened out.
) -> AttentionPart[Packed]:
    norm = reader.norm(spec.norm)
    qkv = replace(reader, matrices=with_head_blocks(reader.matrices, spec)).split_outputs(spec.qkv)
    attention = Attention(
        heads=spec.heads // site.group.size,
        kv_heads=spec.kv_heads_per_rank(site.group.size),
        dim=spec.dim,
        scale=spec.scale,
        rotation=rotation,
        window=spec.window,
        q_norm=reader.norm(spec.q_norm) if spec.q_norm else None,
        k_norm=reader.norm(spec.k_norm) if spec.k_norm else None,
        gated=spec.gates is not None,
        causal=spec.causal,
        norms_values=spec.norms_values,
        sinks=reader.exact(spec.sinks, (spec.heads,), (site.group.share(spec.heads),)) if spec.sinks else None,
        borrows=spec.borrows is not None,
    )
    if spec.gates == "beside_q":
        qkv = _with_gates_last(qkv, attention)
    if spec.value_dim:
        qkv = _with_values_padded(qkv, attention, spec.value_dim)
    whole_qk_norm = load_whole_qk_norm(spec, reader)
    if balanced and whole_qk_norm:
        whole_qk_norm = balance_whole_norm(whole_qk_norm, attention)
    elif balanced:
        qkv, attention = balance(qkv, norm, attention)
    out = reader.pack(reader.split_inputs(spec.out))
    return AttentionPart(
        site=site,
        norm=norm,
        qkv=reader.pack(qkv),
        attention=attention,
        out=out,
        whole_qk_norm=whole_qk_norm,
        value_dim=spec.value_dim,
        softplus_gate=reader.unquantized.pack(reader.split_outputs(spec.softplus_gate)) if spec.softplus_gate else None,
    )


def _with_gates_last(qkv: Linear[Weight], attention: Attention) -> Linear[Weight]:
    """Reorders the outputs, in which each head of Q is followed by its gates, to Q, K, V and then the gates."""
    rows = torch.arange(sum(weight.outputs for weight in qkv.weights), device=qkv.weight.codes.device)
    stored = 2 * attention.heads * attention.dim
    queries, gates = rows[:stored].view(attention.heads, 2, attention.dim).unbind(1)
    order = torch.cat([queries.flatten(), rows[stored:], gates.flatten()])
    return with_outputs(qkv, order)


def _with_values_padded(qkv: Linear[Weight], attention: Attention, value_dim: int) -> Linear[Weight]:
    """Repeats the last channel of each head of V until that is as wide as a key. The part drops their results."""
    first_value = (attention.heads + attention.kv_heads) * attention.dim
    channels = torch.arange(attention.dim).clamp(max=value_dim - 1)
    values = first_value + value_dim * torch.arange(attention.kv_heads)[:, None] + channels
    order = torch.cat([torch.arange(first_value), values.flatten()])
    return with_outputs(qkv, order.to(qkv.weight.codes.device))


def make_rotation(rope: RopeSpec, context: int, device: torch.device) -> Rotation:
    """Builds RoPE's table.

    LongRoPE goes by the context that is served and not by a sequence's length, since stored K cannot be rotated again.
    """
    beyond_original = context > rope.original_positions
    frequencies = rope.frequencies
    if rope.long_frequencies and beyond_original:
        frequencies = rope.long_frequencies
    positions = torch.arange(context, device=device)
    angles = positions[:, None] * torch.tensor(frequencies, device=device)
    table = torch.cat([angles.cos(), angles.sin()], 1).mul_(rope.amplitude)
    if rope.query_growth and beyond_original:
        return Rotation(table, query_scales=1 + rope.query_growth * (positions // rope.original_positions).log1p())
    return Rotation(table)
