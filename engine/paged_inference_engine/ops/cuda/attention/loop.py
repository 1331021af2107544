"""The inner loop of attention, in the style of FlashAttention-2, reading K and V through a block table."""

import triton
import triton.language as tl

from .kv import cache_row, head_place, unpadded

LOG2_E = tl.constexpr(1.4426950408889634)
PART_TAIL = tl.constexpr(4)  # after the result of part of a context: the log of its weight, padded to 16 bytes


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, heads):
    """A running softmax, kept in base 2: the weighted values, the largest score, and the sum of the weights."""
    weighted = tl.zeros([QUERIES, heads.PADDED_DIM], tl.float32)
    return weighted, tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)


@triton.jit
def accumulate(
    softmax, query, positions, start, stop, kv_head, cache, blocks, descriptor, heads,
    KEYS: tl.constexpr, MASKED: tl.constexpr, TRIM: tl.constexpr,
):  # fmt: skip
    """Fold the positions from `start` to `stop` into a running softmax, KEYS at a time.

    With a TMA `descriptor` of the cache, that does the reading. With TRIM, nothing past `stop` is read from memory.
    """
    SCALE: tl.constexpr = LOG2_E * heads.SCALE
    weighted, top, total = softmax
    key, place = tl.arange(0, KEYS), head_place(cache, blocks, kv_head, heads)
    # From 0: in a loop from `start`, Triton 3.7 and 3.8 lose the tiles' alignment and load one value at a time.
    for done in range(0, stop - start, KEYS):
        first = start + done
        row = tl.multiple_of(cache_row(cache, place, first), KEYS)
        keys = _tile(cache, descriptor, row, stop - first, heads, KEYS, TRIM).to(query.dtype)
        scores = tl.dot(query, keys.T, input_precision="ieee")
        if cache.scales is not None:
            scores *= tl.load(cache.scales + row + key)[None, :]
        if MASKED:
            behind = positions - (first + key)[None, :]
            seen = (behind >= 0) & (behind < heads.WINDOW) if heads.WINDOW else behind >= 0
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        row = tl.multiple_of(row + cache.values_at, KEYS)
        if cache.scales is not None:
            weights *= tl.load(cache.scales + row + key)[None, :]
        values = _tile(cache, descriptor, row, stop - first, heads, KEYS, TRIM).to(query.dtype)
        weighted = tl.dot(weights.to(query.dtype), values, weighted * decay[:, None], input_precision="ieee")
    return weighted, top, total


@triton.jit
def _tile(cache, descriptor, row, used, heads, KEYS: tl.constexpr, TRIM: tl.constexpr):
    if descriptor is not None:
        return descriptor.load([row, 0])
    else:
        key = tl.arange(0, KEYS)[:, None]
        tile = cache.data + row.to(tl.int64) * heads.DIM + key * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
        if TRIM or heads.DIM < heads.PADDED_DIM:
            return tl.load(tile, unpadded(key < used, heads), 0.0)
        else:
            return tl.load(tile)


@triton.jit
def join(softmax, result, log_weight):
    """Fold in the finished result of other positions."""
    weighted, top, total = softmax
    new_top = tl.maximum(top, log_weight)
    weight, decay = tl.exp2(log_weight - new_top), tl.exp2(top - new_top)
    return weighted * decay[:, None] + result * weight[:, None], new_top, total * decay + weight


@triton.jit
def join_sinks(softmax, sinks, q_head, live):
    """For [n, 1] heads. A sink takes its weight from the others, and has no value."""
    scores = tl.load(sinks + q_head, live, -float("inf")).reshape(q_head.shape[0])
    return join(softmax, 0.0, scores * LOG2_E)


@triton.jit
def own_rows(tile, heads, QUERIES: tl.constexpr, PIECES: tl.constexpr):
    """A tile's first row and its row count, and how many of its rows are before them.

    Tiles are cut for the layer that takes the most rows at a time, so another may have PIECES programs for each.
    """
    row, count = tl.load(tile), tl.load(tile + 1)
    if PIECES == 1:
        return row, count, 0
    else:
        ROWS: tl.constexpr = QUERIES // (heads.QUERIES // heads.KV)
        before = tl.where(tl.program_id(2) * ROWS < count, tl.program_id(2) * ROWS, 0)
        return row + before, tl.minimum(tl.maximum(count - tl.program_id(2) * ROWS, 0), ROWS), before


@triton.jit
def store_part(part, result, top, total, live, heads):
    tl.store(part + tl.arange(0, heads.PADDED_DIM)[None, :], result, live)
    tl.store(part + heads.PADDED_DIM, (top + tl.log2(total))[:, None], live)


@triton.jit
def first_seen(position, heads, KEYS: tl.constexpr):
    """The start of the first tile of keys that `position` attends to."""
    return tl.maximum(position + 1 - heads.WINDOW, 0) // KEYS * KEYS if heads.WINDOW else position * 0
