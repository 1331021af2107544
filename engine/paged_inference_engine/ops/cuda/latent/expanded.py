"""These kernels attend for a long chunk in the expanded form, with a key and a value for each head.

Those are made anew for each chunk, a *piece* of its context at a time, which bounds their memory. A row's result and
log-sum-exp are carried from one piece to the next. One launch serves the pieces of several chunks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import records
from ..attention.kv import block_table
from ..attention.loop import LOG2_E, weigh
from ..launch import await_inputs
from .absorbed import load_padded, query_scales
from .rows import kept_at

PIECE_ALIGNMENT = tl.constexpr(records.PIECE_ALIGNMENT)
PIECE_CELLS = tl.constexpr(records.PIECE_CELLS)


class Columns(NamedTuple):
    """Describes some channels of each head, in a matrix that has a row for each position of a piece."""

    ROW_STRIDE: tl.constexpr
    HEAD_STRIDE: tl.constexpr
    FIRST: tl.constexpr
    DIM: tl.constexpr
    PADDED_DIM: tl.constexpr


class HeadColumns(NamedTuple):
    """Says where keys and values lie. A tile's sides are powers of two, so 192 plain channels are 128 and 64 more."""

    plain_keys: Columns
    more_plain_keys: Columns  # They may have no channels.
    shared_keys: Columns
    head_values: Columns


@triton.jit
def _read_piece(pieces, index):
    """Returns the fields of one `Piece`, in their order."""
    cells = pieces + index * PIECE_CELLS
    slot = tl.load(cells)
    first_row = tl.load(cells + 1)
    rows = tl.load(cells + 2)
    chunk_start = tl.load(cells + 3)
    start = tl.load(cells + 4)
    length = tl.load(cells + 5)
    offset = tl.load(cells + 6)
    return slot, first_row, rows, chunk_start, start, length, offset


@triton.jit
def gather_latents(gathered, pieces, cache, heads, rope_heads, KEYS: tl.constexpr, OVERLAP: tl.constexpr):
    """Copies each piece out of its pages, and pads it with zeros. The grid is (run of KEYS positions, piece)."""
    KEPT_DIM: tl.constexpr = heads.DIM + rope_heads.DIM
    slot, _, _, _, start, length, offset = _read_piece(pieces, tl.program_id(1))
    first = tl.program_id(0) * KEYS
    key = tl.arange(0, KEYS)[:, None]
    live = first + key < length
    position = start + tl.where(first < length, first, 0)  # The block table may end before the padding does.
    sources = kept_at(cache, block_table(cache, slot), position, heads, rope_heads) + key * KEPT_DIM
    targets = gathered + (offset + first + key) * KEPT_DIM
    await_inputs(OVERLAP)
    if first < tl.cdiv(length, PIECE_ALIGNMENT) * PIECE_ALIGNMENT:
        _copy(sources, targets, live, heads)
        _copy(sources + heads.DIM, targets + heads.DIM, live, rope_heads)


@triton.jit
def _copy(sources, targets, live, heads):
    """Rows that are not `live` become zeros."""
    channel = tl.arange(0, heads.PADDED_DIM)[None, :]
    tl.store(targets + channel, load_padded(sources, live, heads), channel < heads.DIM)


@triton.jit
def _load_tile(source, columns, head, first, KEYS: tl.constexpr):
    """Reads KEYS rows from `first` on. Channels past DIM are finite."""
    column = head * columns.HEAD_STRIDE + columns.FIRST
    if isinstance(source, tl.tensor_descriptor):
        return source.load([first, column])
    else:
        key = first + tl.arange(0, KEYS)[:, None]
        return load_padded(source + key.to(tl.int64) * columns.ROW_STRIDE + column, key >= 0, columns)


