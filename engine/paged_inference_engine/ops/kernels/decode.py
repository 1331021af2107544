"""Attention for decodes. A tile is one token times the query heads that share one KV head.

A context that is long for its batch is split among several programs, whose results `merge` joins. That fills the GPU
for one stream, and keeps one long context from holding up many short ones. Rows come longest first.
"""

import triton
import triton.language as tl

from .kv import load_heads, store_heads
from .launch import await_inputs
from .softmax import accumulate, empty, first_seen

SPLIT_ROWS = tl.constexpr(64)  # only these first rows can be split
MOST_SPLITS = tl.constexpr(16)


@triton.jit
def _lengths(slots, positions, row, rows, WINDOW: tl.constexpr, BN: tl.constexpr):
    """In tiles of keys."""
    lengths = tl.where(tl.load(slots + row, row < rows, -1) < 0, 0, tl.load(positions + row, row < rows, 0) + 1)
    return ((tl.minimum(lengths, WINDOW) if WINDOW else lengths) + BN - 1) // BN


@triton.jit
def _splits(slots, positions, rows, PIECES: tl.constexpr, WINDOW: tl.constexpr, BN: tl.constexpr):
    """For each of the first rows, its share of PIECES by length. They come to at most PIECES more than one each."""
    total = tl.zeros([256], tl.int32)
    for first in range(0, rows, 256):
        total += _lengths(slots, positions, first + tl.arange(0, 256), rows, WINDOW, BN)
    fair = tl.maximum(tl.cdiv(tl.sum(total), PIECES), 1)
    lengths = _lengths(slots, positions, tl.arange(0, SPLIT_ROWS), rows, WINDOW, BN)
    return tl.minimum(tl.maximum((lengths + fair * 2 // 3) // fair, 1), MOST_SPLITS)


@triton.jit
def _part(parts, row, head, split, HEADS: tl.constexpr, DIM: tl.constexpr):
    """A split's result, then the log of its weight, padded to 16 bytes."""
    return parts + ((row * HEADS + head) * MOST_SPLITS + split) * (DIM + 4)


@triton.jit(do_not_specialize=["rows", "values_at"])
def decode(
    qkv, out, parts, slots, positions, rows, q_gain, k_gain, rope, eps, cache, scales, values_at, blocks, stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, PIECES: tl.constexpr, TRIM: tl.constexpr, STORE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """With STORE, the program whose part of the context ends in the new token first stores that token's K and V."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    head, piece = tl.program_id(0), tl.program_id(1)
    each = _splits(slots, positions, rows, PIECES, WINDOW, BN)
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
    blocks += slot.to(tl.int64) * stride
    start = first_seen(position, WINDOW, BN)
    share = tl.cdiv(position + 1 - start, splits * BN) * BN
    start += split * share
    stop = tl.minimum(start + share, position + 1)

    qkv += row * (HEADS + 2 * KV_HEADS) * DIM
    m, d = tl.arange(0, BM)[:, None], tl.arange(0, DIM)[None, :]
    q_head, live = head * GROUP + m, m < GROUP
    query = load_heads(qkv + q_head * DIM, live, position, q_gain, rope, eps, DIM).to(qkv.dtype.element_ty)
    if STORE:
        mine = tl.zeros([1, 1], tl.int32) + head
        store_heads(
            qkv + HEADS * DIM, mine, (mine >= 0) & (start <= position) & (position < stop), position, k_gain, rope, eps,
            cache, scales, values_at, blocks, KV_HEADS, DIM, PAGE,
        )  # fmt: skip
        tl.debug_barrier()
    acc, top, total = empty(BM, DIM)
    acc, top, total = accumulate(
        acc, top, total, query, position, start, stop, head, cache, scales, values_at, blocks,
        KV_HEADS, DIM, PAGE, WINDOW, BN, True, False, TRIM,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)  # a split may be empty
    acc *= (1 / total)[:, None]
    if splits == 1:
        tl.store(out + (row * HEADS + q_head) * DIM + d, acc, live)
    else:
        part = _part(parts, row, q_head, split, HEADS, DIM)
        tl.store(part + d, acc, live)
        tl.store(part + DIM, (top + tl.log2(total))[:, None], live)


@triton.jit(do_not_specialize=["rows"])
def merge(
    parts, out, slots, positions, rows, HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, BN: tl.constexpr,
    PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, row, s, d = tl.program_id(0), tl.program_id(1), tl.arange(0, MOST_SPLITS), tl.arange(0, DIM)
    splits = tl.max(tl.where(tl.arange(0, SPLIT_ROWS) == row, _splits(slots, positions, rows, PIECES, WINDOW, BN), 1))
    await_inputs(OVERLAP)
    if splits > 1:
        part = _part(parts, row, head, s, HEADS, DIM)
        logs = tl.load(part + DIM, s < splits, -float("inf"))
        results = tl.load(part[:, None] + d[None, :], s[:, None] < splits, 0.0)
        weights = tl.exp2(logs - tl.max(logs))
        tl.store(out + (row * HEADS + head) * DIM + d, tl.sum(results * weights[:, None], 0) / tl.sum(weights))
