"""The delta net for prompts, in four kernels that each take the batch's rows in tiles.

A token's correction to the state depends on the corrections before it. Within a tile that is a triangular system, which
does not involve the state, so `delta_solve` inverts it for all tiles at once. `delta_scan` then carries each chunk's
state through its tiles with five products each. That is the one serial part, so it is split by V's channels, and leaves
the norm to `delta_finish`. A tile may hold parts of several chunks, which never see each other.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..attention.kv import LARGEST_KV
from ..launch import await_inputs
from ..pointwise import silu
from .heads import (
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


class Rows(NamedTuple):
    """A batch's, of which the first few may be decodes."""

    slots: Tensor
    positions: Tensor
    decode_slots: Tensor


Tiled: TypeAlias = Tensor | TensorDescriptor  # a matrix of whole tiles, with TMA where the GPU has it


class Solved(NamedTuple):
    """By head, then tile. A row's *surprise* is its V, less what the state at its tile's start gives for its K."""

    mixing: Tiled  # [row, row of its tile]: the row's correction is this mix of the surprises
    scores: Tiled  # likewise: its query against each key, decayed between them
    since_start: Tiled  # float32 [tile, row]: the decay from the tile's start, or the chunk's, up to and with this row
    to_end: Tiled  # and from there to the end of either


