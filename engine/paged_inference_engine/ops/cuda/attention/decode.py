"""This is attention for decodes. A tile is one token times the query heads that share one KV head.

It uses split-KV: a context that is long for its batch is split among several programs, whose parts `merge` joins. That
fills the GPU for one stream, and keeps one long context from holding up many short ones. Rows come longest first.

With drafts, a tile has several tokens of one span, which then read their KV once. The tile's first row stands for it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import await_inputs
from .kv import block_table, gated, load_heads, rope_positions, store_heads, unpadded
from .loop import PART_TAIL, accumulate, empty_softmax, first_seen, join_sinks, store_part, tile_queries
from .shared import join_parts, shared_positions

SPLIT_ROWS = tl.constexpr(64)  # Only this many leading rows can be split.
MOST_SPLITS = tl.constexpr(16)
SUMMED_ROWS = tl.constexpr(256)  # The batch's lengths are added up this many at a time.


class Spans(NamedTuple):
    """Cuts each span of a token and its drafts into tiles."""

    ahead: Tensor  # This is `DraftSpans.ahead`.
    TILE_ROWS: tl.constexpr


@triton.jit
def place_in_tile(spans, row, rows):
    return tl.load(spans.ahead + row, row < rows, 0) % spans.TILE_ROWS


@triton.jit
def rows_in_tile(spans, slots, row, rows, QUERIES: tl.constexpr):
    """Counts the rows of the tile that starts at this row. There are none if the row lies inside a tile."""
    offset = tl.arange(0, QUERIES)
    slot = tl.load(slots + row, row < rows, -1)
    following = tl.load(slots + row + offset, (offset < spans.TILE_ROWS) & (row + offset < rows), -2)
    return tl.where(place_in_tile(spans, row, rows) == 0, tl.sum((following == slot).to(tl.int32)), 0)


@triton.jit
def _key_tiles(slots, positions, prefixes, spans, row, rows, heads, KEYS: tl.constexpr):
    """Returns how many tiles of keys each of the rows `row` has to read.

    A graph has room for more decodes than most steps bring. The other rows read none here, even if they belong to a
    chunk that has a shared prefix.
    """
    is_decode = tl.load(slots + row, row < rows, -1) >= 0
    if spans is not None:
        is_decode &= place_in_tile(spans, row, rows) == 0
    lengths = tl.load(positions + row, is_decode, -1) + 1
    if prefixes is not None:
        lengths -= shared_positions(prefixes, row, is_decode)
    if heads.WINDOW:
        lengths = tl.minimum(lengths, heads.WINDOW)
    return (lengths + KEYS - 1) // KEYS


@triton.jit
def count_splits(
    slots, positions, prefixes, spans, rows, heads,
    KEYS: tl.constexpr, SPLITS: tl.constexpr, MOST: tl.constexpr = MOST_SPLITS,
):  # fmt: skip
    """Shares out about SPLITS splits among the first SPLIT_ROWS rows, by their lengths.

    Every row gets from one to MOST, and together they get at most SPLITS more than one each.
    """
    all_tiles = tl.zeros([SUMMED_ROWS], tl.int32)
    for first in range(0, rows, SUMMED_ROWS):
        row = first + tl.arange(0, SUMMED_ROWS)
        all_tiles += _key_tiles(slots, positions, prefixes, spans, row=row, rows=rows, heads=heads, KEYS=KEYS)
    fair_share = tl.maximum(tl.cdiv(tl.sum(all_tiles), SPLITS), 1)
    leading = tl.arange(0, SPLIT_ROWS)
    tiles = _key_tiles(slots, positions, prefixes, spans, row=leading, rows=rows, heads=heads, KEYS=KEYS)
    wanted = (tiles + fair_share * 2 // 3) // fair_share
    return tl.minimum(tl.maximum(wanted, 1), MOST)


@triton.jit
def _splits_of(row, split_counts):
    """Returns one row's entry of `split_counts`, or 1 for a row past their end."""
    return tl.max(tl.where(tl.arange(0, SPLIT_ROWS) == row, split_counts, 1))


