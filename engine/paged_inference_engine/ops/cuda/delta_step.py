"""The delta net for decodes. One program does all for one head of one span, so it reads and writes the state once."""

import triton
import triton.language as tl

from ... import api
from .delta_heads import (
    GATES,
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
    unit,
)
from .launch import await_inputs
from .pointwise import silu

LONGEST_SPAN = tl.constexpr(triton.next_power_of_2(1 + api.MAX_DRAFTS))


@triton.jit(do_not_specialize=["rows", "first_row"])
def delta_step(projected, out, slots, positions, rows, state_lengths, first_row, memory, net, OVERLAP: tl.constexpr):
    """It reads the memory while earlier kernels run: in this step, only this program writes to it."""
    head, row = tl.program_id(0), tl.program_id(1)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if (slot < 0) | (slot == tl.load(slots + row - 1, row > 0, -1)):  # padding, or a draft
        await_inputs(OVERLAP)
        return
    later = row + tl.arange(0, LONGEST_SPAN)
    span = tl.sum((tl.load(slots + later, later < rows, -1) == slot).to(tl.int32))
    known = tl.load(state_lengths + slot.to(tl.int64) * memory.table_stride)
    start, channel = head_row(first_row, head, memory, net), tl.arange(0, net.DIM)[:, None]
    state = tl.load(memory_rows(memory, slot, start + channel, channel >= 0, net))
    oldest = _kept_inputs(memory, slot, start, known - 3, net)
    older = _kept_inputs(memory, slot, start, known - 2, net)
    old = _kept_inputs(memory, slot, start, known - 1, net)
    kind = tl.arange(0, INPUT_ROWS)[:, None]
    columns = column_of(kind, head, net) + tl.arange(0, net.DIM)[None, :]
    for_oldest, for_older = conv_weights(0, columns, kind < GATES, net), conv_weights(1, columns, kind < GATES, net)
    for_old, for_new = conv_weights(2, columns, kind < GATES, net), conv_weights(3, columns, kind < GATES, net)
    rate, bias = tl.load(net.decay_rates + head), tl.load(net.decay_biases + head)
    await_inputs(OVERLAP)

    for ahead in range(known - position, span):  # accepted drafts, the newest token at 0, then new drafts
        its_row, at = row + ahead, position + ahead
        if ahead < 0:
            new = _kept_inputs(memory, slot, start, at, net)
        else:
            new = load_inputs(projected + its_row * net.WIDTH, head, net)
        heads = silu(oldest * for_oldest + older * for_older + old * for_old + new * for_new)
        oldest, older, old = older, old, new
        heads = tl.where(kind < VALUE, unit(heads), heads)
        query, key, value = _row(heads, QUERY)[None, :], _row(heads, KEY)[None, :], _row(heads, VALUE)
        state *= tl.exp(log_decay(_gate(new, 1), rate, bias))
        state += (tl.sigmoid(_gate(new, 0)) * (value - tl.sum(state * key, 1)))[:, None] * key
        if ahead == 0:
            tl.debug_barrier()  # every thread has read the inputs that are now overwritten
            tl.store(memory_rows(memory, slot, start + channel, channel >= 0, net), state)
        if ahead >= 0:
            tl.store(memory_rows(memory, slot, input_row(start, at, kind, memory, net), kind >= 0, net), new)
            recalled = tl.sum(state * query, 1, keep_dims=True) * net.DIM**-0.5
            output_gates = tl.load(projected + its_row * net.WIDTH + output_gate_column(head, net) + channel)
            result = finished(recalled, tl.load(net.gain + channel), output_gates, net)
            tl.store(out + (its_row * net.HEADS + head) * net.DIM + channel, result)


@triton.jit
def _kept_inputs(memory, slot, start, position, net):
    """Zeros before a sequence's start."""
    kind = tl.arange(0, INPUT_ROWS)[:, None]
    exists = (kind >= 0) & (position >= 0)
    return tl.load(memory_rows(memory, slot, input_row(start, position, kind, memory, net), exists, net), exists, 0.0)


@triton.jit
def _row(inputs, KIND: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, INPUT_ROWS)[:, None] == KIND, inputs, 0.0), 0)


@triton.jit
def _gate(inputs, INDEX: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, inputs.shape[1]) == INDEX, _row(inputs, GATES), 0.0))
