"""Attention to a prefix that several rows share: decodes that hold the same blocks, or a short chunk's. It is read
once for a tile of them, in pieces that fill the GPU.

Each row then attends to the rest of its context, and joins these parts to its own softmax.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import await_inputs
from .kv import block_table, load_heads
from .loop import PART_TAIL, accumulate, empty_softmax, join, own_rows, store_part


class Prefixes(NamedTuple):
    """`records.Shared`, with the parts."""

    tiles: Tensor
    rows: Tensor
    parts: Tensor  # float32 [part, query head, padded dim + PART_TAIL]
    TILE_ROWS: tl.constexpr


@triton.jit
def shared_prefix(
    qkv, slots, positions, prefixes, q_prep, cache, descriptor, heads,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = heads.QUERIES // heads.KV
    kv_head, tile = tl.program_id(0), prefixes.tiles + 4 * tl.program_id(1)
    first_row, count, before = own_rows(tile, heads, QUERIES, PIECES)
    start, stop = tl.load(tile + 2), tl.load(tile + 3)
    blocks = block_table(cache, tl.load(slots + first_row))
    await_inputs(OVERLAP)
    if count == 0:
        return
    place = tl.arange(0, QUERIES)[:, None]
    token, q_head, live = tl.minimum(place // GROUP, count - 1), kv_head * GROUP + place % GROUP, place < count * GROUP
    starts = qkv + ((first_row + token) * heads.IN_ROW + q_head) * heads.DIM
    query = load_heads(starts, live, tl.load(positions + first_row + token), q_prep, heads).to(qkv.dtype.element_ty)
    softmax = accumulate(
        empty_softmax(QUERIES, heads), query, positions=None, start=start, stop=stop, kv_head=kv_head,
        cache=cache, blocks=blocks, descriptor=descriptor, heads=heads, KEYS=KEYS, MASKED=False, TRIM=False,
    )  # fmt: skip
    weighted, top, total = softmax
    part = _part(prefixes, tl.program_id(1) * prefixes.TILE_ROWS + before + token, q_head, heads)
    store_part(part, weighted * (1 / total)[:, None], top, total, live, heads)


@triton.jit
def shared_positions(prefixes, row, live):
    return tl.load(prefixes.rows + 3 * row, live, 0)


@triton.jit
def join_parts(softmax, prefixes, row, token, split, splits, q_head, live, heads):
    """Fold the parts of `row + token` into a running softmax. The splits of the rest of its context take turns."""
    first, count = tl.load(prefixes.rows + 3 * row + 1) + token, tl.load(prefixes.rows + 3 * row + 2)
    for index in tl.range(split, count, splits, num_stages=1):
        part = _part(prefixes, first + index * prefixes.TILE_ROWS, q_head, heads)
        result = tl.load(part + tl.arange(0, heads.PADDED_DIM)[None, :], live, 0.0)
        softmax = join(softmax, result, tl.load(part + heads.PADDED_DIM, live, 0.0).reshape(live.shape[0]))
    return softmax


@triton.jit
def _part(prefixes, part, q_head, heads):
    return prefixes.parts + (part * heads.QUERIES + q_head) * (heads.PADDED_DIM + PART_TAIL)
