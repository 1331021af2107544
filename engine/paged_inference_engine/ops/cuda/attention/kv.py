"""Prepares the heads that the QKV product gives, with QK-norm and RoPE, and stores K and V in the paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import records
from ..launch import await_inputs

LARGEST_KV = tl.constexpr(records.LARGEST_KV)
ROW_VALUES = 2048  # A kernel that passes over a row's query heads gives each program this many values.


class Heads(NamedTuple):
    """An attention kernel is compiled for these facts about a layer."""

    QUERIES: tl.constexpr
    KV: tl.constexpr
    DIM: tl.constexpr
    PADDED_DIM: tl.constexpr  # A tile's sides must be powers of two, so DIM is rounded up to one.
    ROPE_DIM: tl.constexpr  # RoPE rotates this many leading channels.
    WINDOW: tl.constexpr
    FIRST_SEEN: tl.constexpr
    SCALE: tl.constexpr
    GATED: tl.constexpr
    CAUSAL: tl.constexpr
    NORMS_VALUES: tl.constexpr
    IN_ROW: tl.constexpr  # A row of the QKV product has this many heads, gates included.


class HeadPrep(NamedTuple):
    """Says how a Q or K head is normed, rotated and scaled before it is used. Each tensor may be absent."""

    gain: Tensor | None
    eps: float
    rope: Tensor | None
    position_scales: Tensor | None
    shifts: Tensor | None = None  # These are `Batch.rope_shifts`.


class Cache(NamedTuple):
    """The KV cache is addressed as rows of DIM values. K is in the order (block, KV head, token)."""

    data: Tensor
    scales: Tensor | None
    values_at: int  # A token's V lies this many rows after its K.
    block_tables: Tensor
    table_stride: int
    places: Tensor | None  # This and ENTRY_PAGES are the two fields of a `Spread`.
    ENTRY_PAGES: tl.constexpr
    PAGE_HEADS: tl.constexpr
    BLOCK_SIZE: tl.constexpr


def heads_per_program(heads: Heads) -> int:
    """Returns how many of a row's query heads one program takes, in a kernel that passes over them all."""
    return min(ROW_VALUES // heads.PADDED_DIM.value, triton.next_power_of_2(heads.QUERIES.value))


@triton.jit
def block_table(cache, slot):
    return cache.block_tables + slot.to(tl.int64) * cache.table_stride


@triton.jit
def head_place(cache, blocks, kv_head, heads):
    """Returns a pointer to the list of a KV head's pages, and which head it is in page 0."""
    if cache.places is None:
        return blocks, kv_head
    else:
        place = cache.places + 2 * tl.minimum(kv_head, heads.KV - 1)
        return blocks + tl.load(place), tl.load(place + 1)


@triton.jit
def cache_row(cache, place, position):
    """Returns the row of the cache that holds K for a position. The `place` is from `head_place`."""
    pages, head = place
    page = tl.load(pages + position // cache.BLOCK_SIZE * cache.ENTRY_PAGES)
    return (page * cache.PAGE_HEADS + head) * cache.BLOCK_SIZE + position % cache.BLOCK_SIZE


@triton.jit
def unpadded(live, heads):
    """Narrows a mask of [n, 1] heads to their real channels."""
    if heads.DIM < heads.PADDED_DIM:
        live = live & (tl.arange(0, heads.PADDED_DIM)[None, :] < heads.DIM)
    return live


@triton.jit
def rope_positions(prep, rows, positions):
    """Returns the positions by which `load_heads` rotates these rows of the batch."""
    if prep.shifts is not None:
        # The blank step that sets a graph up has only position 0, but meets the shifts of the real step after it.
        positions = tl.maximum(positions + tl.load(prep.shifts + rows), 0)
    return positions


@triton.jit
def load_heads(starts, live, positions, prep, heads):
    """Reads the heads at [n, 1] pointers, applies a `HeadPrep` to them, and returns float32 [n, PADDED_DIM]."""
    HALF: tl.constexpr = heads.ROPE_DIM // 2
    channel = tl.arange(0, heads.PADDED_DIM)[None, :]
    partner_channel = (channel + HALF) % heads.ROPE_DIM  # RoPE rotates each channel together with its partner.
    x = tl.load(starts + channel, unpadded(live, heads), 0.0).to(tl.float32)
    partner = tl.load(starts + partner_channel, live, 0.0).to(tl.float32)
    if prep.gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / heads.DIM + prep.eps)
        x = x * scale * tl.load(prep.gain + channel % heads.DIM)
        partner = partner * scale * tl.load(prep.gain + partner_channel)
    if prep.rope is not None:
        cosines = prep.rope + positions * heads.ROPE_DIM + channel % HALF
        rotated = x * tl.load(cosines) + tl.where(channel < HALF, -partner, partner) * tl.load(cosines + HALF)
        x = tl.where(channel < heads.ROPE_DIM, rotated, x) if heads.ROPE_DIM < heads.PADDED_DIM else rotated
    if prep.position_scales is not None:
        x *= tl.load(prep.position_scales + positions)
    return x


@triton.jit
def gated(result, query_starts, live, heads):
    """Multiplies the results of the query heads at [n, 1] pointers by their output gates, if they have any."""
    if heads.GATED:
        gates = query_starts + (heads.QUERIES + 2 * heads.KV) * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
        result *= tl.sigmoid(tl.load(gates, unpadded(live, heads), 0.0).to(tl.float32))
    return result


@triton.jit
def store_heads(qkv_row, row, kv_head, live, position, k_prep, cache, blocks, heads):
    """Stores one token's K and V for the [n, 1] heads `kv_head`.

    It returns whether any of their values was NaN or out of range. The cache gets 0 for such a value, so the caller
    must put a NaN in the token's result, or it would be wrong without a sign.
    """
    rows = cache_row(cache, head_place(cache, blocks, kv_head, heads), position).to(tl.int64)
    keys = qkv_row + (heads.QUERIES + kv_head) * heads.DIM
    values = keys + heads.KV * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
    key = load_heads(keys, live, rope_positions(k_prep, row, position), k_prep, heads)
    value = tl.load(values, unpadded(live, heads), 0.0).to(tl.float32)
    if heads.NORMS_VALUES:
        value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / heads.DIM + k_prep.eps)
    _store_rows(key, live, cache, rows, heads)
    _store_rows(value, live, cache, rows + cache.values_at, heads)
    return _any_out_of_range(key, live) | _any_out_of_range(value, live)


