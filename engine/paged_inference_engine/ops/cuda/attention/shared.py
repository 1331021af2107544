"""This is cascade attention: a prefix that several rows see is read once for a whole tile of them.

Those rows are decodes that hold the same blocks, or the rows of a short chunk. The prefix is cut into enough parts to
fill the GPU. Each row then attends to the rest of its context, and joins these parts to its own softmax.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import await_inputs
from .kv import block_table, load_heads, rope_positions
from .loop import PART_TAIL, accumulate, empty_softmax, join, own_rows, store_part, tile_queries


class Prefixes(NamedTuple):
    """Holds the fields of a `records.Shared`, and the parts that `shared_prefix` leaves."""

    tiles: Tensor
    rows: Tensor
    parts: Tensor  # float32 [part, query head, padded dim + PART_TAIL]
    TILE_ROWS: tl.constexpr


@triton.jit
def shared_prefix(
    qkv, slots, positions, prefixes, q_prep, cache, descriptor, heads,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attends to a stretch of a prefix, and leaves a part for each row. The grid is (KV head, tile, piece of it)."""
    kv_head = tl.program_id(0)
    tile = prefixes.tiles + 4 * tl.program_id(1)
    first_row, count, before = own_rows(tile, heads, QUERIES, PIECES)
    start = tl.load(tile + 2)
    stop = tl.load(tile + 3)
    blocks = block_table(cache, tl.load(slots + first_row))
    await_inputs(OVERLAP)
    if count == 0:
        return
    token, q_head, live = tile_queries(count, kv_head, heads, QUERIES)
    starts = qkv + ((first_row + token) * heads.IN_ROW + q_head) * heads.DIM
    rotated_as = rope_positions(q_prep, first_row + token, tl.load(positions + first_row + token))
    query = load_heads(starts, live, rotated_as, q_prep, heads).to(qkv.dtype.element_ty)
    weighted, max_score, weight_sum = accumulate(
        empty_softmax(QUERIES, heads), query, positions=None, start=start, stop=stop, kv_head=kv_head,
        cache=cache, blocks=blocks, descriptor=descriptor, heads=heads, KEYS=KEYS, MASKED=False, TRIM=False,
    )  # fmt: skip
    part = _part_at(prefixes, tl.program_id(1) * prefixes.TILE_ROWS + before + token, q_head, heads)
    result = weighted * (1 / weight_sum)[:, None]
    store_part(part, result, max_score=max_score, weight_sum=weight_sum, live=live, heads=heads)


@triton.jit
def shared_positions(prefixes, row, live):
    """Returns how many leading positions of a row's context `shared_prefix` has attended to."""
    return tl.load(prefixes.rows + 3 * row, live, 0)


@triton.jit
def join_parts(softmax, prefixes, row, token, split, splits, q_head, live, heads):
    """Folds the parts of `row + token` into an online softmax.

    If the rest of its context has several splits, the parts are dealt out among them, so that each is counted once.
    """
    first = tl.load(prefixes.rows + 3 * row + 1) + token
    count = tl.load(prefixes.rows + 3 * row + 2)
    for index in tl.range(split, count, splits, num_stages=1):
        part = _part_at(prefixes, first + index * prefixes.TILE_ROWS, q_head, heads)
        result = tl.load(part + tl.arange(0, heads.PADDED_DIM)[None, :], live, 0.0)
        log_sum_exp = tl.load(part + heads.PADDED_DIM, live, 0.0).reshape(live.shape[0])
        softmax = join(softmax, result, log_sum_exp)
    return softmax


@triton.jit
def _part_at(prefixes, part, q_head, heads):
    return prefixes.parts + (part * heads.QUERIES + q_head) * (heads.PADDED_DIM + PART_TAIL)
