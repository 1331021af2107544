"""These kernels store latents, and attend to them.

To them a layer is attention with one KV head, whose values are the leading channels of its keys. A tile's sides must be
powers of two, which 512 + 64 is not, so the latent and the shared key are read as two tiles. A query is overwritten by
its result, which only the programs that have read it can write.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..attention.decode import own_split, part_at
from ..attention.kv import LARGEST_KV, HeadPrep, block_table, cache_row, load_heads, rope_positions, unpadded
from ..attention.loop import LOG2_E, empty_softmax, store_part
from ..launch import await_inputs


class Queries(NamedTuple):
    """Says where the two pieces of each query lie, and how they are rotated and scaled."""

    absorbed: Tensor  # [rows, head, latent]
    absorbed_prep: HeadPrep
    stored: Tensor  # [rows, head, plain and then rotated channels]. Only the rotated ones are read.
    rope_prep: HeadPrep
    ROW_STRIDE: tl.constexpr  # This and PLAIN_DIM describe `stored`.
    PLAIN_DIM: tl.constexpr


@triton.jit
def store_latents(
    latents, queries, slots, positions, latent_prep, key_prep, cache, heads, rope_heads,
    LATENTS_STRIDE: tl.constexpr, QUERIES_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Norms one row's latent, rotates its shared key, and stores both.

    If the cache cannot hold one of their values, it gets 0, and the row's first query gets a NaN.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    await_inputs(OVERLAP)
    if slot >= 0:
        live = tl.full([1, 1], True, tl.int1)
        source = latents + row * LATENTS_STRIDE
        target = _kept_at(cache, block_table(cache, slot), position, heads, rope_heads)
        latent = load_heads(source, live, position, latent_prep, heads)
        key = load_heads(source + heads.DIM, live, rope_positions(key_prep, row, position), key_prep, rope_heads)
        overflowed = _store_in_range(target, latent, live, heads)
        overflowed |= _store_in_range(target + heads.DIM, key, live, rope_heads)
        tl.store(queries + row * QUERIES_STRIDE, float("nan"), overflowed)


@triton.jit
def _store_in_range(target, values, live, heads):
    """Stores [1, PADDED_DIM] values, and returns whether 0 had to stand for any."""
    in_range = tl.abs(values) <= LARGEST_KV
    tl.store(target + tl.arange(0, heads.PADDED_DIM)[None, :], tl.where(in_range, values, 0.0), unpadded(live, heads))
    return tl.min(in_range.to(tl.int32)) == 0


@triton.jit
def _kept_at(cache, blocks, position, heads, rope_heads):
    """Returns a pointer to a position's latent, which its shared key follows."""
    row = cache_row(cache, (blocks, 0), position)
    return cache.data + row.to(tl.int64) * (heads.DIM + rope_heads.DIM)


@triton.jit
def _load_keys(starts, heads):
    channel = tl.arange(0, heads.PADDED_DIM)[None, :]
    if heads.DIM < heads.PADDED_DIM:
        return tl.load(starts + channel, channel < heads.DIM, 0.0)
    else:
        return tl.load(starts + channel)


