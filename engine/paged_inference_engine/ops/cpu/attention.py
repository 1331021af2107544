"""Paged attention: gather each sequence's blocks through its table, and attend for many sequences in one call."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import KV, LARGEST_KV, Attention, Batch, Rotation, Spread
from .linear import normalize

GATHERED = 2**13  # positions to copy for one call; sequences that share a prefix could add up to far more than the pool


def tile_rows(attention: Attention) -> int:
    """Here it only bounds the size of the mask."""
    return 512


def attend(qkv: Tensor, attention: Attention, kv: KV, batch: Batch, *, only_outputs: bool = False) -> Tensor:
    if not attention.causal:
        return _attend_within_chunks(qkv, attention, batch)
    heads, kv_heads, dim = attention.heads, attention.kv_heads, attention.dim
    dtype = kv.data.dtype if kv.scales is None else qkv.dtype  # to attend in
    step = _step(batch, kv.data.shape[3], dtype, attention.rotation, attention.window)
    places = _places(batch, step, kv.data.shape, kv.spread)
    given = 0 if attention.borrows else kv_heads
    rows = qkv.view(len(qkv), -1, dim)[: step.rows, : heads + 2 * given]
    qk = rows[:, : heads + given]
    if attention.q_norm:
        rows[:, :heads] = normalize(qk[:, :heads], attention.q_norm)
    if attention.k_norm:
        qk[:, heads:] = normalize(qk[:, heads:], attention.k_norm)
        if attention.norms_values:
            rows[:, heads + given :] = F.rms_norm(rows[:, heads + given :].float(), [dim], eps=attention.k_norm.eps)
    if step.turn:
        cos, sin = step.turn
        turned = qk if cos.shape[2] == dim else qk[:, :, : cos.shape[2]]
        swapped = turned.roll(cos.shape[2] // 2, 2)
        turned.mul_(cos).addcmul_(swapped, sin)
    if step.query_scales is not None:
        rows[:, :heads].mul_(step.query_scales)
    q, new = rows.to(dtype).split_with_sizes((heads, 2 * given), 1)
    if given:
        _store(new, kv, places.stored)

    results = []
    for group, seen_heads in zip(step.groups, places.seen, strict=True):
        sequences, _, count, length = group.mask.shape
        seen = kv.data.flatten(0, 2).index_select(0, seen_heads)
        if kv.scales is not None:
            seen = (seen * kv.scales.flatten(0, 2).index_select(0, seen_heads)[..., None].float()).to(dtype)
        keys, values = seen.view(2, sequences, kv_heads, length, dim).unbind()
        if attention.sinks is not None:
            result = _attend_with_sinks(q[group.rows], keys, values, group.mask, attention.scale, attention.sinks)
        elif count == 1:  # the heads that share K and V pose as rows, which reads them once
            queries = q[group.rows].view(sequences, kv_heads, -1, dim)
            result = F.scaled_dot_product_attention(queries, keys, values, group.mask, scale=attention.scale)
        else:
            queries = q[None, group.rows].transpose(1, 2)
            result = F.scaled_dot_product_attention(
                queries, keys, values, group.mask, scale=attention.scale, enable_gqa=True
            ).transpose(1, 2)
        results.append(result.reshape(-1, heads * dim))
    if step.rows < qkv.shape[0]:
        results.append(q.new_zeros(len(qkv) - step.rows, heads * dim))
    attended = torch.cat(results) if len(results) > 1 else results[0]
    return attended * qkv[:, -heads * dim :].sigmoid() if attention.gated else attended


def _store(new: Tensor, kv: KV, places: Tensor) -> None:
    new = new.where(new.abs() < LARGEST_KV, 0).flatten(0, 1)
    if kv.scales is not None:
        scales = (new.abs().amax(1).float() / 127).clamp_(min=1e-6).half()
        kv.scales.view(-1).index_copy_(0, places, scales)
        new = (new.float() / scales[..., None]).round_().clamp_(-127, 127).to(torch.int8)
    kv.data.view(-1, new.shape[1]).index_copy_(0, places, new)


def _attend_with_sinks(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, sinks: Tensor) -> Tensor:
    """cuDNN's attention has no place for them."""
    sequences, kv_heads, _, dim = keys.shape
    queries = q.view(sequences, mask.shape[2], kv_heads, -1, dim)
    scores = torch.einsum("srkgd,skpd->skgrp", queries, keys).float().mul_(scale).add_(mask[:, None])
    totals = torch.logaddexp(scores.logsumexp(4, keepdim=True), sinks.view(kv_heads, -1, 1, 1))
    return torch.einsum("skgrp,skpd->srkgd", scores.sub_(totals).exp_().to(values.dtype), values)


