"""The inner loop of attention, in the style of FlashAttention-2, reading K and V through a block table."""

import triton
import triton.language as tl

from .kv import cache_row


@triton.jit
def accumulate(
    acc, top, total, query, positions, start, stop, head, cache, scales, values_at, blocks,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, BN: tl.constexpr,
    MASKED: tl.constexpr, TMA: tl.constexpr, TRIM: tl.constexpr = False,
):  # fmt: skip
    """Fold the keys from `start` to `stop` into a running softmax, kept in base 2 with `top` its largest score."""
    SCALE: tl.constexpr = 1.4426950408889634 * DIM**-0.5
    n = tl.arange(0, BN)
    # From 0: in a loop from `start`, Triton 3.7 and 3.8 lose the tiles' alignment and load one value at a time.
    for done in range(0, stop - start, BN):
        first = start + done
        row = tl.multiple_of(cache_row(blocks, first, head, KV_HEADS, PAGE), BN)
        keys = _rows(cache, row, stop - first, BN, DIM, TMA, TRIM).to(query.dtype)
        scores = tl.dot(query, keys.T, input_precision="ieee")
        if scales is not None:
            scores *= tl.load(scales + row + n)[None, :]
        if MASKED:
            behind = positions - (first + n)[None, :]
            scores = tl.where((behind >= 0) & (behind < WINDOW) if WINDOW else behind >= 0, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        row = tl.multiple_of(row + values_at, BN)
        if scales is not None:
            weights *= tl.load(scales + row + n)[None, :]
        values = _rows(cache, row, stop - first, BN, DIM, TMA, TRIM).to(query.dtype)
        acc = tl.dot(weights.to(query.dtype), values, acc * decay[:, None], input_precision="ieee")
    return acc, top, total


@triton.jit
def _rows(cache, row, used, BN: tl.constexpr, DIM: tl.constexpr, TMA: tl.constexpr, TRIM: tl.constexpr):
    """With TRIM, only the first `used` rows are read from memory."""
    if TMA:
        return cache.load([row, 0])
    else:
        n = tl.arange(0, BN)[:, None]
        tile = cache + row.to(tl.int64) * DIM + n * DIM + tl.arange(0, DIM)[None, :]
        return tl.load(tile, n < used, 0.0) if TRIM else tl.load(tile)


@triton.jit
def empty(BM: tl.constexpr, DIM: tl.constexpr):
    return tl.zeros([BM, DIM], tl.float32), tl.full([BM], -1e30, tl.float32), tl.zeros([BM], tl.float32)


@triton.jit
def first_seen(position, WINDOW: tl.constexpr, BN: tl.constexpr):
    return tl.maximum(position + 1 - WINDOW, 0) // BN * BN if WINDOW else position * 0
