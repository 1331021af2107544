"""This is the chunkwise form of Mamba-2, for prefill.

The paper's "chunk" is a *tile* here, since a chunk is the part of a prompt that one step takes.

1. `mamba_convolve` makes x, B and C for all rows at once.
2. `mamba_scan` carries each chunk's state through its tiles. Within a tile the recurrence is attention with no softmax:
   C is the queries, B the keys and x the values. Tiles start at their chunk's first row, so none holds two chunks.
"""

import triton
import triton.language as tl

from ..launch import await_inputs
from ..pointwise import silu
from ..states import chunk_slots, in_same_chunk
from .inputs import CONV_HISTORY, conv_taps, given_inputs, head_and_columns, kept_inputs, softplus, state_of


@triton.jit(do_not_specialize=["rows", "decodes", "inputs_at"])
def mamba_convolve(
    projected, convolved, batch, rows, decodes, inputs_at, cache, net,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Applies the causal convolution and SiLU. The grid is (run of COLUMNS columns, run of ROWS rows).

    The tokens before a chunk's first row come from the inputs that its sequence has kept.
    """
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.program_id(1) * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    last = first + ROWS - 1
    inside_a_chunk = in_same_chunk(batch, last, chunk_slots(batch, last, rows, decodes), ROWS - 1 + CONV_HISTORY)
    targets = convolved + row.to(tl.int64) * net.CONV_WIDTH + column
    await_inputs(OVERLAP)
    # Most programs need no masks. Each branch has its own store, or Triton would move the sums through shared memory.
    if inside_a_chunk:
        total = tl.zeros([ROWS, COLUMNS], tl.float32) + tl.load(net.conv_bias + column)
        for back in tl.static_range(CONV_HISTORY + 1):
            total += tl.load(given_inputs(projected, row - back, column, net)) * conv_taps(back, column, net)
        tl.store(targets, silu(total))
    else:
        total = tl.zeros([ROWS, COLUMNS], tl.float32) + tl.load(net.conv_bias + column)
        slot = chunk_slots(batch, row, rows, decodes)
        position = tl.load(batch.positions + row, row < rows, 0)
        for back in range(CONV_HISTORY + 1):
            in_batch = in_same_chunk(batch, row, slot, back)
            is_kept = (slot >= 0) & ~in_batch & (position >= back)
            kept = kept_inputs(cache, slot, inputs_at, position=position - back, column=column, live=is_kept, net=net)
            inputs = tl.load(kept, is_kept, 0.0)
            inputs += tl.load(given_inputs(projected, row - back, column, net), in_batch, 0.0)
            total += inputs * conv_taps(back, column, net)
        tl.store(targets, silu(total), row < rows)


@triton.jit(do_not_specialize=["most_chunks", "states_at"])
def mamba_scan(
    projected, convolved, scanned, batch, chunks, most_chunks, states_at, cache, net,
    TILE: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Carries the state of each chunk through its tiles, and writes the outputs before their gate and norm.

    A program has CHANNELS channels of one head. The programs that have the same channels share out the chunks.
    """
    head, x_columns, b_columns, c_columns = head_and_columns(net, CHANNELS)
    rate = tl.load(net.decay_rates + head)
    step_bias = tl.load(net.step_biases + head)
    skip_gain = tl.load(net.skip_gains + head)
    chunk = tl.program_id(1)
    count = tl.load(chunks + 2 * chunk + 1)
    await_inputs(OVERLAP)
    while count > 0:
        first = tl.load(chunks + 2 * chunk)
        slot = tl.load(batch.slots + first)
        has_past = tl.load(batch.positions + first) > 0
        state = tl.load(state_of(cache, slot, states_at, x_columns, net), has_past, 0.0)
        step_inputs = _step_inputs(projected, first + tl.arange(0, TILE), first + count, head, net)
        for done in range(0, count, TILE):
            row = first + done + tl.arange(0, TILE)
            live = row < first + count
            starts = convolved + row[:, None].to(tl.int64) * net.CONV_WIDTH
            x = tl.load(starts + x_columns[None, :], live[:, None], 0.0)
            b = tl.load(starts + b_columns[None, :], live[:, None], 0.0)
            c = tl.load(starts + c_columns[None, :], live[:, None], 0.0)
            steps = tl.where(live, softplus(step_inputs.to(tl.float32) + step_bias), 0.0)
            # Triton fetches the other tiles ahead by itself, but not values that lie so far apart.
            step_inputs = _step_inputs(projected, row + TILE, first + count, head, net)
            state, outputs = _take_tile(state, x=x, b=b, c=c, steps=steps, rate=rate)
            results = scanned + row[None, :].to(tl.int64) * net.WIDTH + x_columns[:, None]
            tl.store(results, outputs + skip_gain * x.T, live[None, :])
        tl.store(state_of(cache, slot, states_at, x_columns, net), state)
        chunk += tl.num_programs(1)
        count = tl.load(chunks + 2 * chunk + 1, chunk < most_chunks, 0)


@triton.jit
def _step_inputs(projected, row, stop, head, net):
    return tl.load(given_inputs(projected, row, net.CONV_WIDTH + head, net), row < stop, 0.0)


@triton.jit
def _take_tile(state, x, b, c, steps, rate):
    """Returns the state after a tile, and the tile's outputs as [channel, row]. A step of 0 changes nothing.

    The outputs are transposed, so that the state is on the left of its product and can stay in registers.
    """
    row = tl.arange(0, x.shape[0])
    log_decays = -rate * steps
    since_start = tl.cumsum(log_decays, 0)

    # These are [row that writes, row that reads].
    between = tl.exp(tl.minimum(since_start[None, :] - since_start[:, None], 0.0))
    scores = tl.where(row[:, None] <= row[None, :], _product(b, c.T) * between * steps[:, None], 0.0)
    from_state = _mixed_product(state, c.T, x.dtype) * tl.exp(since_start)[None, :]
    outputs = _mixed_product(x.T, scores, x.dtype, from_state)

    to_end = tl.exp(tl.cumsum(log_decays, 0, reverse=True) - log_decays)
    written = x.T * (steps * to_end)[None, :]
    return _mixed_product(written, b, x.dtype, state * tl.exp(tl.sum(log_decays, 0))), outputs


@triton.jit
def _product(left, right, add_to=None):
    return tl.dot(left, right, add_to, input_precision="ieee")


@triton.jit
def _mixed_product(left, right, DTYPE: tl.constexpr, add_to=None):
    """Multiplies a tile of DTYPE and one of float32, whose values may be too large for float16.

    So TF32 takes the place of float16. It has as many digits, and the range of float32.
    """
    if DTYPE.is_fp16():
        return tl.dot(left.to(tl.float32), right.to(tl.float32), add_to, input_precision="tf32")
    else:
        return _product(left.to(DTYPE), right.to(DTYPE), add_to)
