"""Paged attention gathers each sequence's blocks through its table, and attends for many sequences in one call."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import KV, LARGEST_KV, Attention, Batch, Rotation, Spread
from .linear import normalize

# One call copies about this many positions. Sequences that share a prefix could add up to far more than the pool.
GATHERED = 2**13


class Sight(NamedTuple):
    """Holds the fields of an `Attention` that say which positions a row sees."""

    window: int = 0
    looks_ahead: bool = False
    first_seen: int = 0


@dataclass(frozen=True, slots=True)
class _Call:
    """Describes rows that attend in one call. They are one tile, or decodes of similar length and drafts."""

    rows: slice
    slots: Tensor  # [sequence, 1]
    blocks: Tensor  # [sequence, block]. These are indexes within a sequence.
    mask: Tensor  # [sequence, 1, row, position]


@dataclass(frozen=True, slots=True, eq=False)
class _Prepared:
    """Holds what all layers with the same window share in one step."""

    rows: int  # Padding does not count.
    slots: Tensor
    positions: Tensor
    rope: tuple[Tensor, Tensor] | None  # These multiply a head, and that head with its halves swapped.
    query_scales: Tensor | None
    calls: list[_Call]


@dataclass(frozen=True, slots=True)
class _Places:
    """Holds flat indexes into a layer's cache. Layers without a window share them."""

    stored: Tensor  # Each row's K heads and then its V heads go to these (K or V, page, kv head, token).
    seen: list[Tensor]  # Each call reads these (K or V, page, kv head), as [K or V, sequence, kv head, block].


def tile_rows(attention: Attention) -> int:
    """On a CPU, the size of a tile only bounds the size of the mask."""
    return 512


def attend(qkv: Tensor, attention: Attention, kv: KV, batch: Batch, *, only_outputs: bool = False) -> Tensor:
    if not attention.causal:
        return _attend_within_chunks(qkv, attention, batch)
    heads = attention.heads
    width = heads * attention.dim
    dtype = kv.data.dtype if kv.scales is None else qkv.dtype
    step = prepare_step(batch, kv.data.shape[3], dtype, attention.rotation, _sight(attention))
    places = _places(batch, step, kv.data.shape, kv.spread)

    new_heads = 0 if attention.borrows else attention.kv_heads
    rows = qkv.view(len(qkv), -1, attention.dim)[: step.rows, : heads + 2 * new_heads]
    _norm_and_rotate(rows, attention, step, new_heads)
    queries, new_kv = rows.to(dtype).split_with_sizes((heads, 2 * new_heads), 1)
    overflowed = _store(new_kv, kv, places.stored) if new_heads else None

    results = [
        _attend_once(queries[call.rows], attention, kv, call, seen_heads).reshape(-1, width)
        for call, seen_heads in zip(step.calls, places.seen, strict=True)
    ]
    if step.rows < qkv.shape[0]:
        results.append(queries.new_zeros(len(qkv) - step.rows, width))
    attended = torch.cat(results) if len(results) > 1 else results[0]
    if overflowed is not None:
        attended[overflowed] = torch.nan
        qkv[overflowed, 0] = torch.nan
    return attended * qkv[:, -width:].sigmoid() if attention.gated else attended


def store_kv(keys_and_values: Tensor, attention: Attention, kv: KV, batch: Batch) -> None:
    dtype = kv.data.dtype if kv.scales is None else keys_and_values.dtype
    storing = replace(batch, decodes=batch.decodes[:0], tiles=batch.tiles[:0])
    step = prepare_step(storing, kv.data.shape[3], dtype, attention.rotation, _sight(attention))
    rows = keys_and_values.view(len(keys_and_values), -1, attention.dim)[: step.rows]
    _norm_and_rotate(rows, replace(attention, heads=0, q_norm=None), step, attention.kv_heads)
    _store(rows.to(dtype), kv, _places(storing, step, kv.data.shape, kv.spread).stored)


def _sight(attention: Attention) -> Sight:
    return Sight(window=attention.window, looks_ahead=attention.looks_ahead, first_seen=attention.first_seen)


