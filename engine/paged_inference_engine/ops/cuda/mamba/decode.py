"""This is the recurrent form of Mamba-2, for decodes.

A *span* is a sequence's newest token and its drafts. Its stored state may lack a few *missed* tokens before those.

1. `mamba_prepare` makes x, B, C and the steps of all those tokens at once. Several heads read each B and C, so that is
   far less work than if each head made its own.
2. `mamba_step` takes some channels of one head through a whole span, so it reads their state once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import await_inputs
from ..pointwise import silu
from ..states import LONGEST_SPAN
from .inputs import CONV_HISTORY, conv_taps, given_inputs, head_and_columns, kept_inputs, softplus, state_of


class Prepared(NamedTuple):
    """Holds each token's x, B, C and steps, in float32. Each slot's missed tokens come before the rows."""

    tokens: Tensor
    SLOTS: tl.constexpr
    MOST_MISSED: tl.constexpr


@triton.jit
def _prepared_at(prepared, row, slot, ahead, net):
    """Returns a pointer to the token that is so far `ahead` of a row. Below 0, that is a missed one."""
    first = tl.where(ahead < 0, (slot + 1) * prepared.MOST_MISSED, prepared.SLOTS * prepared.MOST_MISSED + row)
    return prepared.tokens + (first + ahead) * (net.KEPT_ROWS * net.STATE_SIZE)


@triton.jit
def _is_draft(slots, row, slot):
    return slot == tl.load(slots + row - 1, row > 0, -1)


@triton.jit
def _is_given(slots, row, slot, behind, back):
    """Says whether the batch has the input that is so far `back` from a token, which is so far `behind` a row."""
    return (behind == 0) & (tl.load(slots + row - back, row >= back, -1) == slot)


@triton.jit
def _taps(BACK: tl.constexpr, column, net):
    """Returns the weights of the inputs that are so far back, and which columns read one. A step reads only its own."""
    is_convolved = column < net.CONV_WIDTH
    taps = tl.where(is_convolved, conv_taps(BACK, column % net.CONV_WIDTH, net), 1.0)
    return taps, is_convolved if BACK else column < net.CONV_WIDTH + net.HEADS


@triton.jit(do_not_specialize=["inputs_at"])
def mamba_prepare(
    projected, prepared, slots, positions, state_lengths, inputs_at, cache, net,
    COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Prepares one token. The grid is (run of COLUMNS columns, row, how many tokens before that row)."""
    row = tl.program_id(1)
    behind = tl.program_id(2)
    slot = tl.load(slots + row)
    row_position = tl.load(positions + row)
    state_length = tl.load(state_lengths + slot.to(tl.int64) * cache.table_stride, slot >= 0, 0)
    is_missed = ~_is_draft(slots, row, slot) & (row_position - behind >= state_length)
    if (slot < 0) | ((behind > 0) & ~is_missed):
        await_inputs(OVERLAP)
        return
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_convolved = column < net.CONV_WIDTH
    exists = column < net.CONV_WIDTH + net.HEADS
    total = tl.load(net.conv_bias + column, is_convolved, 0.0)
    total += tl.load(net.step_biases + column - net.CONV_WIDTH, exists & ~is_convolved, 0.0)

    # Each input is either kept or given. The kept ones are read while earlier kernels still run.
    for back in tl.static_range(CONV_HISTORY + 1):
        taps, is_read = _taps(back, column, net)
        position = row_position - behind - back
        is_kept = is_read & ~_is_given(slots, row, slot, behind, back) & (position >= 0)
        kept = kept_inputs(cache, slot, inputs_at, position=position, column=column, live=is_kept, net=net)
        total += taps * tl.load(kept, is_kept, 0.0)
    target = _prepared_at(prepared, row, slot, -behind, net)
    await_inputs(OVERLAP)
    for back in tl.static_range(CONV_HISTORY + 1):
        taps, is_read = _taps(back, column, net)
        given = given_inputs(projected, row - back, column, net)
        total += taps * tl.load(given, is_read & _is_given(slots, row, slot, behind, back), 0.0)
    tl.store(target + column, tl.where(is_convolved, silu(total), softplus(total)), exists)


@triton.jit(do_not_specialize=["rows", "states_at"])
def mamba_step(
    prepared, scanned, slots, positions, rows, state_lengths, states_at, cache, net,
    CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Runs the recurrence for a span. The grid is (run of CHANNELS channels of x, row).

    It reads the state while earlier kernels still run, which is safe because in this step only this program writes it.
    """
    row = tl.program_id(1)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    if (slot < 0) | _is_draft(slots, row, slot):
        await_inputs(OVERLAP)
        return
    later_rows = row + tl.arange(0, LONGEST_SPAN)
    span_rows = tl.sum((tl.load(slots + later_rows, later_rows < rows, -1) == slot).to(tl.int32))
    state_length = tl.load(state_lengths + slot.to(tl.int64) * cache.table_stride)
    head, x_columns, b_columns, c_columns = head_and_columns(net, CHANNELS)
    stored = state_of(cache, slot, states_at, x_columns, net)
    state = tl.load(stored)
    rate = tl.load(net.decay_rates + head)
    skip_gain = tl.load(net.skip_gains + head)
    await_inputs(OVERLAP)

    # Below 0 come the missed tokens. The newest token is at 0, and its drafts follow.
    for ahead in range(state_length - position, span_rows):
        token = _prepared_at(prepared, row, slot, ahead, net)
        x = tl.load(token + x_columns[:, None])
        b = tl.load(token + b_columns[None, :])
        c = tl.load(token + c_columns[None, :])
        step = tl.load(token + net.CONV_WIDTH + head)
        state = state * tl.exp(-rate * step) + (step * x) * b
        if (ahead == 0) & (position + 1 - state_length >= cache.INTERVAL):
            tl.debug_barrier()  # Every thread must have read the state before it is overwritten.
            tl.store(stored, state)
        if ahead >= 0:
            output = tl.sum(state * c, 1, keep_dims=True) + skip_gain * x
            tl.store(scanned + (row + ahead) * net.WIDTH + x_columns[:, None], output)
