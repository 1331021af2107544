"""This is the chunkwise parallel form of the gated delta rule, for prefill. Four kernels take the rows in tiles.

The paper's "chunk" is a *tile* here, since a chunk is the part of a prompt that one step takes. A tile may hold parts
of several chunks, which never see each other.

1. `delta_convolve` makes Q, K and V.
2. A token's correction to the state depends on the corrections before it. Within a tile that is a triangular system,
   which does not involve the state, so `delta_solve` inverts it for all tiles at once. This is the UT transform.
3. `delta_scan` carries each chunk's state through its tiles. That is the one serial part, so it is split by V's
   channels.
4. `delta_finish` applies the gated norm, which needs all of a head's channels.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import await_inputs
from ..pointwise import silu
from ..states import chunk_slots, in_same_chunk
from .heads import (
    CONV_HISTORY,
    INPUT_ROWS,
    KEY,
    QUERY,
    VALUE,
    column_of,
    conv_weights,
    conv_width,
    gated_norm,
    kept_inputs,
    l2_normalized,
    load_inputs,
    log_decay,
    output_gate_column,
    state_of,
    strength_column,
)
from .tiles import finite, invert, product

Tiled: TypeAlias = Tensor | TensorDescriptor  # This is a matrix of whole tiles. TMA reads it where the GPU has that.


class Solved(NamedTuple):
    """Holds what `delta_solve` leaves for `delta_scan`, in the order of head and then tile.

    A row's *error* is its V, less what the state at its tile's start gives for its K. Where a chunk starts or ends
    inside a tile, the decays start or end there too.
    """

    mixing: Tensor  # [row, row of its tile]. The row's correction is this mix of the errors. The paper calls it T.
    scores: Tensor  # [row, row of its tile]. This is the row's query times each key, with the decay between them.
    since_start: Tensor  # float32 [tile, row]. This is the cumulative decay (gamma), up to and including the row.
    to_end: Tensor  # float32 [tile, row]. This is the decay from after the row to the tile's end.


@triton.jit
def _load(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH):
    """Reads a tile of a `Tiled` matrix. Without TMA, Triton's own stand-in for it would load one value at a time."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, column])
    else:
        rows = (row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        return tl.load(matrix + rows * WIDTH + column + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _queries_and_keys(convolved, first, head, net, TILE: tl.constexpr):
    queries = _load(convolved, first, column_of(QUERY, head, net), ROWS=TILE, COLUMNS=net.DIM, WIDTH=conv_width(net))
    keys = _load(convolved, first, column_of(KEY, head, net), ROWS=TILE, COLUMNS=net.DIM, WIDTH=conv_width(net))
    return queries, keys


@triton.jit(do_not_specialize=["rows", "decodes", "inputs_at"])
def delta_convolve(
    projected, convolved, batch, rows, decodes, inputs_at, cache, net, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    """Applies the causal convolution, SiLU and the L2 norm. Each program makes a tile of one head of Q, K or V.

    The tokens before a chunk's first row come from the inputs that its sequence has kept.
    """
    index = tl.program_id(0)
    first = tl.program_id(1) * TILE
    kind = tl.minimum(index // net.KEY_HEADS, VALUE)
    row = first + tl.arange(0, TILE)[:, None]
    columns = index * net.DIM + tl.arange(0, net.DIM)[None, :]
    given = projected + row.to(tl.int64) * net.WIDTH + columns
    total = tl.zeros([TILE, net.DIM], tl.float32)
    last = first + TILE - 1
    inside_a_chunk = in_same_chunk(batch, last, chunk_slots(batch, last, rows, decodes), TILE - 1 + CONV_HISTORY)
    await_inputs(OVERLAP)
    if inside_a_chunk:  # Most tiles are, and masks would cost them more than the sums do.
        for back in tl.static_range(CONV_HISTORY + 1):
            total += tl.load(given - back * net.WIDTH) * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    else:
        # Each head that shares a Q or K keeps a copy of its inputs. This reads the first one's.
        head = (index - kind * net.KEY_HEADS) * tl.where(kind < VALUE, net.HEADS // net.KEY_HEADS, 1)
        slot = chunk_slots(batch, row, rows, decodes)
        position = tl.load(batch.positions + row, row < rows, 0)
        for back in range(CONV_HISTORY + 1):
            in_batch = in_same_chunk(batch, row, slot, back)
            is_kept = (slot >= 0) & ~in_batch & (position >= back)
            kept = kept_inputs(
                cache, slot, inputs_at, head=head, position=position - back, kind=kind, live=is_kept, net=net
            )
            inputs = tl.load(kept, is_kept, 0.0)
            inputs += tl.load(given - back * net.WIDTH, in_batch, 0.0)
            total += inputs * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    heads = finite(silu(total))
    if kind < VALUE:
        heads = l2_normalized(heads) * tl.where(kind == QUERY, net.DIM**-0.5, 1.0)
    tl.store(convolved + row.to(tl.int64) * conv_width(net) + columns, heads)


@triton.jit(do_not_specialize=["rows", "decodes"])
def delta_solve(projected, convolved, solved, batch, rows, decodes, net, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    """Computes all of a tile that does not depend on the state, which is a `Solved`. The grid is (head, tile)."""
    head = tl.program_id(0)
    first = tl.program_id(1) * TILE
    row = first + tl.arange(0, TILE)
    slot = chunk_slots(batch, row, rows, decodes)
    await_inputs(OVERLAP)
    if tl.max(slot) < 0:
        return
    queries, keys = _queries_and_keys(convolved, first, head, net, TILE)
    live = slot >= 0
    gates = projected + row.to(tl.int64) * net.WIDTH + strength_column(head, net)
    betas = tl.sigmoid(finite(tl.load(gates, live, 0.0)))
    decay_inputs = finite(tl.load(gates + net.HEADS, live, 0.0))
    log_alphas = log_decay(decay_inputs, tl.load(net.decay_rates + head), tl.load(net.decay_biases + head))
    log_since_start, _ = tl.associative_scan((log_alphas, slot), 0, _add_within_chunk)
    log_from_here, _ = tl.associative_scan((log_alphas, slot), 0, _add_within_chunk, reverse=True)
    place = (head * tl.num_programs(1) * TILE + row).to(tl.int64)
    tl.store(solved.since_start + place, tl.exp(log_since_start))
    tl.store(solved.to_end + place, tl.exp(log_from_here - log_alphas))

    sees = (slot[:, None] == slot[None, :]) & (row[:, None] >= row[None, :])
    log_between = tl.minimum(log_since_start[:, None] - log_since_start[None, :], 0.0)
    decay_mask = tl.where(sees, tl.exp(log_between), 0.0)
    square = place[:, None] * TILE + tl.arange(0, TILE)[None, :]
    tl.store(solved.scores + square, product(queries, keys.T) * decay_mask)
    overlaps = product(keys, keys.T) * decay_mask * betas[:, None]
    tl.store(solved.mixing + square, invert(overlaps, EXACT=keys.dtype.is_fp32()) * betas[None, :])


@triton.jit
def _add_within_chunk(total, total_slot, value, slot):
    """Takes one step of a cumulative sum that starts again at each chunk."""
    return tl.where(total_slot == slot, total + value, value), slot


@triton.jit(do_not_specialize=["most_chunks", "tiles", "states_at", "inputs_at"])
def delta_scan(
    projected, heads, values, mixing, scores, since_start, to_end, out, batch, chunks, most_chunks, tiles, states_at,
    inputs_at, cache, net,
    TILE: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Carries the state of each chunk through its tiles, and writes the outputs before their norm.

    A program has CHANNELS channels of one head's V. The programs that have the same channels share out the chunks.

    `heads` and `values` are both the convolved rows, in tiles of different widths. The four parts of a `Solved` come
    one by one, since Triton 3.6 cannot launch a kernel with a TMA descriptor inside a tuple.
    """
    solved = mixing, scores, since_start, to_end
    SPLITS: tl.constexpr = net.DIM // CHANNELS
    head = tl.program_id(0) // SPLITS
    first_channel = tl.program_id(0) % SPLITS * CHANNELS
    chunk = tl.program_id(1)
    channel = first_channel + tl.arange(0, CHANNELS)
    count = tl.load(chunks + 2 * chunk + 1)
    await_inputs(OVERLAP)
    while count > 0:
        first = tl.load(chunks + 2 * chunk)
        slot = tl.load(batch.slots + first)
        position = tl.load(batch.positions + first)
        stored = state_of(cache, slot, states_at, head=head, value_channels=channel, net=net)
        state = tl.load(stored, position > 0, 0.0).T
        for tile in range(first // TILE, tl.cdiv(first + count, TILE)):
            row = tile * TILE + tl.arange(0, TILE)
            live = (row >= first) & (row < first + count)
            v_column = column_of(VALUE, head, net) + first_channel
            queries, keys = _queries_and_keys(heads, tile * TILE, head, net, TILE)
            own_values = _load(values, tile * TILE, v_column, ROWS=TILE, COLUMNS=CHANNELS, WIDTH=conv_width(net))
            state, outputs = _take_tile(
                state, queries=queries, keys=keys, values=own_values, solved=solved, tile=head * tiles + tile, live=live
            )
            results = out + (row[:, None].to(tl.int64) * net.HEADS + head) * net.DIM + channel[None, :]
            tl.store(results, outputs.T, live[:, None])
        tl.store(stored, state.T)

        # The head's first program keeps the chunk's last inputs, for the convolution of the tokens after them.
        for token in range(tl.maximum(count - CONV_HISTORY, 0), tl.where(first_channel == 0, count, 0)):
            kind = tl.arange(0, INPUT_ROWS)[:, None]
            inputs = load_inputs(projected + (first + token).to(tl.int64) * net.WIDTH, head, net)
            kept = kept_inputs(
                cache, slot, inputs_at, head=head, position=position + token, kind=kind, live=kind >= 0, net=net
            )
            tl.store(kept, inputs)
        chunk += tl.num_programs(1)
        count = tl.load(chunks + 2 * chunk + 1, chunk < most_chunks, 0)


@triton.jit(do_not_specialize=["rows", "decodes"])
def delta_finish(projected, out, batch, rows, decodes, net, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    """Applies the gated norm to the chunks' outputs, in place. The grid is (head, tile)."""
    head = tl.program_id(0)
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    live = chunk_slots(batch, row, rows, decodes) >= 0
    channel = tl.arange(0, net.DIM)[None, :]
    await_inputs(OVERLAP)
    results = out + (row.to(tl.int64) * net.HEADS + head) * net.DIM + channel
    gates = tl.load(projected + row.to(tl.int64) * net.WIDTH + output_gate_column(head, net) + channel, live, 0.0)
    tl.store(results, gated_norm(tl.load(results, live, 0.0).to(tl.float32), gates, net), live)


@triton.jit
def _take_tile(state, queries, keys, values, solved, tile, live):
    """Returns the state after a tile, and the tile's outputs.

    Everything is transposed here, so that the state is on the left of its products and can stay in registers.
    """
    DTYPE: tl.constexpr = keys.dtype
    TILE: tl.constexpr = keys.shape[0]
    mixing = _load(solved[0], tile * TILE, 0, ROWS=TILE, COLUMNS=TILE, WIDTH=TILE)
    scores = _load(solved[1], tile * TILE, 0, ROWS=TILE, COLUMNS=TILE, WIDTH=TILE)
    since_start = _load(solved[2], tile, 0, ROWS=1, COLUMNS=TILE, WIDTH=TILE)
    to_end = _load(solved[3], tile, 0, ROWS=1, COLUMNS=TILE, WIDTH=TILE)
    before = state.to(DTYPE)
    whole_decay = tl.min(tl.where(live[None, :], since_start, 1.0), 1, keep_dims=True)
    predicted = product(before, keys.T)
    from_state = product(before, queries.T)
    corrections = product((predicted * -since_start).to(DTYPE), mixing.T, product(values.T, mixing.T))
    corrections = tl.where(live[None, :], corrections, 0.0)
    outputs = product(corrections.to(DTYPE), scores.T, from_state * since_start)
    after = product((corrections * to_end).to(DTYPE), keys, state * whole_decay)
    return after, outputs
