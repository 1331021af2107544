"""The delta net for decodes. One program does all for one head of one span, so it reads the state once."""

import triton
import triton.language as tl

from .... import api
from ..launch import await_inputs
from ..pointwise import silu
from .heads import (
    GATES,
    INPUT_ROWS,
    KEY,
    QUERY,
    VALUE,
    column_of,
    conv_weights,
    finished,
    kept_inputs,
    load_inputs,
    log_decay,
    output_gate_column,
    state_of,
    unit,
)

LONGEST_SPAN = tl.constexpr(triton.next_power_of_2(1 + api.MAX_DRAFTS))


@triton.jit(do_not_specialize=["rows", "states_at", "inputs_at"])
def delta_step(
    projected, out, slots, positions, rows, state_lengths, states_at, inputs_at, memory, net, OVERLAP: tl.constexpr
):
    """It catches the state up while earlier kernels run: in this step, only this program writes to that memory."""
    head, row = tl.program_id(0), tl.program_id(1)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if (slot < 0) | (slot == tl.load(slots + row - 1, row > 0, -1)):  # padding, or a draft
        await_inputs(OVERLAP)
        return
    later = row + tl.arange(0, LONGEST_SPAN)
    span = tl.sum((tl.load(slots + later, later < rows, -1) == slot).to(tl.int32))
    known = tl.load(state_lengths + slot.to(tl.int64) * memory.table_stride)
    stored = state_of(memory, slot, states_at, head, tl.arange(0, net.DIM), net)
    state = tl.load(stored)
    oldest = _earlier(memory, slot, inputs_at, head, known - 3, net)
    older = _earlier(memory, slot, inputs_at, head, known - 2, net)
    old = _earlier(memory, slot, inputs_at, head, known - 1, net)
    kind, channel = tl.arange(0, INPUT_ROWS)[:, None], tl.arange(0, net.DIM)[None, :]
    columns = column_of(kind, head, net) + channel
    for_oldest, for_older = conv_weights(0, columns, kind < GATES, net), conv_weights(1, columns, kind < GATES, net)
    for_old, for_new = conv_weights(2, columns, kind < GATES, net), conv_weights(3, columns, kind < GATES, net)
    rate, bias = tl.load(net.decay_rates + head), tl.load(net.decay_biases + head)

    for ahead in range(known - position, span):  # what the state lacks, the newest token at 0, then new drafts
        its_row, at = row + ahead, position + ahead
        if ahead == 0:
            await_inputs(OVERLAP)
        if ahead < 0:
            new = _earlier(memory, slot, inputs_at, head, at, net)
        else:
            new = load_inputs(projected + its_row * net.WIDTH, head, net)
        heads = silu(oldest * for_oldest + older * for_older + old * for_old + new * for_new)
        oldest, older, old = older, old, new
        heads = tl.where(kind < VALUE, unit(heads), heads)
        key, value = _row(heads, KEY)[:, None], _row(heads, VALUE)
        state *= tl.exp(log_decay(_gate(new, 1), rate, bias))
        state += (tl.sigmoid(_gate(new, 0)) * (value - tl.sum(state * key, 0)))[None, :] * key
        if ahead == 0:
            tl.debug_barrier()  # every thread has read the inputs that are now overwritten
            if position + 1 - known >= memory.INTERVAL:
                tl.store(stored, state)
        if ahead >= 0:
            tl.store(kept_inputs(memory, slot, inputs_at, head, at, kind, kind >= 0, net), new)
            recalled = tl.sum(state * _row(heads, QUERY)[:, None], 0, keep_dims=True) * net.DIM**-0.5
            output_gates = tl.load(projected + its_row * net.WIDTH + output_gate_column(head, net) + channel)
            tl.store(out + (its_row * net.HEADS + head) * net.DIM + channel, finished(recalled, output_gates, net))


@triton.jit
def _earlier(memory, slot, inputs_at, head, position, net):
    """Zeros before a sequence's start."""
    kind = tl.arange(0, INPUT_ROWS)[:, None]
    exists = (kind >= 0) & (position >= 0)
    return tl.load(kept_inputs(memory, slot, inputs_at, head, position, kind, exists, net), exists, 0.0)


@triton.jit
def _row(inputs, KIND: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, INPUT_ROWS)[:, None] == KIND, inputs, 0.0), 0)


@triton.jit
def _gate(inputs, INDEX: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, inputs.shape[1]) == INDEX, _row(inputs, GATES), 0.0))
