"""Heads on their way from the QKV product: QK-norm, RoPE, and the store into the paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import records
from ..launch import await_inputs

LARGEST_KV = tl.constexpr(records.LARGEST_KV)
ROW_VALUES = 2048  # for each program of a kernel that passes over a row's query heads


class Heads(NamedTuple):
    """What an attention kernel is compiled for."""

    QUERIES: tl.constexpr
    KV: tl.constexpr
    DIM: tl.constexpr
    PADDED_DIM: tl.constexpr  # the next power of two, which a tile's sides must be
    TURNED: tl.constexpr  # channels that RoPE turns
    WINDOW: tl.constexpr
    SCALE: tl.constexpr
    GATED: tl.constexpr
    CAUSAL: tl.constexpr
    NORMS_VALUES: tl.constexpr
    IN_ROW: tl.constexpr  # heads in a row of the QKV product, gates included


class HeadPrep(NamedTuple):
    """What happens to a Q or K head before it is used. Each tensor may be absent."""

    gain: Tensor | None
    eps: float
    rope: Tensor | None
    position_scales: Tensor | None


class Cache(NamedTuple):
    """Addressed as rows of DIM values: K of (block, kv head, token), and V `values_at` rows further on."""

    data: Tensor
    scales: Tensor | None
    values_at: int
    block_tables: Tensor
    table_stride: int
    places: Tensor | None  # with ENTRY_PAGES, a `Spread`
    ENTRY_PAGES: tl.constexpr
    PAGE_HEADS: tl.constexpr
    BLOCK_SIZE: tl.constexpr


def heads_together(heads: Heads) -> int:
    return min(ROW_VALUES // heads.PADDED_DIM.value, triton.next_power_of_2(heads.QUERIES.value))


@triton.jit
def block_table(cache, slot):
    return cache.block_tables + slot.to(tl.int64) * cache.table_stride


@triton.jit
def head_place(cache, blocks, kv_head, heads):
    """Where its pages are listed, and which head it is in page 0."""
    if cache.places is None:
        return blocks, kv_head
    else:
        place = cache.places + 2 * tl.minimum(kv_head, heads.KV - 1)
        return blocks + tl.load(place), tl.load(place + 1)


@triton.jit
def cache_row(cache, place, position):
    pages, head = place
    page = tl.load(pages + position // cache.BLOCK_SIZE * cache.ENTRY_PAGES)
    return (page * cache.PAGE_HEADS + head) * cache.BLOCK_SIZE + position % cache.BLOCK_SIZE


@triton.jit
def unpadded(live, heads):
    """Narrow a mask of [n, 1] heads to their real channels."""
    if heads.DIM < heads.PADDED_DIM:
        live = live & (tl.arange(0, heads.PADDED_DIM)[None, :] < heads.DIM)
    return live


@triton.jit
def load_heads(starts, live, positions, turn, heads):
    """Read [n, 1] pointers to heads as float32 [n, PADDED_DIM], normed and rotated."""
    HALF: tl.constexpr = heads.TURNED // 2
    channel = tl.arange(0, heads.PADDED_DIM)[None, :]
    partner = (channel + HALF) % heads.TURNED
    x = tl.load(starts + channel, unpadded(live, heads), 0.0).to(tl.float32)
    y = tl.load(starts + partner, live, 0.0).to(tl.float32)
    if turn.gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / heads.DIM + turn.eps)
        x, y = x * scale * tl.load(turn.gain + channel % heads.DIM), y * scale * tl.load(turn.gain + partner)
    if turn.rope is not None:
        cosines = turn.rope + positions * heads.TURNED + channel % HALF
        turned = x * tl.load(cosines) + tl.where(channel < HALF, -y, y) * tl.load(cosines + HALF)
        x = tl.where(channel < heads.TURNED, turned, x) if heads.TURNED < heads.PADDED_DIM else turned
    if turn.position_scales is not None:
        x *= tl.load(turn.position_scales + positions)
    return x


@triton.jit
def gated(result, query_starts, live, heads):
    """The results of the [n, 1] query heads at those pointers, times their gates if they have any."""
    if heads.GATED:
        gates = query_starts + (heads.QUERIES + 2 * heads.KV) * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
        result *= tl.sigmoid(tl.load(gates, unpadded(live, heads), 0.0).to(tl.float32))
    return result


@triton.jit
def store_heads(qkv_row, kv_head, live, position, turn, cache, blocks, heads):
    """Store one token's K and V for the [n, 1] heads `kv_head`."""
    rows = cache_row(cache, head_place(cache, blocks, kv_head, heads), position).to(tl.int64)
    keys = qkv_row + (heads.QUERIES + kv_head) * heads.DIM
    values = keys + heads.KV * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
    key = load_heads(keys, live, position, turn, heads)
    value = tl.load(values, unpadded(live, heads), 0.0).to(tl.float32)
    if heads.NORMS_VALUES:
        value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / heads.DIM + turn.eps)
    _put(key, live, cache, rows, heads)
    _put(value, live, cache, rows + cache.values_at, heads)


@triton.jit
def _put(x, live, cache, rows, heads):
    x = tl.where(tl.abs(x) <= LARGEST_KV, x, 0.0)
    if cache.scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, 1e-6).to(tl.float16)
        tl.store(cache.scales + rows, scale, live)
        x = tl.clamp(tl.floor(x / scale.to(tl.float32) + 0.5), -127.0, 127.0)
    tl.store(cache.data + rows * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :], x, unpadded(live, heads))


@triton.jit
def store(qkv, slots, positions, k_prep, cache, heads, PADDED_KV: tl.constexpr, OVERLAP: tl.constexpr):
    """One program for each row of the batch."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_KV)[:, None]
    slot, position = tl.load(slots + row), tl.load(positions + row)
    await_inputs(OVERLAP)
    if slot >= 0:
        qkv_row = qkv + row * heads.IN_ROW * heads.DIM
        store_heads(qkv_row, kv_head, kv_head < heads.KV, position, k_prep, cache, block_table(cache, slot), heads)


@triton.jit
def prepare_queries(qkv, positions, places, apart, q_prep, heads, HEADS: tl.constexpr, OVERLAP: tl.constexpr):
    """In place, but for rows that have `places` among those `apart`. A program has so many heads of one row."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    starts, live = qkv + (row * heads.IN_ROW + head) * heads.DIM, head < heads.QUERIES
    position, targets = tl.load(positions + row), starts
    if places is not None:
        place = tl.load(places + row).to(tl.int64)
        if place >= 0:
            targets = apart + (place * heads.QUERIES + head) * heads.DIM
    await_inputs(OVERLAP)
    turned = load_heads(starts, live, position, q_prep, heads)
    tl.debug_barrier()  # a channel's partner is another thread's
    tl.store(targets + tl.arange(0, heads.PADDED_DIM)[None, :], turned, unpadded(live, heads))
