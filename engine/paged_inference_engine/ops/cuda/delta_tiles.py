"""The delta net for prompts, a tile of the batch's rows at a time.

A token's correction to the state depends on the corrections before it. Within a tile that is a triangular system, which
`delta_solve` solves for all tiles at once, as far as it can without the state. `delta_scan` then carries each chunk's
state through its tiles with four products each. A tile may hold the ends of several chunks, which never see each other.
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
    finished,
    head_row,
    input_row,
    load_inputs,
    log_decay,
    memory_rows,
    output_gate_column,
    strength_column,
    unit,
)
from .kv import LARGEST_KV
from .launch import await_inputs
from .pointwise import silu


class Solved(NamedTuple):
    """By [row, head]. With S the state where a row's tile starts, its correction is `values` - S `probes`."""

    values: Tensor
    probes: Tensor
    queries: Tensor  # decayed from the tile's start
    keys: Tensor  # decayed to its end
    scores: Tensor  # of the row's query against each key of the tile, decayed between them
    log_decays: Tensor  # float32, from the tile's start to its end


@triton.jit(do_not_specialize=["rows", "decodes", "first_row"])
def delta_solve(
    projected, solved, slots, positions, rows, decode_slots, decodes, first_row, memory, net,
    TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    slot = tl.where(tl.load(decode_slots + row, row < decodes, -1) < 0, tl.load(slots + row, row < rows, -1), -1)
    live, position = slot >= 0, tl.load(positions + row, row < rows, 0)
    await_inputs(OVERLAP)
    if tl.max(slot) < 0:
        return
    DTYPE: tl.constexpr = projected.dtype.element_ty
    starts, start = projected + row.to(tl.int64) * net.WIDTH, head_row(first_row, head, memory, net)
    strengths = tl.sigmoid(_finite(tl.load(starts + strength_column(head, net), live, 0.0)))
    decays = _finite(tl.load(starts + strength_column(head, net) + net.HEADS, live, 0.0))
    decays = log_decay(decays, tl.load(net.decay_rates + head), tl.load(net.decay_biases + head))
    together = slot == slot.T
    sees = together & (row >= row.T)
    since_start = tl.sum(tl.where(sees, decays.T, 0.0), 1, keep_dims=True)
    to_end = tl.sum(tl.where(together & ~sees, decays.T, 0.0), 1, keep_dims=True)
    between = tl.where(sees, tl.exp(tl.minimum(since_start - since_start.T, 0.0)), 0.0)
    place = row.to(tl.int64) * net.HEADS + head
    at = place * net.DIM + tl.arange(0, net.DIM)[None, :]
    tl.store(solved.log_decays + place, since_start + to_end, live)

    keys = unit(_convolved(KEY, starts, slots + row, slot, position, row, head, start, memory, net))
    tl.store(solved.keys + at, keys * tl.exp(to_end), live)
    keys = keys.to(DTYPE)
    queries = unit(_convolved(QUERY, starts, slots + row, slot, position, row, head, start, memory, net))
    queries *= net.DIM**-0.5
    tl.store(solved.queries + at, queries * tl.exp(since_start), live)
    scores = _product(queries.to(DTYPE), keys.T) * between
    tl.store(solved.scores + place * TILE + tl.arange(0, TILE)[None, :], scores, live)

    mixing = _inverse(_product(keys, keys.T) * between * strengths, DTYPE == tl.float32) * strengths.T
    tl.store(solved.probes + at, _product((mixing * tl.exp(since_start.T)).to(DTYPE), keys), live)
    values = _convolved(VALUE, starts, slots + row, slot, position, row, head, start, memory, net)
    tl.store(solved.values + at, _product(mixing.to(DTYPE), values.to(DTYPE)), live)


@triton.jit
def _convolved(KIND: tl.constexpr, starts, its_slot, slot, position, row, head, start, memory, net):
    """[TILE, DIM]. The tokens before a chunk's first row come from its memory."""
    columns, live = column_of(KIND, head, net) + tl.arange(0, net.DIM)[None, :], slot >= 0
    total = tl.load(starts + columns, live, 0.0) * conv_weights(CONV_HISTORY, columns, columns >= 0, net)
    for back in tl.static_range(1, CONV_HISTORY + 1):
        in_batch = live & (tl.load(its_slot - back, live & (row >= back), -1) == slot)
        in_memory = live & ~in_batch & (position >= back)
        inputs = tl.load(starts - back * net.WIDTH + columns, in_batch, 0.0).to(tl.float32)
        if tl.max(in_memory.to(tl.int32)):
            kept = memory_rows(memory, slot, input_row(start, position - back, KIND, memory, net), in_memory, net)
            inputs += tl.load(kept, in_memory, 0.0)
        total += inputs * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    return _finite(silu(total))


@triton.jit
def _finite(x):
    """Chunks that share a tile are kept apart by factors of zero, which would not stop a NaN."""
    return tl.where(tl.abs(x) <= LARGEST_KV, x, 0.0).to(tl.float32)


@triton.jit
def _inverse(matrix, EXACT: tl.constexpr):
    """Of the identity plus what lies below the diagonal of `matrix`. Each round doubles the blocks that are inverted."""
    SIDE: tl.constexpr = matrix.shape[0]
    PRECISION: tl.constexpr = "ieee" if EXACT else "tf32"
    down, across = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    apart = tl.where(down > across, down ^ across, 0)  # its top bit is the size of the two blocks that an entry joins
    inverse = tl.where(down == across, 1.0, tl.where(apart == 1, -matrix, 0.0))
    size = 2
    while size < SIDE:
        joining = tl.where((apart >= size) & (apart < 2 * size), matrix, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision=PRECISION), inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit
def _product(left, right):
    return tl.dot(left, right, input_precision="ieee")


@triton.jit(do_not_specialize=["most_chunks", "first_row"])
def delta_scan(
    projected, out, solved, chunks, most_chunks, slots, positions, first_row, memory, net,
    TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The programs of one head share out the chunks."""
    head, index = tl.program_id(0), tl.program_id(1)
    count = tl.load(chunks + 2 * index + 1)
    await_inputs(OVERLAP)
    while count > 0:
        row = tl.load(chunks + 2 * index)
        slot, position, start = tl.load(slots + row), tl.load(positions + row), head_row(first_row, head, memory, net)
        channel, kind = tl.arange(0, net.DIM)[:, None], tl.arange(0, INPUT_ROWS)[:, None]
        state = tl.load(memory_rows(memory, slot, start + channel, channel >= 0, net), position > 0, 0.0)
        state = _through_tiles(state, projected, out, solved, row, row + count, head, net, TILE)
        tl.store(memory_rows(memory, slot, start + channel, channel >= 0, net), state)
        for last in range(tl.maximum(count - CONV_HISTORY, 0), count):
            inputs = load_inputs(projected + (row + last).to(tl.int64) * net.WIDTH, head, net)
            place = input_row(start, position + last, kind, memory, net)
            tl.store(memory_rows(memory, slot, place, kind >= 0, net), inputs)
        index += tl.num_programs(1)
        count = tl.load(chunks + 2 * index + 1, index < most_chunks, 0)


@triton.jit
def _through_tiles(state, projected, out, solved, first, stop, head, net, TILE: tl.constexpr):
    """Results have a column for each token, so that the state is on the left of its products and stays in registers."""
    DTYPE: tl.constexpr = projected.dtype.element_ty
    channel, gain = tl.arange(0, net.DIM)[None, :], tl.load(net.gain + tl.arange(0, net.DIM)[:, None])
    for tile in range(first // TILE, tl.cdiv(stop, TILE)):
        row = tile * TILE + tl.arange(0, TILE)[:, None]
        live, place = (row >= first) & (row < stop), row.to(tl.int64) * net.HEADS + head
        at, before = place * net.DIM + channel, state.to(DTYPE)
        expected = _product(before, tl.load(solved.probes + at, live, 0.0).T)
        corrections = (tl.load(solved.values + at, live, 0.0).T - expected).to(DTYPE)
        scores = tl.load(solved.scores + place * TILE + tl.arange(0, TILE)[None, :], live, 0.0)
        recalled = _product(before, tl.load(solved.queries + at, live, 0.0).T)
        recalled = tl.dot(corrections, scores.T, recalled, input_precision="ieee")
        decay = tl.exp(tl.load(solved.log_decays + tl.maximum(tile * TILE, first).to(tl.int64) * net.HEADS + head))
        state = tl.dot(corrections, tl.load(solved.keys + at, live, 0.0), state * decay, input_precision="ieee")
        output_gates = projected + row.to(tl.int64) * net.WIDTH + output_gate_column(head, net) + channel
        tl.store(out + at, finished(recalled, gain, tl.load(output_gates, live, 0.0).T, net).T, live)
    return state
