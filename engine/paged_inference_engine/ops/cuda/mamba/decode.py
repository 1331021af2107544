"""This is the recurrent form of Mamba-2, for decodes.

A *span* is a sequence's newest token and its drafts. One program takes some channels of one head through a whole span,
so it reads their state once.
"""

import triton
import triton.language as tl

from ..launch import await_inputs
from ..pointwise import silu
from ..states import LONGEST_SPAN
from .inputs import CONV_HISTORY, conv_taps, given_inputs, head_and_columns, kept_inputs, softplus, state_of


@triton.jit(do_not_specialize=["rows", "states_at", "inputs_at"])
def mamba_step(
    projected, scanned, slots, positions, rows, state_lengths, states_at, inputs_at, cache, net,
    CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Runs the convolution and the recurrence for a span. The grid is (run of CHANNELS channels of x, row).

    The stored state may be some tokens behind. It is caught up while earlier kernels still run, which is safe because
    in this step only this program writes to that state, and only a later kernel to the kept inputs.
    """
    row = tl.program_id(1)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    is_padding = slot < 0
    is_draft = slot == tl.load(slots + row - 1, row > 0, -1)
    if is_padding | is_draft:
        await_inputs(OVERLAP)
        return
    later_rows = row + tl.arange(0, LONGEST_SPAN)
    span_rows = tl.sum((tl.load(slots + later_rows, later_rows < rows, -1) == slot).to(tl.int32))
    state_length = tl.load(state_lengths + slot.to(tl.int64) * cache.table_stride)
    head, x_columns, b_columns, c_columns = head_and_columns(net, CHANNELS)
    stored = state_of(cache, slot, states_at, x_columns, net)
    state = tl.load(stored)
    rate = tl.load(net.decay_rates + head)
    step_bias = tl.load(net.step_biases + head)
    skip_gain = tl.load(net.skip_gains + head)
    span = projected, row, slot, position, inputs_at

    # Below 0 come the tokens that the state lacks. The newest token is at 0, and its drafts follow.
    for ahead in range(state_length - position, span_rows):
        if ahead == 0:
            await_inputs(OVERLAP)
        x = _convolved(span, ahead, x_columns, cache, net)
        b = _convolved(span, ahead, b_columns, cache, net)
        step = softplus(_inputs(span, ahead, net.CONV_WIDTH + head, cache, net) + step_bias)
        state = state * tl.exp(-rate * step) + (step * x)[:, None] * b[None, :]
        if (ahead == 0) & (position + 1 - state_length >= cache.INTERVAL):
            tl.debug_barrier()  # Every thread must have read the state before it is overwritten.
            tl.store(stored, state)
        if ahead >= 0:
            c = _convolved(span, ahead, c_columns, cache, net)
            output = tl.sum(state * c[None, :], 1) + skip_gain * x
            tl.store(scanned + (row + ahead) * net.WIDTH + x_columns, output)


@triton.jit
def _convolved(span, ahead, columns, cache, net):
    """The taps are one tile. Given a row at a time, Triton has every thread that needs a result compute it again."""
    back = tl.arange(0, CONV_HISTORY + 1)[:, None]
    weighted = _inputs(span, ahead - back, columns[None, :], cache, net) * conv_taps(back, columns[None, :], net)
    return silu(tl.sum(weighted, 0) + tl.load(net.conv_bias + columns))


@triton.jit
def _inputs(span, ahead, columns, cache, net):
    """Reads a token's inputs from the batch, or from what was kept. Before a sequence's start, they are zeros."""
    projected, row, slot, position, inputs_at = span
    is_kept = (ahead < 0) & (position + ahead >= 0)
    kept = kept_inputs(cache, slot, inputs_at, position=position + ahead, column=columns, live=is_kept, net=net)
    given = given_inputs(projected, row + ahead, columns, net)
    return tl.load(kept, is_kept, 0.0) + tl.load(given, ahead >= 0, 0.0).to(tl.float32)
