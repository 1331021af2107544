"""Paged attention: gather each sequence's blocks through its table, and attend for many sequences in one call."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import KV, Attention, Batch
from .linear import normalize

GATHERED = 2**13  # positions to copy for one call; sequences that share a prefix could add up to far more than the pool


def tile_rows(attention: Attention) -> int:
    """The most rows in one of `Batch.tiles`. Here it only bounds the size of the mask."""
    return 512


def attend(qkv: Tensor, attention: Attention, kv: KV, batch: Batch) -> Tensor:
    """Norm and rotate Q and K, store K and V, then attend causally. [rows, Q K V] gives [rows, heads * dim].

    It may overwrite `qkv`. Padding rows store nothing, and their results mean nothing.
    """
    heads, kv_heads, dim = attention.heads, attention.kv_heads, attention.dim
    dtype = kv.data.dtype if kv.scales is None else qkv.dtype  # to attend in
    step = _step(batch, kv.data.shape, dtype, attention.rope, attention.window)
    rows = qkv.view(-1, heads + 2 * kv_heads, dim)[: step.rows]
    qk = rows[:, : heads + kv_heads]
    if attention.q_norm and attention.k_norm:
        qk.copy_(torch.cat([normalize(qk[:, :heads], attention.q_norm), normalize(qk[:, heads:], attention.k_norm)], 1))
    if step.turn:
        (cos, sin), swapped = step.turn, qk.roll(dim // 2, 2)
        qk.mul_(cos).addcmul_(swapped, sin)
    q, new = rows.to(dtype).split_with_sizes((heads, 2 * kv_heads), 1)
    new = new.nan_to_num(0, 0, 0).flatten(0, 1)
    if kv.scales is not None:
        scales = (new.abs().amax(1).float() / 127).clamp_(min=1e-6).half()
        kv.scales.view(-1).index_copy_(0, step.places, scales)
        new = (new.float() / scales[..., None]).round_().clamp_(-127, 127).to(torch.int8)
    kv.data.view(-1, dim).index_copy_(0, step.places, new)

    results = []
    for group in step.groups:
        sequences, _, count, length = group.mask.shape
        seen = kv.data.flatten(0, 2).index_select(0, group.pages)
        if kv.scales is not None:
            seen = (seen * kv.scales.flatten(0, 2).index_select(0, group.pages)[..., None].float()).to(dtype)
        keys, values = seen.view(2, sequences, kv_heads, length, dim).unbind()
        if count == 1:  # the heads that share K and V pose as rows, which reads them once
            queries = q[group.rows].view(sequences, kv_heads, -1, dim)
            result = F.scaled_dot_product_attention(queries, keys, values, group.mask)
        else:
            queries = q[None, group.rows].transpose(1, 2)
            result = F.scaled_dot_product_attention(queries, keys, values, group.mask, enable_gqa=True).transpose(1, 2)
        results.append(result.reshape(-1, heads * dim))
    if step.rows < qkv.shape[0]:
        results.append(q.new_zeros(len(qkv) - step.rows, heads * dim))
    return torch.cat(results) if len(results) > 1 else results[0]


@dataclass(frozen=True, slots=True)
class _Group:
    """Rows that attend in one call: decodes of similar length, or one tile."""

    rows: slice
    pages: Tensor  # indexes (K or V, block, kv head), in the order [K or V, sequence, kv head, block]
    mask: Tensor  # [sequence, 1, row, position]


@dataclass(frozen=True, slots=True)
class _Step:
    rows: int  # without padding
    turn: tuple[Tensor, Tensor] | None  # RoPE's factors for a head and for that head with its halves swapped
    places: Tensor  # of each row's K heads, then V heads: indexes (K or V, block, kv head, token)
    groups: list[_Group]


@lru_cache(maxsize=2)  # with and without a window
def _step(batch: Batch, cache_shape: torch.Size, dtype: torch.dtype, rope: Tensor | None, window: int) -> _Step:
    """The indexes that all layers share."""
    _, total, kv_heads, size, _ = cache_shape
    rows = int((batch.slots >= 0).sum())
    slots, positions = batch.slots[:rows].long(), batch.positions[:rows].long()
    first_pages = torch.arange(2)[:, None] * total * kv_heads + torch.arange(kv_heads)  # of block 0: [K or V, kv head]
    pages = batch.blocks[slots, positions // size].long()[:, None] * kv_heads + first_pages.flatten()
    turn = None
    if rope is not None:
        cos, sin = rope[positions, None].chunk(2, 2)
        turn = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)

    def group(first: int, sequences: int, count: int) -> _Group:
        span = slice(first, first + sequences * count)
        at = positions[span].view(sequences, 1, count, 1)
        start = max(0, int(at.min()) + 1 - window) // size if window else 0
        stop = int(at.max()) // size + 1
        blocks = batch.blocks[slots[span][::count], start:stop].long()
        behind = at - torch.arange(start * size, stop * size)
        seen = (behind >= 0) & (behind < window) if window else behind >= 0
        mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
        return _Group(span, (blocks[None, :, None] * kv_heads + first_pages[:, None, :, None]).flatten(), mask)

    groups, first = [], 0
    lengths = positions[: int((batch.decodes >= 0).sum())].tolist()
    for row in range(1, len(lengths) + 1):  # a group is padded to its longest, so much shorter ones start another
        full = (row - first) * lengths[first] > GATHERED
        if row == len(lengths) or full or 2 * lengths[row] + 128 < lengths[first]:
            groups.append(group(first, row - first, 1))
            first = row
    groups += [group(first, 1, count) for first, count in sorted(batch.tiles.tolist()) if count]
    return _Step(rows, turn, (pages * size + (positions % size)[:, None]).flatten(), groups)
