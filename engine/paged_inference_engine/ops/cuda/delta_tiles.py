"""The delta net for prompts, in four kernels that each take the batch's rows in tiles.

A token's correction to the state depends on the corrections before it. Within a tile that is a triangular system, which
does not involve the state, so `delta_solve` inverts it for all tiles at once. `delta_scan` then carries each chunk's
state through its tiles with five products each. That is the one serial part, so it is split by V's channels, and leaves
the norm to `delta_finish`. A tile may hold parts of several chunks, which never see each other.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .delta_heads import (
    CONV_HISTORY,
    INPUT_ROWS,
    KEY,
    QUERY,
    VALUE,
    column_of,
    conv_weights,
    conv_width,
    finished,
    kept_inputs,
    load_inputs,
    log_decay,
    output_gate_column,
    state_of,
    strength_column,
    unit,
)
from .kv import LARGEST_KV
from .launch import await_inputs
from .pointwise import silu


class Rows(NamedTuple):
    """A batch's, of which the first few may be decodes."""

    slots: Tensor
    positions: Tensor
    decode_slots: Tensor


class Solved(NamedTuple):
    """By [head, row]. A row's *surprise* is its V, less what the state at its tile's start gives for its K."""

    mixing: Tensor  # [..., row of the tile]: the row's correction is this mix of the surprises
    scores: Tensor  # likewise: its query against each key, decayed between them
    since_start: Tensor  # float32: the decay from the tile's start, or the chunk's, up to and with this row
    to_end: Tensor  # and from there to the end of either


@triton.jit
def _chunk_slots(batch, row, rows, decodes):
    """-1 for a decode, and for padding."""
    decoding = tl.load(batch.decode_slots + row, row < decodes, -1) >= 0
    return tl.where(decoding, -1, tl.load(batch.slots + row, row < rows, -1))


@triton.jit
def _in_batch(batch, row, slot, back):
    """Whether the row that far back is of the same chunk."""
    return (slot >= 0) & (tl.load(batch.slots + row - back, (slot >= 0) & (row >= back), -1) == slot)


@triton.jit
def _finite(x):
    """Chunks that share a tile are kept apart by factors of zero, which would not stop a NaN."""
    return tl.where(tl.abs(x) <= LARGEST_KV, x, 0.0).to(tl.float32)


@triton.jit
def _product(left, right, add_to=None):
    return tl.dot(left, right, add_to, input_precision="ieee")


