"""This is the recurrent form of the gated delta rule, for decodes.

A *span* is a sequence's newest token and its drafts. One program does everything for one head of one span, so it reads
the state once. Spans with drafts come here only where `spans.py`, which is faster for them, does not fit.
"""

import triton
import triton.language as tl

from ..launch import await_inputs
from ..pointwise import silu
from ..states import LONGEST_SPAN
from .heads import (
    DECAY,
    GATES,
    INPUT_ROWS,
    KEY,
    QUERY,
    STRENGTH,
    VALUE,
    column_of,
    conv_weights,
    gated_norm,
    kept_inputs,
    l2_normalized,
    load_inputs,
    log_decay,
    output_gate_column,
    state_of,
)


@triton.jit(do_not_specialize=["rows", "states_at", "inputs_at"])
def delta_step(
    projected, out, slots, positions, rows, state_lengths, states_at, inputs_at, cache, net, OVERLAP: tl.constexpr
):
    """Runs the convolution, the delta rule and the gated norm for a span. The grid is (head, row).

    The stored state may be some tokens behind. It is caught up while earlier kernels still run, which is safe because
    in this step only this program writes to that state and its kept inputs.
    """
    head = tl.program_id(0)
    row = tl.program_id(1)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    is_padding = slot < 0
    is_draft = slot == tl.load(slots + row - 1, row > 0, -1)
    if is_padding | is_draft:
        await_inputs(OVERLAP)
        return
    later_rows = row + tl.arange(0, LONGEST_SPAN)
    span = tl.sum((tl.load(slots + later_rows, later_rows < rows, -1) == slot).to(tl.int32))
    state_length = tl.load(state_lengths + slot.to(tl.int64) * cache.table_stride)
    stored = state_of(cache, slot, states_at, head=head, value_channels=tl.arange(0, net.DIM), net=net)
    state = tl.load(stored)

    oldest = _load_kept(cache, slot, inputs_at, head=head, position=state_length - 3, net=net)
    older = _load_kept(cache, slot, inputs_at, head=head, position=state_length - 2, net=net)
    old = _load_kept(cache, slot, inputs_at, head=head, position=state_length - 1, net=net)
    kind = tl.arange(0, INPUT_ROWS)[:, None]
    channel = tl.arange(0, net.DIM)[None, :]
    columns = column_of(kind, head, net) + channel
    oldest_tap = conv_weights(0, columns, kind < GATES, net)
    older_tap = conv_weights(1, columns, kind < GATES, net)
    old_tap = conv_weights(2, columns, kind < GATES, net)
    new_tap = conv_weights(3, columns, kind < GATES, net)
    rate = tl.load(net.decay_rates + head)
    bias = tl.load(net.decay_biases + head)

    # Below 0 come the tokens that the state lacks. The newest token is at 0, and its drafts follow.
    for ahead in range(state_length - position, span):
        token_row = row + ahead
        token_position = position + ahead
        if ahead == 0:
            await_inputs(OVERLAP)
        if ahead < 0:
            new = _load_kept(cache, slot, inputs_at, head=head, position=token_position, net=net)
        else:
            new = load_inputs(projected + token_row * net.WIDTH, head, net)
        qkv = silu(oldest * oldest_tap + older * older_tap + old * old_tap + new * new_tap)
        oldest, older, old = older, old, new
        qkv = tl.where(kind < VALUE, l2_normalized(qkv), qkv)
        key = _row(qkv, KEY)[:, None]
        value = _row(qkv, VALUE)

        alpha = tl.exp(log_decay(_gate(new, DECAY), rate, bias))
        state *= alpha
        beta = tl.sigmoid(_gate(new, STRENGTH))
        correction = beta * (value - tl.sum(state * key, 0))
        state += correction[None, :] * key

        if ahead == 0:
            tl.debug_barrier()  # Every thread must have read the kept inputs before they are overwritten.
            if position + 1 - state_length >= cache.INTERVAL:
                tl.store(stored, state)
        if ahead >= 0:
            kept = kept_inputs(
                cache, slot, inputs_at, head=head, position=token_position, kind=kind, live=kind >= 0, net=net
            )
            tl.store(kept, new)
            output = tl.sum(state * _row(qkv, QUERY)[:, None], 0, keep_dims=True) * net.DIM**-0.5
            output_gates = tl.load(projected + token_row * net.WIDTH + output_gate_column(head, net) + channel)
            tl.store(out + (token_row * net.HEADS + head) * net.DIM + channel, gated_norm(output, output_gates, net))


@triton.jit
def _load_kept(cache, slot, inputs_at, head, position, net):
    """Reads the inputs that a head has kept for a position. Before a sequence's start, they are zeros."""
    kind = tl.arange(0, INPUT_ROWS)[:, None]
    exists = (kind >= 0) & (position >= 0)
    kept = kept_inputs(cache, slot, inputs_at, head=head, position=position, kind=kind, live=exists, net=net)
    return tl.load(kept, exists, 0.0)


@triton.jit
def _row(inputs, KIND: tl.constexpr):
    """Picks one row of a token's inputs. Triton cannot index a tile, so this sums it under a mask."""
    return tl.sum(tl.where(tl.arange(0, INPUT_ROWS)[:, None] == KIND, inputs, 0.0), 0)


@triton.jit
def _gate(inputs, CHANNEL: tl.constexpr):
    """Picks one value of the row of gates."""
    return tl.sum(tl.where(tl.arange(0, inputs.shape[1]) == CHANNEL, _row(inputs, GATES), 0.0))