@triton.jit
def _any_out_of_range(x, live):
    return tl.max((live & ~_is_in_range(x)).to(tl.int32)) > 0


@triton.jit
def _is_in_range(x):
    """Says which values the cache can hold. NaN is not one of them."""
    return tl.abs(x) <= LARGEST_KV


@triton.jit
def _store_rows(x, live, cache, rows, heads):
    """Writes heads to rows of the cache, and quantizes them if it is int8. NaN and values out of range become 0."""
    x = tl.where(_is_in_range(x), x, 0.0)
    if cache.scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, 1e-6).to(tl.float16)
        tl.store(cache.scales + rows, scale, live)
        x = tl.clamp(tl.floor(x / scale.to(tl.float32) + 0.5), -127.0, 127.0)
    tl.store(cache.data + rows * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :], x, unpadded(live, heads))


@triton.jit
def store(qkv, slots, positions, k_prep, cache, heads, PADDED_KV: tl.constexpr, OVERLAP: tl.constexpr):
    """Stores the batch's K and V in the cache. Each program takes one row.

    If the cache cannot hold one of a row's values, its Q gets a NaN in place, which attention carries to its result.
    """
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.arange(0, PADDED_KV)[:, None]
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    await_inputs(OVERLAP)
    if slot >= 0:
        qkv_row = qkv + row * heads.IN_ROW * heads.DIM
        overflowed = store_heads(
            qkv_row=qkv_row, row=row, kv_head=kv_head, live=kv_head < heads.KV, position=position,
            k_prep=k_prep, cache=cache, blocks=block_table(cache, slot), heads=heads,
        )  # fmt: skip
        tl.store(qkv_row, float("nan"), overflowed)


@triton.jit
def prepare_queries(qkv, positions, places, cudnn_queries, q_prep, heads, HEADS: tl.constexpr, OVERLAP: tl.constexpr):
    """Norms and rotates the queries. Each program takes HEADS heads of one row.

    A row that has one of the `places` is written there in `cudnn_queries`. Any other is changed where it is.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    starts = qkv + (row * heads.IN_ROW + head) * heads.DIM
    live = head < heads.QUERIES
    position = rope_positions(q_prep, row, tl.load(positions + row))
    targets = starts
    if places is not None:
        place = tl.load(places + row).to(tl.int64)
        if place >= 0:
            targets = cudnn_queries + (place * heads.QUERIES + head) * heads.DIM
    await_inputs(OVERLAP)
    prepared = load_heads(starts, live, position, q_prep, heads)
    tl.debug_barrier()  # Another thread reads each channel as its partner, and must do so before it is overwritten.
    tl.store(targets + tl.arange(0, heads.PADDED_DIM)[None, :], prepared, unpadded(live, heads))