def _attend_within_chunks(qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
    """An encoder's rows need nothing from the cache. Its heads are plain: no rotation, norms, groups or gates."""
    queries, keys, values = qkv.view(1, len(qkv), 3, attention.heads, attention.dim).permute(2, 0, 3, 1, 4)
    attended = qkv.new_zeros(len(qkv), attention.heads, attention.dim)
    for first, count in batch.chunks.tolist():
        if count:
            own = slice(first, first + count)
            result = F.scaled_dot_product_attention(
                queries[:, :, own], keys[:, :, own], values[:, :, own], scale=attention.scale
            )
            attended[own] = result[0].transpose(0, 1)
    return attended.flatten(1)


@dataclass(frozen=True, slots=True)
class _Group:
    """Rows that attend in one call: decodes of similar length, or one tile."""

    rows: slice
    slots: Tensor  # [sequence, 1]
    blocks: Tensor  # [1, block]: their numbers in a sequence
    mask: Tensor  # [sequence, 1, row, position]


@dataclass(frozen=True, slots=True, eq=False)
class _Step:
    """What layers with the same window share."""

    rows: int  # without padding
    slots: Tensor
    positions: Tensor
    turn: tuple[Tensor, Tensor] | None  # RoPE's factors for a head and for that head with its halves swapped
    query_scales: Tensor | None
    groups: list[_Group]


@dataclass(frozen=True, slots=True)
class _Places:
    """In a layer's cache. Those without a window share them."""

    stored: Tensor  # of each row's K heads, then V heads: indexes (K or V, block, kv head, token)
    seen: list[Tensor]  # by each group: indexes (K or V, block, kv head), as [K or V, sequence, kv head, block]


@lru_cache(maxsize=2)  # so that a layer with a window does not evict what those around it share
def _places(batch: Batch, step: _Step, cache_shape: torch.Size, spread: Spread | None) -> _Places:
    _, total, page_heads, size, _ = cache_shape
    in_entry, in_first_page = spread.places.long().unbind(1) if spread else (0, torch.arange(page_heads))
    first_heads = torch.arange(2)[:, None] * total * page_heads + in_first_page  # [K or V, kv head]

    def heads_of(slots: Tensor, blocks: Tensor) -> Tensor:
        """With two more dimensions: K or V, and kv head."""
        tables, columns = (batch.window_pages, blocks * spread.pages) if spread else (batch.blocks, blocks)
        return tables[slots[..., None, None], columns[..., None, None] + in_entry] * page_heads + first_heads

    heads = heads_of(step.slots, step.positions // size).flatten(1)
    return _Places(
        stored=(heads * size + (step.positions % size)[:, None]).flatten(),
        seen=[heads_of(group.slots, group.blocks).permute(2, 0, 3, 1).flatten() for group in step.groups],
    )


@lru_cache(maxsize=2)  # with and without a window
def _step(batch: Batch, size: int, dtype: torch.dtype, rotation: Rotation | None, window: int) -> _Step:
    """`size` is a block's."""
    rows = int((batch.slots >= 0).sum())
    slots, positions = batch.slots[:rows].long(), batch.positions[:rows].long()
    turn = query_scales = None
    if rotation:
        cos, sin = rotation.table[positions, None].chunk(2, 2)
        turn = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
        if rotation.query_scales is not None:
            query_scales = rotation.query_scales[positions, None, None]

    def group(first: int, sequences: int, count: int) -> _Group:
        span = slice(first, first + sequences * count)
        at = positions[span].view(sequences, 1, count, 1)
        start = max(0, int(at.min()) + 1 - window) // size if window else 0
        stop = int(at.max()) // size + 1
        behind = at - torch.arange(start * size, stop * size)
        seen = (behind >= 0) & (behind < window) if window else behind >= 0
        mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
        return _Group(rows=span, slots=slots[span][::count, None], blocks=torch.arange(start, stop)[None], mask=mask)

    groups, first = [], 0
    lengths = positions[: int((batch.decodes >= 0).sum())].tolist()
    for row in range(1, len(lengths) + 1):  # a group is padded to its longest, so much shorter ones start another
        full = (row - first) * lengths[first] > GATHERED
        if row == len(lengths) or full or 2 * lengths[row] + 128 < lengths[first]:
            groups.append(group(first, row - first, 1))
            first = row
    groups += [group(first, 1, count) for first, count in sorted(batch.tiles.tolist()) if count]
    return _Step(rows=rows, slots=slots, positions=positions, turn=turn, query_scales=query_scales, groups=groups)
