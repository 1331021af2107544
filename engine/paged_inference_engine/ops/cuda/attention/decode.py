"""Attention for decodes. A tile is one token times the query heads that share one KV head.

A context that is long for its batch is split among several programs, whose results `merge` joins. That fills the GPU
for one stream, and keeps one long context from holding up many short ones. Rows come longest first.
"""

import triton
import triton.language as tl

from ..launch import await_inputs
from .kv import block_table, gated, load_heads, store_heads, unpadded
from .loop import PART_TAIL, accumulate, empty_softmax, first_seen, join_sinks, store_part
from .shared import join_parts, shared_positions

SPLIT_ROWS = tl.constexpr(64)  # only these first rows can be split
MOST_SPLITS = tl.constexpr(16)


@triton.jit
def _lengths(slots, positions, prefixes, row, rows, heads, KEYS: tl.constexpr):
    """In tiles of keys."""
    lengths = tl.where(tl.load(slots + row, row < rows, -1) < 0, 0, tl.load(positions + row, row < rows, 0) + 1)
    if prefixes is not None:
        lengths -= shared_positions(prefixes, row, row < rows)
    return ((tl.minimum(lengths, heads.WINDOW) if heads.WINDOW else lengths) + KEYS - 1) // KEYS


@triton.jit
def _splits(slots, positions, prefixes, rows, heads, KEYS: tl.constexpr, PIECES: tl.constexpr):
    """For each of the first rows, its share of PIECES by length. They come to at most PIECES more than one each."""
    total = tl.zeros([256], tl.int32)
    for first in range(0, rows, 256):
        total += _lengths(slots, positions, prefixes, first + tl.arange(0, 256), rows, heads, KEYS)
    fair = tl.maximum(tl.cdiv(tl.sum(total), PIECES), 1)
    lengths = _lengths(slots, positions, prefixes, tl.arange(0, SPLIT_ROWS), rows, heads, KEYS)
    return tl.minimum(tl.maximum((lengths + fair * 2 // 3) // fair, 1), MOST_SPLITS)


@triton.jit
def _part(parts, row, q_head, split, heads):
    return parts + ((row * heads.QUERIES + q_head) * MOST_SPLITS + split) * (heads.PADDED_DIM + PART_TAIL)


@triton.jit(do_not_specialize=["rows"])
def decode(
    qkv, out, parts, slots, positions, prefixes, rows, sinks, q_prep, k_prep, cache, heads, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, PIECES: tl.constexpr, TRIM: tl.constexpr, STORE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With STORE, the program whose part of the context ends in the new token first stores that token's K and V."""
    GROUP: tl.constexpr = heads.QUERIES // heads.KV
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    each = _splits(slots, positions, prefixes, rows, heads, KEYS, PIECES)
    before = tl.cumsum(each, 0) <= piece
    row, split = tl.sum(before.to(tl.int32)), piece - tl.sum(tl.where(before, each, 0))
    splits = tl.max(tl.where(tl.arange(0, SPLIT_ROWS) == row, each, 1))
    if row == SPLIT_ROWS:
        row += split
        split = 0
    slot, position = tl.load(slots + row, row < rows, -1), tl.load(positions + row, row < rows, 0)
    await_inputs(OVERLAP)
    if slot < 0:
        return
    blocks = block_table(cache, slot)
    start = first_seen(position, heads, KEYS) if prefixes is None else shared_positions(prefixes, row, row < rows)
    share = tl.cdiv(position + 1 - start, splits * KEYS) * KEYS
    start += split * share
    stop = tl.minimum(start + share, position + 1)

    qkv += row * heads.IN_ROW * heads.DIM
    place, channel = tl.arange(0, QUERIES)[:, None], tl.arange(0, heads.PADDED_DIM)[None, :]
    q_head, live = kv_head * GROUP + place, place < GROUP
    query = load_heads(qkv + q_head * heads.DIM, live, position, q_prep, heads).to(qkv.dtype.element_ty)
    if STORE:
        mine = tl.zeros([1, 1], tl.int32) + kv_head
        ends_here = (mine >= 0) & (start <= position) & (position < stop)
        store_heads(qkv, mine, ends_here, position, k_prep, cache, blocks, heads)
        tl.debug_barrier()
    softmax = accumulate(
        empty_softmax(QUERIES, heads), query, positions=position, start=start, stop=stop, kv_head=kv_head,
        cache=cache, blocks=blocks, descriptor=None, heads=heads, KEYS=KEYS, MASKED=True, TRIM=TRIM,
    )  # fmt: skip
    if prefixes is not None:
        softmax = join_parts(softmax, prefixes, row, 0, split, splits, q_head, live, heads)
    if sinks is not None:
        softmax = join_sinks(softmax, sinks, q_head, live & (split == 0))
    weighted, top, total = softmax
    total = tl.maximum(total, 1e-30)  # a split may be empty
    result = gated(weighted * (1 / total)[:, None], qkv + q_head * heads.DIM, live, heads)
    if splits == 1:
        tl.store(out + (row * heads.QUERIES + q_head) * heads.DIM + channel, result, unpadded(live, heads))
    else:
        store_part(_part(parts, row, q_head, split, heads), result, top, total, live, heads)


@triton.jit(do_not_specialize=["rows"])
def merge(
    parts, out, slots, positions, prefixes, rows, heads,
    KEYS: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    q_head, row = tl.program_id(0), tl.program_id(1)
    split, channel = tl.arange(0, MOST_SPLITS), tl.arange(0, heads.PADDED_DIM)
    each = _splits(slots, positions, prefixes, rows, heads, KEYS, PIECES)
    splits = tl.max(tl.where(tl.arange(0, SPLIT_ROWS) == row, each, 1))
    await_inputs(OVERLAP)
    if splits > 1:
        part = _part(parts, row, q_head, split, heads)
        logs = tl.load(part + heads.PADDED_DIM, split < splits, -float("inf"))
        results = tl.load(part[:, None] + channel[None, :], split[:, None] < splits, 0.0)
        weights = tl.exp2(logs - tl.max(logs))
        merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (row * heads.QUERIES + q_head) * heads.DIM + channel, merged, channel < heads.DIM)