@triton.jit(do_not_specialize=["rows", "decodes", "inputs_at"])
def delta_convolve(
    projected, convolved, batch, rows, decodes, inputs_at, memory, net, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    """A program makes one head of Q, K or V. The tokens before a chunk's first row come from its memory."""
    index, row = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    kind = tl.minimum(index // net.KEY_HEADS, VALUE)
    head = (index - kind * net.KEY_HEADS) * tl.where(kind < VALUE, net.HEADS // net.KEY_HEADS, 1)  # one that keeps it
    slot, position = _chunk_slots(batch, row, rows, decodes), tl.load(batch.positions + row, row < rows, 0)
    live, columns = slot >= 0, index * net.DIM + tl.arange(0, net.DIM)[None, :]
    given, total = projected + row.to(tl.int64) * net.WIDTH + columns, tl.zeros([TILE, net.DIM], tl.float32)
    opens_chunk = tl.max((live & ~_in_batch(batch, row, slot, CONV_HISTORY)).to(tl.int32)) > 0
    await_inputs(OVERLAP)
    for back in tl.static_range(CONV_HISTORY + 1):
        inputs = tl.load(given - back * net.WIDTH, _in_batch(batch, row, slot, back), 0.0).to(tl.float32)
        total += inputs * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    if opens_chunk:
        for back in tl.static_range(1, CONV_HISTORY + 1):
            kept = live & ~_in_batch(batch, row, slot, back) & (position >= back)
            inputs = tl.load(kept_inputs(memory, slot, inputs_at, head, position - back, kind, kept, net), kept, 0.0)
            total += inputs * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    heads = _finite(silu(total))
    if kind < VALUE:
        heads = unit(heads) * tl.where(kind == QUERY, net.DIM**-0.5, 1.0)
    tl.store(convolved + row.to(tl.int64) * conv_width(net) + columns, heads, live)


@triton.jit(do_not_specialize=["rows", "decodes"])
def delta_solve(projected, convolved, solved, batch, rows, decodes, net, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    head, row = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = _chunk_slots(batch, row, rows, decodes)
    await_inputs(OVERLAP)
    if tl.max(slot) < 0:
        return
    live, gates = slot >= 0, projected + row.to(tl.int64) * net.WIDTH + strength_column(head, net)
    strengths = tl.sigmoid(_finite(tl.load(gates, live, 0.0)))
    decays = _finite(tl.load(gates + net.HEADS, live, 0.0))
    decays = log_decay(decays, tl.load(net.decay_rates + head), tl.load(net.decay_biases + head))[None, :]
    together = slot[:, None] == slot[None, :]
    sees = together & (row[:, None] >= row[None, :])
    since_start = tl.sum(tl.where(sees, decays, 0.0), 1)
    place = (head * tl.num_programs(1) * TILE + row).to(tl.int64)
    tl.store(solved.since_start + place, tl.exp(since_start))
    tl.store(solved.to_end + place, tl.exp(tl.sum(tl.where(together & ~sees, decays, 0.0), 1)))
    between = tl.where(sees, tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0)), 0.0)

    heads = convolved + row[:, None].to(tl.int64) * conv_width(net) + tl.arange(0, net.DIM)[None, :]
    queries = tl.load(heads + column_of(QUERY, head, net), live[:, None], 0.0)
    keys = tl.load(heads + column_of(KEY, head, net), live[:, None], 0.0)
    square = place[:, None] * TILE + tl.arange(0, TILE)[None, :]
    tl.store(solved.scores + square, _product(queries, keys.T) * between)
    overlaps = _product(keys, keys.T) * between * strengths[:, None]
    tl.store(solved.mixing + square, _inverse(overlaps, keys.dtype.is_fp32()) * strengths[None, :])


@triton.jit
def _inverse(matrix, EXACT: tl.constexpr):
    """Of the identity plus what lies below the diagonal of `matrix`. Each round doubles the inverted blocks."""
    SIDE: tl.constexpr = matrix.shape[0]
    DTYPE: tl.constexpr = tl.float32 if EXACT else tl.float16  # the entries are near 1, and bfloat16 has too few bits
    down, across = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    apart = tl.where(down > across, down ^ across, 0)  # its top bit is the size of the two blocks that an entry joins
    inverse = tl.where(down == across, 1.0, tl.where(apart == 1, -matrix, 0.0))
    size = 2
    while size < SIDE:
        joining, rounded = tl.where((apart >= size) & (apart < 2 * size), matrix, 0.0).to(DTYPE), inverse.to(DTYPE)
        inverse -= _product(_product(rounded, joining).to(DTYPE), rounded)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["most_chunks", "tiles", "states_at", "inputs_at"])
def delta_scan(
    projected, convolved, solved, out, batch, chunks, most_chunks, tiles, states_at, inputs_at, memory, net,
    TILE: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program has some channels of one head's V. Those that have the same share out the chunks."""
    SPLITS: tl.constexpr = net.DIM // CHANNELS
    head, first_channel = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS * CHANNELS
    index, channel = tl.program_id(1), first_channel + tl.arange(0, CHANNELS)
    count = tl.load(chunks + 2 * index + 1)
    await_inputs(OVERLAP)
    while count > 0:
        first = tl.load(chunks + 2 * index)
        slot, position = tl.load(batch.slots + first), tl.load(batch.positions + first)
        stored = state_of(memory, slot, states_at, head, channel, net)
        state = tl.load(stored, position > 0, 0.0).T
        for tile in range(first // TILE, tl.cdiv(first + count, TILE)):
            row = tile * TILE + tl.arange(0, TILE)
            live, place = (row >= first) & (row < first + count), (head * tiles * TILE + row).to(tl.int64)
            state, recalled = _take_tile(state, convolved, solved, row, live, place, head, channel, net)
            results = out + (row[:, None].to(tl.int64) * net.HEADS + head) * net.DIM + channel[None, :]
            tl.store(results, recalled.T, live[:, None])
        tl.store(stored, state.T)
        for last in range(tl.maximum(count - CONV_HISTORY, 0), tl.where(first_channel == 0, count, 0)):
            kind = tl.arange(0, INPUT_ROWS)[:, None]
            inputs = load_inputs(projected + (first + last).to(tl.int64) * net.WIDTH, head, net)
            tl.store(kept_inputs(memory, slot, inputs_at, head, position + last, kind, kind >= 0, net), inputs)
        index += tl.num_programs(1)
        count = tl.load(chunks + 2 * index + 1, index < most_chunks, 0)


@triton.jit(do_not_specialize=["rows", "decodes"])
def delta_finish(projected, out, batch, rows, decodes, net, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    head, row = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    live, channel = _chunk_slots(batch, row, rows, decodes) >= 0, tl.arange(0, net.DIM)[None, :]
    await_inputs(OVERLAP)
    results = out + (row.to(tl.int64) * net.HEADS + head) * net.DIM + channel
    gates = tl.load(projected + row.to(tl.int64) * net.WIDTH + output_gate_column(head, net) + channel, live, 0.0)
    tl.store(results, finished(tl.load(results, live, 0.0).to(tl.float32), gates, net), live)


@triton.jit
def _take_tile(state, convolved, solved, row, live, place, head, channel, net):
    """All is transposed here, so that the state is on the left of its products and can stay in registers."""
    DTYPE: tl.constexpr = convolved.dtype.element_ty
    starts = convolved + row[:, None].to(tl.int64) * conv_width(net)
    heads = starts + tl.arange(0, net.DIM)[None, :]
    square = place[:, None] * row.shape[0] + tl.arange(0, row.shape[0])[None, :]
    keys = tl.load(heads + column_of(KEY, head, net), live[:, None], 0.0)
    values = tl.load(starts + column_of(VALUE, head, net) + channel[None, :], live[:, None], 0.0)
    queries = tl.load(heads + column_of(QUERY, head, net), live[:, None], 0.0)
    since_start, before = tl.load(solved.since_start + place), state.to(DTYPE)

    surprises = values.T - _product(before, keys.T) * since_start[None, :]
    corrections = _product(surprises.to(DTYPE), tl.load(solved.mixing + square).T)
    recalled = _product(before, queries.T) * since_start[None, :]
    recalled = _product(corrections.to(DTYPE), tl.load(solved.scores + square).T, recalled)
    whole_decay = tl.min(tl.where(live, since_start, 1.0))
    lasting = corrections * tl.load(solved.to_end + place)[None, :]
    return _product(lasting.to(DTYPE), keys, state * whole_decay), recalled