@triton.jit
def _load(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH):
    """Triton's own stand-in for TMA would load one value at a time."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, column])
    else:
        rows = (row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        return tl.load(matrix + rows * WIDTH + column + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _queries_and_keys(convolved, first, head, net, TILE: tl.constexpr):
    queries = _load(convolved, first, column_of(QUERY, head, net), TILE, net.DIM, conv_width(net))
    return queries, _load(convolved, first, column_of(KEY, head, net), TILE, net.DIM, conv_width(net))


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
    index, first = tl.program_id(0), tl.program_id(1) * TILE
    kind = tl.minimum(index // net.KEY_HEADS, VALUE)
    row, columns = first + tl.arange(0, TILE)[:, None], index * net.DIM + tl.arange(0, net.DIM)[None, :]
    given, total = projected + row.to(tl.int64) * net.WIDTH + columns, tl.zeros([TILE, net.DIM], tl.float32)
    last = first + TILE - 1
    inside_a_chunk = _in_batch(batch, last, _chunk_slots(batch, last, rows, decodes), TILE - 1 + CONV_HISTORY)
    await_inputs(OVERLAP)
    if inside_a_chunk:  # as most are. Masks would cost more than the sums
        for back in tl.static_range(CONV_HISTORY + 1):
            total += tl.load(given - back * net.WIDTH) * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    else:
        head = (index - kind * net.KEY_HEADS) * tl.where(kind < VALUE, net.HEADS // net.KEY_HEADS, 1)  # that keeps it
        slot, position = _chunk_slots(batch, row, rows, decodes), tl.load(batch.positions + row, row < rows, 0)
        for back in range(CONV_HISTORY + 1):
            in_batch = _in_batch(batch, row, slot, back)
            kept = (slot >= 0) & ~in_batch & (position >= back)
            inputs = tl.load(kept_inputs(memory, slot, inputs_at, head, position - back, kind, kept, net), kept, 0.0)
            inputs += tl.load(given - back * net.WIDTH, in_batch, 0.0)
            total += inputs * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    heads = _finite(silu(total))
    if kind < VALUE:
        heads = unit(heads) * tl.where(kind == QUERY, net.DIM**-0.5, 1.0)
    tl.store(convolved + row.to(tl.int64) * conv_width(net) + columns, heads)


@triton.jit(do_not_specialize=["rows", "decodes"])
def delta_solve(projected, convolved, solved, batch, rows, decodes, net, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    head, first = tl.program_id(0), tl.program_id(1) * TILE
    row = first + tl.arange(0, TILE)
    slot = _chunk_slots(batch, row, rows, decodes)
    await_inputs(OVERLAP)
    if tl.max(slot) < 0:
        return
    queries, keys = _queries_and_keys(convolved, first, head, net, TILE)
    live, gates = slot >= 0, projected + row.to(tl.int64) * net.WIDTH + strength_column(head, net)
    strengths = tl.sigmoid(_finite(tl.load(gates, live, 0.0)))
    decays = _finite(tl.load(gates + net.HEADS, live, 0.0))
    decays = log_decay(decays, tl.load(net.decay_rates + head), tl.load(net.decay_biases + head))
    since_start, _ = tl.associative_scan((decays, slot), 0, _add_within_chunk)
    from_here, _ = tl.associative_scan((decays, slot), 0, _add_within_chunk, reverse=True)
    place = (head * tl.num_programs(1) * TILE + row).to(tl.int64)
    tl.store(solved.since_start + place, tl.exp(since_start))
    tl.store(solved.to_end + place, tl.exp(from_here - decays))

    sees = (slot[:, None] == slot[None, :]) & (row[:, None] >= row[None, :])
    between = tl.where(sees, tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0)), 0.0)
    square = place[:, None] * TILE + tl.arange(0, TILE)[None, :]
    tl.store(solved.scores + square, _product(queries, keys.T) * between)
    overlaps = _product(keys, keys.T) * between * strengths[:, None]
    tl.store(solved.mixing + square, _inverse(overlaps, keys.dtype.is_fp32()) * strengths[None, :])


@triton.jit
def _add_within_chunk(total, its_slot, value, slot):
    return tl.where(its_slot == slot, total + value, value), slot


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
    projected, heads, values, mixing, scores, since_start, to_end, out, batch, chunks, most_chunks, tiles, states_at,
    inputs_at, memory, net,
    TILE: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program has some channels of one head's V. Those that have the same share out the chunks.

    `heads` and `values` are both the convolved rows, in tiles of different widths. The four parts of a `Solved` come
    one by one, since Triton 3.6 cannot launch a kernel with a TMA descriptor inside a tuple.
    """
    solved = mixing, scores, since_start, to_end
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
            live, v_column = (row >= first) & (row < first + count), column_of(VALUE, head, net) + first_channel
            queries, keys = _queries_and_keys(heads, tile * TILE, head, net, TILE)
            own_values = _load(values, tile * TILE, v_column, TILE, CHANNELS, conv_width(net))
            state, recalled = _take_tile(state, queries, keys, own_values, solved, head * tiles + tile, live)
            results = out + (row[:, None].to(tl.int64) * net.HEADS + head) * net.DIM + channel[None, :]
            tl.store(results, recalled.T, live[:, None])
        tl.store(stored, state.T)
        for own in range(tl.maximum(count - CONV_HISTORY, 0), tl.where(first_channel == 0, count, 0)):
            kind = tl.arange(0, INPUT_ROWS)[:, None]
            inputs = load_inputs(projected + (first + own).to(tl.int64) * net.WIDTH, head, net)
            tl.store(kept_inputs(memory, slot, inputs_at, head, position + own, kind, kind >= 0, net), inputs)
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
def _take_tile(state, queries, keys, values, solved, tile, live):
    """All is transposed here, so that the state is on the left of its products and can stay in registers."""
    DTYPE: tl.constexpr = keys.dtype
    TILE: tl.constexpr = keys.shape[0]
    mixing, scores = [_load(each, tile * TILE, 0, TILE, TILE, TILE) for each in (solved[0], solved[1])]
    since_start, to_end = [_load(each, tile, 0, 1, TILE, TILE) for each in (solved[2], solved[3])]
    before = state.to(DTYPE)
    whole_decay = tl.min(tl.where(live[None, :], since_start, 1.0), 1, keep_dims=True)
    expected, recalled = _product(before, keys.T), _product(before, queries.T)
    corrections = _product((expected * -since_start).to(DTYPE), mixing.T, _product(values.T, mixing.T))
    corrections = tl.where(live[None, :], corrections, 0.0)
    recalled = _product(corrections.to(DTYPE), scores.T, recalled * since_start)
    return _product((corrections * to_end).to(DTYPE), keys, state * whole_decay), recalled