def _norm_and_rotate(rows: Tensor, attention: Attention, step: _Prepared, new_heads: int) -> None:
    """Applies the heads' norms and RoPE in place. `rows` is [row, heads of Q K V, dim]."""
    heads = attention.heads
    qk = rows[:, : heads + new_heads]
    if attention.q_norm:
        rows[:, :heads] = normalize(qk[:, :heads], attention.q_norm)
    if attention.k_norm:
        qk[:, heads:] = normalize(qk[:, heads:], attention.k_norm)
        if attention.norms_values:
            values = rows[:, heads + new_heads :]
            values.copy_(F.rms_norm(values.float(), [attention.dim], eps=attention.k_norm.eps))
    if step.rope:
        cos, sin = step.rope
        rotary_dim = cos.shape[2]
        rotated = qk if rotary_dim == attention.dim else qk[:, :, :rotary_dim]
        swapped = rotated.roll(rotary_dim // 2, 2)
        rotated.mul_(cos).addcmul_(swapped, sin)
    if step.query_scales is not None:
        rows[:, :heads].mul_(step.query_scales)


def _store(new: Tensor, kv: KV, places: Tensor) -> Tensor | None:
    """Stores [row, heads of K V, dim]. Returns the rows that had a value out of range, if any had."""
    in_range = new.abs() < LARGEST_KV
    overflowed = None
    if not in_range.all():
        overflowed = (~in_range).flatten(1).any(1).nonzero()[:, 0]
        new = new.where(in_range, 0)
    new = new.flatten(0, 1)
    if kv.scales is not None:
        scales = (new.abs().amax(1).float() / 127).clamp_(min=1e-6).half()
        kv.scales.view(-1).index_copy_(0, places, scales)
        new = (new.float() / scales[..., None]).round_().clamp_(-127, 127).to(torch.int8)
    kv.data.view(-1, new.shape[1]).index_copy_(0, places, new)
    return overflowed


def _attend_once(queries: Tensor, attention: Attention, kv: KV, call: _Call, seen_heads: Tensor) -> Tensor:
    sequences, _, rows_each, length = call.mask.shape
    seen = kv.data.flatten(0, 2).index_select(0, seen_heads)
    if kv.scales is not None:
        scales = kv.scales.flatten(0, 2).index_select(0, seen_heads)
        seen = (seen * scales[..., None].float()).to(queries.dtype)
    keys, values = seen.view(2, sequences, attention.kv_heads, length, attention.dim).unbind()
    if attention.sinks is not None:
        return _attend_with_sinks(queries, keys, values, call.mask, scale=attention.scale, sinks=attention.sinks)
    if rows_each == 1:  # The heads that share K and V pose as rows, which reads those once.
        queries = queries.view(sequences, attention.kv_heads, -1, attention.dim)
        return F.scaled_dot_product_attention(queries, keys, values, call.mask, scale=attention.scale)
    queries = queries.unflatten(0, (sequences, rows_each)).transpose(1, 2)
    attended = F.scaled_dot_product_attention(queries, keys, values, call.mask, scale=attention.scale, enable_gqa=True)
    return attended.transpose(1, 2)


def _attend_with_sinks(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, *, scale: float, sinks: Tensor) -> Tensor:
    """Attends by plain products, because PyTorch's fused attention has no place for sinks."""
    sequences, kv_heads, _, dim = keys.shape
    queries = q.view(sequences, mask.shape[2], kv_heads, -1, dim)
    scores = torch.einsum("srkgd,skpd->skgrp", queries, keys).float().mul_(scale).add_(mask[:, None])
    totals = torch.logaddexp(scores.logsumexp(4, keepdim=True), sinks.view(kv_heads, -1, 1, 1))
    return torch.einsum("skgrp,skpd->srkgd", scores.sub_(totals).exp_().to(values.dtype), values)


def _attend_within_chunks(qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
    """Attends for an encoder, whose rows need no cache. Its heads have no RoPE, norms, groups or gates."""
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


@lru_cache(maxsize=2)  # A layer with a window must not evict what those around it share.
def _places(batch: Batch, step: _Prepared, cache_shape: torch.Size, spread: Spread | None) -> _Places:
    _, pages, page_heads, block_size, _ = cache_shape
    page_in_block, head_in_page = spread.places.long().unbind(1) if spread else (0, torch.arange(page_heads))
    first_heads = torch.arange(2)[:, None] * pages * page_heads + head_in_page  # [K or V, kv head]
    tables = batch.window_pages if spread else batch.blocks

    def heads_of(slots: Tensor, blocks: Tensor) -> Tensor:
        """Returns the cache's heads for these blocks, with two more dimensions: K or V, and kv head."""
        columns = blocks * spread.pages if spread else blocks
        return tables[slots[..., None, None], columns[..., None, None] + page_in_block] * page_heads + first_heads

    heads = heads_of(step.slots, step.positions // block_size).flatten(1)
    return _Places(
        stored=(heads * block_size + (step.positions % block_size)[:, None]).flatten(),
        seen=[heads_of(call.slots, call.blocks).permute(2, 0, 3, 1).flatten() for call in step.calls],
    )


@lru_cache(maxsize=2)  # There is one for the layers with a window, and one for the others.
def prepare_step(
    batch: Batch, block_size: int, dtype: torch.dtype, rotation: Rotation | None, sight: Sight
) -> _Prepared:
    window = sight.window
    rows = int((batch.slots >= 0).sum())
    slots = batch.slots[:rows].long()
    positions = batch.positions[:rows].long()
    last_seen = positions
    if sight.looks_ahead and batch.sees_until is not None:
        last_seen = positions.maximum(batch.sees_until[:rows] - 1)
    rope = query_scales = None
    if rotation:
        rope_positions = batch.rope_positions[:rows]
        cos, sin = rotation.table[rope_positions, None].chunk(2, 2)
        rope = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
        if rotation.query_scales is not None:
            query_scales = rotation.query_scales[rope_positions, None, None]

    def call(first: int, *, sequences: int, rows_each: int) -> _Call:
        own = slice(first, first + sequences * rows_each)
        at = positions[own].view(sequences, 1, rows_each, 1)
        start = max(0, int(at.min()) + 1 - window) // block_size if window else 0
        until = last_seen[own].view(sequences, 1, rows_each, 1)
        stop = int(until.max()) // block_size + 1
        keys = torch.arange(start * block_size, stop * block_size)
        seen = keys <= until
        if window:
            seen &= keys > at - window
        if sight.first_seen:
            seen &= keys >= sight.first_seen
        mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
        # Padding repeats a sequence's own blocks. Its other columns are stale, and may name a page that holds a state,
        # whose bits can read as NaN. A mask does not hide that.
        by_sequence = at.view(sequences, rows_each)
        blocks = torch.arange(start, stop).minimum(until[:, 0, -1] // block_size)
        if window:
            blocks = blocks.maximum((by_sequence[:, :1] + 1 - window) // block_size)
        return _Call(rows=own, slots=slots[own][::rows_each, None], blocks=blocks, mask=mask)

    decodes = int((batch.decodes >= 0).sum())
    groups = _decode_groups(slots[:decodes].tolist(), positions[:decodes].tolist())
    calls = [call(first, sequences=sequences, rows_each=rows_each) for first, sequences, rows_each in groups]
    calls += [call(first, sequences=1, rows_each=count) for first, count in sorted(batch.tiles.tolist()) if count]
    return _Prepared(rows=rows, slots=slots, positions=positions, rope=rope, query_scales=query_scales, calls=calls)


def _decode_groups(slots: list[int], positions: list[int]) -> list[tuple[int, int, int]]:
    """Groups neighbouring spans into calls. Each group has its first row, its number of spans, and the rows of each.

    A call is padded to its longest span, which comes first, so a much shorter one starts another call.
    """
    groups: list[tuple[int, int, int]] = []
    row = 0
    for _, own_rows in groupby(slots):
        rows = len(list(own_rows))
        first, spans, rows_each = groups[-1] if groups else (0, 0, 0)
        is_full = spans * positions[first] > GATHERED
        is_much_shorter = 2 * positions[row] + 128 < positions[first]
        if rows != rows_each or is_full or is_much_shorter:
            groups.append((row, 1, rows))
        else:
            groups[-1] = first, spans + 1, rows
        row += rows
    return groups
