"""These kernels attend in the absorbed form. They read each tile of latents once, as both keys and values.

Queries are numbered by row and then by head, and a program takes a run of them. So 20 heads waste little of a tile. A
query is overwritten by its result, which only the programs that have read it can write.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..attention.decode import SPLIT_ROWS, count_splits, own_split, place_in_tile, rows_in_tile
from ..attention.kv import block_table, cache_row, unpadded
from ..attention.loop import LOG2_E, empty_softmax, weigh
from ..launch import await_inputs, prefetch
from .rows import kept_at

MOST_SPLITS = tl.constexpr(128)  # With only one KV head, one long context must be able to fill the GPU.
WARPGROUP_ROWS = tl.constexpr(64)  # The fastest instructions take this many queries, with four warps.
MERGED_VALUES = tl.constexpr(8192)  # A program of the merge reads this many values at a time.


class Queries(NamedTuple):
    absorbed: Tensor  # [rows, head, latent]
    rotated: Tensor  # [rows, head, rotated channels]
    scales: Tensor | None  # These are `Rotation.query_scales`.
    shifts: Tensor | None  # These are `Batch.rope_shifts`.


class Parts(NamedTuple):
    """Holds what the splits of a context leave for `latent_merge`. Both have a row for each split and query."""

    results: Tensor
    log_sum_exps: Tensor
    QUERIES: tl.constexpr  # Each split has this many rows.


class Loop(NamedTuple):
    """Says how a program goes through its keys."""

    QUERIES: tl.constexpr
    KEYS: tl.constexpr
    FETCHES_AHEAD: tl.constexpr  # The L2 cache fetches the next tile, where shared memory has no room for it.


@triton.jit
def load_padded(starts, live, heads):
    return tl.load(starts + tl.arange(0, heads.PADDED_DIM)[None, :], unpadded(live, heads), 0.0)


@triton.jit
def query_scales(queries, row, positions):
    if queries.shifts is not None:
        positions += tl.load(queries.shifts + row)
    return tl.load(queries.scales + positions)


@triton.jit
def _load_keys(cache, blocks, descriptor, first, loop, heads, rope_heads):
    """Returns the latents and the shared keys of the tile that starts at `first`. A TMA `descriptor` may read them."""
    KEPT_DIM: tl.constexpr = heads.DIM + rope_heads.DIM
    row = cache_row(cache, (blocks, 0), first)
    key = tl.arange(0, loop.KEYS)[:, None]
    starts = cache.data + row.to(tl.int64) * KEPT_DIM + key * KEPT_DIM
    shared_keys = load_padded(starts + heads.DIM, key >= 0, rope_heads)
    if descriptor is not None:
        return descriptor.load([row, 0]), shared_keys
    else:
        return load_padded(starts, key >= 0, heads), shared_keys


@triton.jit
def _fetch_tile(cache, blocks, first, stop, loop, heads, rope_heads):
    """Has the L2 cache fetch the tile that starts at `first`. Past `stop`, it asks for the last tile again."""
    BYTES: tl.constexpr = loop.KEYS * (heads.DIM + rope_heads.DIM) * cache.data.dtype.element_ty.primitive_bitwidth // 8
    first = tl.minimum(first, (stop - 1) // loop.KEYS * loop.KEYS)
    prefetch(kept_at(cache, blocks, first, heads, rope_heads), BYTES)


@triton.jit
def _attend(queries, query, live, positions, start, stop, cache, blocks, descriptor, loop, heads, rope_heads):
    """Returns the online softmax of [n, 1] queries over the keys from `start` to `stop`, up to their `positions`."""
    absorbed = load_padded(queries.absorbed + query * heads.DIM, live, heads)
    rotated = load_padded(queries.rotated + query * rope_heads.DIM, live, rope_heads)
    absorbed = absorbed.to(cache.data.dtype.element_ty)
    rotated = rotated.to(absorbed.dtype)
    scales = LOG2_E * heads.SCALE
    if queries.scales is not None:
        scales *= query_scales(queries, query // heads.QUERIES, positions)
    first_unseen = tl.min(positions) + 1
    weighted, max_score, weight_sum = empty_softmax(loop.QUERIES, heads)
    for done in range(0, stop - start, loop.KEYS):
        first = start + done
        if loop.FETCHES_AHEAD:
            _fetch_tile(cache, blocks, first + loop.KEYS, stop, loop, heads, rope_heads)
        latents, shared_keys = _load_keys(cache, blocks, descriptor, first, loop, heads, rope_heads)
        if loop.QUERIES < WARPGROUP_ROWS:
            scores = _product(absorbed, latents.T, _product(rotated, shared_keys.T))
            scores = _masked(scores * scales, first, positions, heads)
        else:
            # If Triton sees one product feed another, it divides warps only by rows, and half of them repeat the work.
            # So each product is scaled before they are added, and the branch hides where the scores go.
            scores = _product(absorbed, latents.T) * scales + _product(rotated, shared_keys.T) * scales
            if (first + loop.KEYS > first_unseen) | (first < heads.FIRST_SEEN):
                scores = _masked(scores, first, positions, heads)
        weights, rescale, max_score, weight_sum = weigh(scores, max_score, weight_sum, 1.0)
        weighted = _product(weights.to(latents.dtype), latents, weighted * rescale[:, None])
    return weighted, max_score, weight_sum


@triton.jit
def _masked(scores, first, positions, heads):
    key = tl.arange(0, scores.shape[1])[None, :]
    return tl.where((key <= positions - first) & (key >= heads.FIRST_SEEN - first), scores, -float("inf"))


@triton.jit
def _product(left, right, add_to=None):
    return tl.dot(left, right, add_to, input_precision="ieee")


@triton.jit
def _own_queries(first_row, count, loop, heads):
    """Lays out this program's run of the queries of `count` rows as [QUERIES, 1]. Padding repeats the last query.

    It returns each one's number in the batch, its row counted from the first, and whether it is real.
    """
    place = tl.program_id(0) * loop.QUERIES + tl.arange(0, loop.QUERIES)[:, None]
    live = place < count * heads.QUERIES
    place = tl.minimum(place, count * heads.QUERIES - 1)
    return first_row.to(tl.int64) * heads.QUERIES + place, place // heads.QUERIES, live


@triton.jit
def _store_results(starts, results, live, heads):
    tl.debug_barrier()  # Other threads read the queries that these may overwrite.
    tl.store(starts + tl.arange(0, heads.PADDED_DIM)[None, :], results, unpadded(live, heads))


@triton.jit
def _is_first_program():
    """One program that waits for its inputs keeps the kernels in order. An idle one can leave its room to others."""
    return (tl.program_id(0) == 0) & (tl.program_id(1) == 0)


@triton.jit
def latent_prefill(queries, tiles, slots, positions, cache, descriptor, loop, heads, rope_heads, OVERLAP: tl.constexpr):
    """Attends for the rows of chunks. The grid is (run of a tile's queries, tile)."""
    tile = tiles + 2 * tl.program_id(1)
    first_row = tl.load(tile)
    count = tl.load(tile + 1)
    slot = tl.load(slots + first_row)
    first_position = tl.load(positions + first_row)
    await_inputs(OVERLAP)
    if tl.program_id(0) * loop.QUERIES >= count * heads.QUERIES:
        return
    query, token, live = _own_queries(first_row, count, loop, heads)
    tokens_so_far = tl.minimum(tl.cdiv((tl.program_id(0) + 1) * loop.QUERIES, heads.QUERIES), count)
    weighted, _, weight_sum = _attend(
        queries, query=query, live=live, positions=first_position + token, start=0, stop=first_position + tokens_so_far,
        cache=cache, blocks=block_table(cache, slot), descriptor=descriptor,
        loop=loop, heads=heads, rope_heads=rope_heads,
    )  # fmt: skip
    _store_results(queries.absorbed + query * heads.DIM, weighted * (1 / weight_sum)[:, None], live, heads)


@triton.jit(do_not_specialize=["rows"])
def latent_decode(
    queries, parts, slots, positions, spans, rows, cache, descriptor, loop, heads, rope_heads,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attends to one split of one row's context. The grid is (run of queries, the splits of all rows in order).

    Rows are split as in `attention.decode`, and as there, a token and its drafts may share a tile.
    """
    row, split, splits = own_split(
        slots, positions, None, spans, rows=rows, heads=heads, KEYS=loop.KEYS, SPLITS=SPLITS, MOST=MOST_SPLITS
    )
    slot = tl.load(slots + row, row < rows, -1)
    position = tl.load(positions + row, row < rows, 0)
    count = 1
    if spans is not None:
        count = rows_in_tile(spans, slots, row, rows, loop.QUERIES)
    if (slot < 0) | (tl.program_id(0) * loop.QUERIES >= count * heads.QUERIES):
        if _is_first_program():
            await_inputs(OVERLAP)
        return
    blocks = block_table(cache, slot)
    end = position + count
    split_length = tl.cdiv(end, splits * loop.KEYS) * loop.KEYS
    start = split * split_length
    stop = tl.minimum(start + split_length, end)
    if OVERLAP:
        _fetch_tile(cache, blocks, start, stop, loop, heads, rope_heads)
    await_inputs(OVERLAP)

    query, token, live = _own_queries(row, count, loop, heads)
    weighted, max_score, weight_sum = _attend(
        queries, query=query, live=live, positions=position + token, start=start, stop=stop,
        cache=cache, blocks=blocks, descriptor=descriptor, loop=loop, heads=heads, rope_heads=rope_heads,
    )  # fmt: skip
    weight_sum = tl.maximum(weight_sum, 1e-30)  # A split may be empty.
    first_query = row.to(tl.int64) * heads.QUERIES
    first_part = tl.program_id(1) * parts.QUERIES
    if spans is None:
        place = (query - first_query).to(tl.int32)
    else:
        # A tile of drafts is a single run of queries. If its mask were kept from above, the loop would spill registers.
        place = tl.arange(0, loop.QUERIES)[:, None]
        live = place < count * heads.QUERIES
    results = queries.absorbed + first_query * heads.DIM
    if splits > 1:
        results = parts.results + first_part * heads.DIM
        tl.store(parts.log_sum_exps + first_part + place, (max_score + tl.log2(weight_sum))[:, None], live)
    _store_results(results + place * heads.DIM, weighted * (1 / weight_sum)[:, None], live, heads)


@triton.jit(do_not_specialize=["rows"])
def latent_merge(
    parts, out, slots, positions, spans, rows, heads,
    KEYS: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Joins the parts of each row that `latent_decode` has split. The grid is (head, row, run of CHANNELS channels)."""
    AT_ONCE: tl.constexpr = min(MERGED_VALUES // CHANNELS, MOST_SPLITS)
    head = tl.program_id(0)
    row = tl.program_id(1)
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    token = 0 if spans is None else place_in_tile(spans, row, rows)
    counts = count_splits(
        slots, positions, None, spans, rows=rows, heads=heads, KEYS=KEYS, SPLITS=SPLITS, MOST=MOST_SPLITS
    )
    splits = tl.sum(tl.where(tl.arange(0, SPLIT_ROWS) == row - token, counts, 0))
    first_split = tl.sum(tl.where(tl.arange(0, SPLIT_ROWS) < row - token, counts, 0))
    await_inputs(OVERLAP)
    if splits > 1:
        weighted = tl.zeros([CHANNELS], tl.float32)
        largest = -1e30
        weight_sum = 0.0
        for done in range(0, splits, AT_ONCE):
            split = done + tl.arange(0, AT_ONCE)
            part = (first_split + split) * parts.QUERIES + token * heads.QUERIES + head
            log_sum_exps = tl.load(parts.log_sum_exps + part, split < splits, -float("inf"))
            inside = (split < splits)[:, None] & (channel < heads.DIM)[None, :]
            results = tl.load(parts.results + part[:, None] * heads.DIM + channel[None, :], inside, 0.0)
            new_largest = tl.maximum(largest, tl.max(log_sum_exps))
            weights = tl.exp2(log_sum_exps - new_largest)
            rescale = tl.exp2(largest - new_largest)
            weighted = weighted * rescale + tl.sum(results * weights[:, None], 0)
            weight_sum = weight_sum * rescale + tl.sum(weights)
            largest = new_largest
        tl.store(out + (row * heads.QUERIES + head) * heads.DIM + channel, weighted / weight_sum, channel < heads.DIM)