@triton.jit
def _accumulate(
    softmax, query, scales, last_seen, start, stop, sources, columns, offset, head, heads,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Folds a piece's positions from `start` to `stop` into an online softmax. If MASKED, it heeds `last_seen`."""
    weighted, max_score, weight_sum = softmax
    plain, more_plain, rotated = query
    plain_keys, more_plain_keys, shared_keys, head_values = sources
    for done in range(0, stop - start, KEYS):
        first = start + done
        keys = _load_tile(plain_keys, columns.plain_keys, head, offset + first, KEYS)
        scores = tl.dot(plain, keys.T, input_precision="ieee")
        if columns.more_plain_keys.DIM:
            keys = _load_tile(more_plain_keys, columns.more_plain_keys, head, offset + first, KEYS)
            scores = tl.dot(more_plain, keys.T, scores, input_precision="ieee")
        keys = _load_tile(shared_keys, columns.shared_keys, head, offset + first, KEYS)
        scores = tl.dot(rotated, keys.T, scores, input_precision="ieee")
        if scales is not None:
            scores *= scales
        if MASKED:
            scores = tl.where(tl.arange(0, KEYS)[None, :] <= last_seen - first, scores, -float("inf"))
        weights, rescale, max_score, weight_sum = weigh(scores, max_score, weight_sum, LOG2_E * heads.SCALE)
        values = _load_tile(head_values, columns.head_values, head, offset + first, KEYS)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None], input_precision="ieee")
    return weighted, max_score, weight_sum


@triton.jit
def expanded_prefill(
    new, queries, plain_keys, more_plain_keys, shared_keys, head_values, columns, out, log_sum_exps,
    pieces, heads, rope_heads, QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attends for each piece's rows to it. The grid is (head, run of QUERIES rows, piece), with the last run first.

    Keys and values each come from a matrix or from a TMA descriptor of it. Triton cannot pass one inside a tuple.
    """
    sources = plain_keys, more_plain_keys, shared_keys, head_values
    _, first_row, rows, chunk_start, piece_start, length, offset = _read_piece(pieces, tl.program_id(2))
    head = tl.program_id(0)
    done = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES
    token = tl.minimum(done + tl.arange(0, QUERIES)[:, None], rows - 1)  # Padding repeats the last row.
    live = done + tl.arange(0, QUERIES)[:, None] < rows
    row = (first_row + token).to(tl.int64)
    place = row * heads.QUERIES + head
    ahead_of_piece = chunk_start - piece_start
    stop = tl.minimum(ahead_of_piece + tl.minimum(done + QUERIES, rows), length)
    await_inputs(OVERLAP)
    if (stop <= 0) | (done >= rows):
        return
    plain_starts = new.queries + row * new.QUERIES_STRIDE + head * (new.PLAIN_DIM + rope_heads.DIM)
    plain = load_padded(plain_starts, live, columns.plain_keys)
    more_plain = plain
    if columns.more_plain_keys.DIM:
        more_plain = load_padded(plain_starts + columns.plain_keys.DIM, live, columns.more_plain_keys)
    query = plain, more_plain, load_padded(queries.rotated + place * rope_heads.DIM, live, rope_heads)
    scales = None if queries.scales is None else query_scales(queries, row, chunk_start + token)

    results = out + place * columns.head_values.DIM
    carries = live & (piece_start > 0)
    weighted = load_padded(results, carries, columns.head_values).to(tl.float32)
    max_score = tl.load(log_sum_exps + place, carries, -1e30).reshape(QUERIES)
    softmax = weighted, max_score, tl.where(carries, 1.0, 0.0).reshape(QUERIES)
    last_seen = tl.minimum(ahead_of_piece + token, length - 1)
    masked_start = tl.maximum(tl.minimum(ahead_of_piece + done + 1, length), 0) // KEYS * KEYS
    softmax = _accumulate(
        softmax, query, scales, last_seen, start=0, stop=masked_start,
        sources=sources, columns=columns, offset=offset, head=head, heads=heads, KEYS=KEYS, MASKED=False,
    )  # fmt: skip
    weighted, max_score, weight_sum = _accumulate(
        softmax, query, scales, last_seen, start=masked_start, stop=stop,
        sources=sources, columns=columns, offset=offset, head=head, heads=heads, KEYS=KEYS, MASKED=True,
    )  # fmt: skip

    channel = tl.arange(0, columns.head_values.PADDED_DIM)[None, :]
    tl.debug_barrier()  # Other threads read what was carried.
    tl.store(results + channel, weighted * (1 / weight_sum)[:, None], live & (channel < columns.head_values.DIM))
    tl.store(log_sum_exps + place, (max_score + tl.log2(weight_sum))[:, None], live)