@triton.jit
def own_split(
    slots, positions, prefixes, spans, rows, heads,
    KEYS: tl.constexpr, SPLITS: tl.constexpr, MOST: tl.constexpr = MOST_SPLITS,
):  # fmt: skip
    """Returns this program's row, which of that row's splits it takes, and how many the row has."""
    split_in_batch = tl.program_id(1)
    split_counts = count_splits(slots, positions, prefixes, spans, rows, heads, KEYS=KEYS, SPLITS=SPLITS, MOST=MOST)
    is_earlier_row = tl.cumsum(split_counts, 0) <= split_in_batch
    row = tl.sum(is_earlier_row.to(tl.int32))
    split = split_in_batch - tl.sum(tl.where(is_earlier_row, split_counts, 0))
    splits = _splits_of(row, split_counts)
    if row == SPLIT_ROWS:  # From here on, each row has one program.
        row += split
        split = 0
    return row, split, splits


@triton.jit
def _own_split_of_spans(slots, positions, spans, rows, heads, KEYS: tl.constexpr, SPLITS: tl.constexpr):
    """Does what `own_split` does, with the programs in another order.

    The first SPLITS programs take the splits beyond each row's first. Every other one has a row, and so knows at once
    if that lies inside a tile. Most do.
    """
    program = tl.program_id(1)
    split_counts = count_splits(slots, positions, None, spans, rows=rows, heads=heads, KEYS=KEYS, SPLITS=SPLITS)
    row = program - SPLITS
    split = 0
    if program < SPLITS:
        is_earlier_row = tl.cumsum(split_counts - 1, 0) <= program
        row = tl.sum(is_earlier_row.to(tl.int32))
        split = 1 + program - tl.sum(tl.where(is_earlier_row, split_counts - 1, 0))
        row = tl.where(row < SPLIT_ROWS, row, rows)
    return row, split, _splits_of(row, split_counts)


@triton.jit
def part_at(parts, row, q_head, split, heads):
    return parts + ((row * heads.QUERIES + q_head) * MOST_SPLITS + split) * (heads.PADDED_DIM + PART_TAIL)


