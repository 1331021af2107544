"""This is the inner loop of attention, in the style of FlashAttention-2. It reads K and V through a block table.

An *online softmax* takes the keys a tile at a time. For each query it keeps the weighted sum of the values, the largest
score so far, and the sum of the weights. Scores are in base 2, and weights are relative to the largest score.

A *part* is the finished result of some of a context's positions, followed by the logarithm of its sum of weights (the
log-sum-exp). Parts can be joined into the result of the whole context.
"""

import triton
import triton.language as tl

from .kv import cache_row, head_place, unpadded

LOG2_E = tl.constexpr(1.4426950408889634)
PART_TAIL = tl.constexpr(4)  # A part's log-sum-exp is padded to this many values, which are 16 bytes.


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, heads):
    """Returns an online softmax that has seen no keys."""
    weighted = tl.zeros([QUERIES, heads.PADDED_DIM], tl.float32)
    max_score = tl.full([QUERIES], -1e30, tl.float32)
    weight_sum = tl.zeros([QUERIES], tl.float32)
    return weighted, max_score, weight_sum


@triton.jit
def accumulate(
    softmax, query, positions, start, stop, kv_head, cache, blocks, descriptor, heads,
    KEYS: tl.constexpr, MASKED: tl.constexpr, TRIM: tl.constexpr, ahead=None,
):  # fmt: skip
    """Folds the positions from `start` to `stop` into an online softmax, KEYS at a time.

    If MASKED, a query sees no key after its entry of `positions`, or more than its entry of `ahead` after that, and
    none before its window. If there is a TMA `descriptor` of the cache, it does the reading. With TRIM, nothing past
    `stop` is read from memory.
    """
    SCALE: tl.constexpr = LOG2_E * heads.SCALE
    weighted, max_score, weight_sum = softmax
    key = tl.arange(0, KEYS)
    place = head_place(cache, blocks, kv_head, heads)
    # In a loop that counts from `start`, Triton 3.7 and 3.8 lose the tiles' alignment and load one value at a time.
    for done in range(0, stop - start, KEYS):
        first = start + done
        key_row = tl.multiple_of(cache_row(cache, place, first), KEYS)
        keys = _load_tile(cache, descriptor, key_row, used=stop - first, heads=heads, KEYS=KEYS, TRIM=TRIM)
        scores = tl.dot(query, keys.to(query.dtype).T, input_precision="ieee")
        if cache.scales is not None:  # Scaling the scores dequantizes int8 keys.
            scores *= tl.load(cache.scales + key_row + key)[None, :]
        if MASKED:
            if heads.WINDOW:
                distance = positions - (first + key)[None, :]
                seen = (distance >= (0 if ahead is None else -ahead)) & (distance < heads.WINDOW)
            else:  # Under Triton 3.6, adding `first` to each key would make this loop a quarter longer.
                seen = key[None, :] <= (positions if ahead is None else positions + ahead) - first
            if heads.FIRST_SEEN:
                seen &= key[None, :] >= heads.FIRST_SEEN - first
            scores = tl.where(seen, scores, -float("inf"))

        weights, rescale, max_score, weight_sum = weigh(scores, max_score, weight_sum, SCALE)
        value_row = tl.multiple_of(key_row + cache.values_at, KEYS)
        if cache.scales is not None:  # Scaling the weights dequantizes int8 values.
            weights *= tl.load(cache.scales + value_row + key)[None, :]
        values = _load_tile(cache, descriptor, value_row, used=stop - first, heads=heads, KEYS=KEYS, TRIM=TRIM)
        values = values.to(query.dtype)
        weighted = tl.dot(weights.to(query.dtype), values, weighted * rescale[:, None], input_precision="ieee")
    return weighted, max_score, weight_sum


@triton.jit
def weigh(scores, max_score, weight_sum, SCALE: tl.constexpr):
    """Takes a tile of [query, key] scores into an online softmax. SCALE brings them to base 2.

    It returns their weights, the factor for the weighted sum so far, and the new largest score and sum of weights.
    """
    new_max = tl.maximum(max_score, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    return weights, rescale, new_max, weight_sum * rescale + tl.sum(weights, 1)


@triton.jit
def _load_tile(cache, descriptor, row, used, heads, KEYS: tl.constexpr, TRIM: tl.constexpr):
    """Reads KEYS rows of the cache from `row` on. Only the first `used` of them are needed."""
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
def join(softmax, result, log_sum_exp):
    """Folds the finished result of other positions into an online softmax."""
    weighted, max_score, weight_sum = softmax
    new_max = tl.maximum(max_score, log_sum_exp)
    weight = tl.exp2(log_sum_exp - new_max)
    rescale = tl.exp2(max_score - new_max)
    weighted = weighted * rescale[:, None] + result * weight[:, None]
    weight_sum = weight_sum * rescale + weight
    return weighted, new_max, weight_sum


@triton.jit
def join_sinks(softmax, sinks, q_head, live):
    """Folds in the attention sinks of [n, 1] heads. A sink takes weight from the keys, and has no value."""
    scores = tl.load(sinks + q_head, live, -float("inf")).reshape(q_head.shape[0])
    return join(softmax, 0.0, scores * LOG2_E)


@triton.jit
def own_rows(tile, heads, QUERIES: tl.constexpr, PIECES: tl.constexpr):
    """Returns this program's first row, its number of rows, and how many rows of its tile come before them.

    Tiles are cut for the layer that takes the most rows at a time, so another layer may have PIECES programs for each.
    """
    row = tl.load(tile)
    count = tl.load(tile + 1)
    if PIECES == 1:
        return row, count, 0
    else:
        ROWS: tl.constexpr = QUERIES // (heads.QUERIES // heads.KV)
        offset = tl.program_id(2) * ROWS
        before = tl.where(offset < count, offset, 0)  # A program without rows still points at one that exists.
        return row + before, tl.minimum(tl.maximum(count - offset, 0), ROWS), before


@triton.jit
def tile_queries(count, kv_head, heads, QUERIES: tl.constexpr):
    """Lays out `count` tokens times a KV head's group of query heads as a tile of [QUERIES, 1].

    It returns each query's token, its head, and whether it is real. Padding repeats the last token.
    """
    GROUP: tl.constexpr = heads.QUERIES // heads.KV
    place = tl.arange(0, QUERIES)[:, None]
    token = tl.minimum(place // GROUP, count - 1)
    q_head = kv_head * GROUP + place % GROUP
    live = place < count * GROUP
    return token, q_head, live


@triton.jit
def store_part(part, result, max_score, weight_sum, live, heads):
    tl.store(part + tl.arange(0, heads.PADDED_DIM)[None, :], result, live)
    tl.store(part + heads.PADDED_DIM, (max_score + tl.log2(weight_sum))[:, None], live)


@triton.jit
def first_seen(position, heads, KEYS: tl.constexpr):
    """Returns the start of the first tile of keys that `position` attends to."""
    if heads.WINDOW:
        return tl.maximum(position + 1 - heads.WINDOW, 0) // KEYS * KEYS
    else:
        return position * 0