@triton.jit
def _attend(queries, row, head, live, positions, start, stop, cache, blocks, heads, rope_heads, KEYS: tl.constexpr):
    """Returns the online softmax of [n, 1] queries over the keys from `start` to `stop`, up to their `positions`."""
    SCALE: tl.constexpr = LOG2_E * heads.SCALE
    DTYPE: tl.constexpr = cache.data.dtype.element_ty
    absorbed_starts = queries.absorbed + (row * heads.QUERIES + head) * heads.DIM
    head_starts = queries.stored + row * queries.ROW_STRIDE + head * (queries.PLAIN_DIM + rope_heads.DIM)
    rotated_as = rope_positions(queries.rope_prep, row, positions)
    absorbed = load_heads(absorbed_starts, live, rotated_as, queries.absorbed_prep, heads).to(DTYPE)
    rotated = load_heads(head_starts + queries.PLAIN_DIM, live, rotated_as, queries.rope_prep, rope_heads).to(DTYPE)

    weighted, max_score, weight_sum = empty_softmax(head.shape[0], heads)
    key = tl.arange(0, KEYS)
    for done in range(0, stop - start, KEYS):
        first = start + done
        starts = _kept_at(cache, blocks, first, heads, rope_heads) + key[:, None] * (heads.DIM + rope_heads.DIM)
        latents = _load_keys(starts, heads)
        shared_keys = _load_keys(starts + heads.DIM, rope_heads)
        scores = tl.dot(rotated, shared_keys.T, input_precision="ieee")
        scores = tl.dot(absorbed, latents.T, scores, input_precision="ieee")
        seen = key[None, :] <= positions - first
        if heads.FIRST_SEEN:
            seen &= key[None, :] >= heads.FIRST_SEEN - first
        scores = tl.where(seen, scores, -float("inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(DTYPE), latents, weighted * rescale[:, None], input_precision="ieee")
    return weighted, max_score, weight_sum


@triton.jit
def _store_results(queries, results, row, head, live, heads):
    targets = queries.absorbed + (row * heads.QUERIES + head) * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
    tl.debug_barrier()  # Other threads read the queries that these overwrite.
    tl.store(targets, results, unpadded(live, heads))


@triton.jit
def latent_prefill(
    queries, tiles, slots, positions, cache, heads, rope_heads,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attends for the rows of chunks. The grid is (piece of a tile, tile).

    A tile's queries are numbered by row and then by head, and each piece takes QUERIES of them. So 20 heads waste none.
    """
    tile = tiles + 2 * tl.program_id(1)
    first_row = tl.load(tile)
    count = tl.load(tile + 1)
    slot = tl.load(slots + first_row)
    first_position = tl.load(positions + first_row)
    await_inputs(OVERLAP)
    first_query = tl.program_id(0) * QUERIES
    if first_query >= count * heads.QUERIES:
        return
    query = first_query + tl.arange(0, QUERIES)[:, None]
    live = query < count * heads.QUERIES
    token = tl.minimum(query // heads.QUERIES, count - 1)
    row = (first_row + token).to(tl.int64)
    head = query % heads.QUERIES
    tokens_so_far = tl.minimum(tl.cdiv(first_query + QUERIES, heads.QUERIES), count)
    weighted, _, weight_sum = _attend(
        queries, row=row, head=head, live=live, positions=first_position + token,
        start=0, stop=first_position + tokens_so_far,
        cache=cache, blocks=block_table(cache, slot), heads=heads, rope_heads=rope_heads, KEYS=KEYS,
    )  # fmt: skip
    _store_results(queries, weighted * (1 / weight_sum)[:, None], row, head, live, heads)


@triton.jit(do_not_specialize=["rows"])
def latent_decode(
    queries, parts, slots, positions, rows, cache, heads, rope_heads,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attends to one split of one row's context. The grid is (QUERIES heads, the splits of all rows in order).

    Rows are split as in `attention.decode`, whose `merge` joins the parts.
    """
    row, split, splits = own_split(slots, positions, None, None, rows=rows, heads=heads, KEYS=KEYS, SPLITS=SPLITS)
    slot = tl.load(slots + row, row < rows, -1)
    position = tl.load(positions + row, row < rows, 0)
    await_inputs(OVERLAP)
    if slot < 0:
        return
    split_length = tl.cdiv(position + 1, splits * KEYS) * KEYS
    start = split * split_length
    head = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    live = head < heads.QUERIES
    weighted, max_score, weight_sum = _attend(
        queries, row=row, head=head, live=live, positions=position,
        start=start, stop=tl.minimum(start + split_length, position + 1),
        cache=cache, blocks=block_table(cache, slot), heads=heads, rope_heads=rope_heads, KEYS=KEYS,
    )  # fmt: skip
    weight_sum = tl.maximum(weight_sum, 1e-30)  # A split may be empty.
    results = weighted * (1 / weight_sum)[:, None]
    if splits == 1:
        _store_results(queries, results, row, head, live, heads)
    else:
        part = part_at(parts, row, head, split, heads)
        store_part(part, results, max_score=max_score, weight_sum=weight_sum, live=live, heads=heads)