@triton.jit(do_not_specialize=["rows"])
def decode(
    qkv, out, parts, slots, positions, sees_until, prefixes, spans, rows, sinks, q_prep, k_prep, cache, heads,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, TRIM: tl.constexpr, STORE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attends to one split of one row's context. The grid is (KV head, the splits of all rows in order).

    With STORE, the program whose split ends in the new token first stores that token's K and V. If the cache cannot
    hold one of their values, that program's results are NaN, and they stay so through `merge`.
    """
    GROUP: tl.constexpr = heads.QUERIES // heads.KV
    kv_head = tl.program_id(0)
    if spans is None:
        row, split, splits = own_split(slots, positions, prefixes, None, rows, heads, KEYS=KEYS, SPLITS=SPLITS)
    else:
        if place_in_tile(spans, tl.maximum(tl.program_id(1) - SPLITS, 0), rows) > 0:
            await_inputs(OVERLAP)
            return
        row, split, splits = _own_split_of_spans(slots, positions, spans, rows, heads, KEYS=KEYS, SPLITS=SPLITS)
    slot = tl.load(slots + row, row < rows, -1)
    position = tl.load(positions + row, row < rows, 0)
    last_token = 0
    if spans is not None:
        count = rows_in_tile(spans, slots, row, rows, QUERIES)
        slot = tl.where(count > 0, slot, -1)
        last_token = count - 1
    await_inputs(OVERLAP)
    if slot < 0:
        return
    blocks = block_table(cache, slot)
    start = first_seen(position, heads, KEYS) if prefixes is None else shared_positions(prefixes, row, row < rows)
    end = position + last_token + 1
    if sees_until is not None:
        end = tl.maximum(end, tl.load(sees_until + row + last_token))
    split_length = tl.cdiv(end - start, splits * KEYS) * KEYS
    start += split * split_length
    stop = tl.minimum(start + split_length, end)

    if spans is None:
        place = tl.arange(0, QUERIES)[:, None]
        q_head = kv_head * GROUP + place
        live = place < GROUP
        query_row = row
        query_position = position
    else:
        token, q_head, live = tile_queries(count, kv_head, heads, QUERIES)
        query_row = row + token
        query_position = position + token
    qkv_row = qkv + query_row * heads.IN_ROW * heads.DIM
    channel = tl.arange(0, heads.PADDED_DIM)[None, :]
    rotated_as = rope_positions(q_prep, query_row, query_position)
    query = load_heads(qkv_row + q_head * heads.DIM, live, rotated_as, q_prep, heads).to(qkv.dtype.element_ty)
    if STORE:
        own_head = tl.zeros([1, 1], tl.int32) + kv_head
        has_new_token = (own_head >= 0) & (start <= position) & (position < stop)
        overflowed = store_heads(
            qkv_row=qkv_row, row=row, kv_head=own_head, live=has_new_token, position=position,
            k_prep=k_prep, cache=cache, blocks=blocks, heads=heads,
        )  # fmt: skip
        tl.debug_barrier()  # Other threads read what was stored.
    softmax = accumulate(
        empty_softmax(QUERIES, heads), query, positions=query_position, start=start, stop=stop, kv_head=kv_head,
        cache=cache, blocks=blocks, descriptor=None, heads=heads, KEYS=KEYS, MASKED=True, TRIM=TRIM,
        ahead=None if sees_until is None else tl.maximum(tl.load(sees_until + query_row) - 1 - query_position, 0),
    )  # fmt: skip
    if prefixes is not None:
        softmax = join_parts(
            softmax, prefixes, row=row, token=0, split=split, splits=splits, q_head=q_head, live=live, heads=heads
        )
    if sinks is not None:
        softmax = join_sinks(softmax, sinks, q_head, live & (split == 0))

    weighted, max_score, weight_sum = softmax
    weight_sum = tl.maximum(weight_sum, 1e-30)  # A split may be empty.
    result = gated(weighted * (1 / weight_sum)[:, None], qkv_row + q_head * heads.DIM, live, heads)
    if STORE:
        result = tl.where(overflowed, float("nan"), result)
    if splits == 1:
        tl.store(out + (query_row * heads.QUERIES + q_head) * heads.DIM + channel, result, unpadded(live, heads))
    else:
        part = part_at(parts, query_row, q_head, split, heads)
        store_part(part, result, max_score=max_score, weight_sum=weight_sum, live=live, heads=heads)


@triton.jit(do_not_specialize=["rows"])
def merge(
    parts, out, slots, positions, prefixes, spans, rows, heads,
    KEYS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Joins the parts of each row that `decode` has split. The grid is (query head, row)."""
    q_head = tl.program_id(0)
    row = tl.program_id(1)
    split = tl.arange(0, MOST_SPLITS)
    channel = tl.arange(0, heads.PADDED_DIM)
    split_counts = count_splits(slots, positions, prefixes, spans, rows=rows, heads=heads, KEYS=KEYS, SPLITS=SPLITS)
    splits = _splits_of(row if spans is None else row - place_in_tile(spans, row, rows), split_counts)
    await_inputs(OVERLAP)
    if splits > 1:
        part = part_at(parts, row, q_head, split, heads)
        log_sum_exps = tl.load(part + heads.PADDED_DIM, split < splits, -float("inf"))
        results = tl.load(part[:, None] + channel[None, :], split[:, None] < splits, 0.0)
        weights = tl.exp2(log_sum_exps - tl.max(log_sum_exps))
        merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (row * heads.QUERIES + q_head) * heads.DIM + channel, merged, channel < heads.DIM)
