"""This is the gated delta rule for decodes with drafts. A *span* is a sequence's newest token and its drafts.

Token by token, each would wait for a pass over the whole state. So the tokens that the stored state lacks and the span
make one tile, which takes the chunkwise parallel form of `prefill.py`. One program does all of that for one head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import HAS_PTX, await_inputs
from ..pointwise import silu
from .heads import (
    CONV_HISTORY,
    DECAY,
    GATES,
    KEY,
    QUERY,
    STRENGTH,
    VALUE,
    column_of,
    conv_weights,
    gated_norm,
    kept_inputs,
    kept_row,
    l2_normalized,
    log_decay,
    output_gate_column,
    state_of,
    strength_column,
)
from .tiles import finite, invert, product


class _Span(NamedTuple):
    slot: tl.tensor
    state_length: tl.tensor  # The stored state holds so many tokens.
    behind: tl.tensor  # So many more lie between those and the span.
    length: tl.tensor
    row: tl.tensor  # This is the span's first row in the batch.


@triton.jit(do_not_specialize=["rows", "states_at", "inputs_at"])
def delta_spans(
    projected, out, slots, positions, rows, state_lengths, states_at, inputs_at, cache, net,
    TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is (head, row), and only a span's first row works. Its tile starts with the tokens that the state lacks.

    The state and the kept inputs are read while earlier kernels still run. In this step, only this program writes them.
    """
    DTYPE: tl.constexpr = projected.dtype.element_ty
    head = tl.program_id(0)
    row = tl.program_id(1)
    slot = tl.load(slots + row)
    is_draft = slot == tl.load(slots + row - 1, row > 0, -1)
    if (slot < 0) | is_draft:
        await_inputs(OVERLAP)
        return
    place = tl.arange(0, TOKENS)
    length = tl.sum((tl.load(slots + row + place, row + place < rows, -1) == slot).to(tl.int32))
    state_length = tl.load(state_lengths + slot.to(tl.int64) * cache.table_stride)
    behind = tl.load(positions + row) - state_length
    span = _Span(slot, state_length, behind, length, row)
    stored = state_of(cache, slot, states_at, head=head, value_channels=tl.arange(0, net.DIM), net=net)
    state = _rounded(tl.load(stored), DTYPE)
    queries = _convolve_kept(QUERY, span, head, inputs_at, cache, net, TOKENS)
    keys = _convolve_kept(KEY, span, head, inputs_at, cache, net, TOKENS)
    values = _convolve_kept(VALUE, span, head, inputs_at, cache, net, TOKENS)
    kept_gates = kept_row(cache, slot, inputs_at, head, state_length + place, GATES, place < behind, net)
    strengths = tl.load(kept_gates + STRENGTH, place < behind, 0.0)
    decays = tl.load(kept_gates + DECAY, place < behind, 0.0)

    await_inputs(OVERLAP)
    is_new = (place >= behind) & (place < behind + length)
    own_rows = (row - behind + place).to(tl.int64)
    new_gates = projected + own_rows * net.WIDTH + strength_column(head, net)
    strengths += tl.load(new_gates, is_new, 0.0)
    decays += tl.load(new_gates + net.HEADS, is_new, 0.0)
    queries = finite(silu(queries + _convolve_new(QUERY, projected, span, head, net, TOKENS)))
    keys = finite(silu(keys + _convolve_new(KEY, projected, span, head, net, TOKENS)))
    values = _rounded(finite(silu(values + _convolve_new(VALUE, projected, span, head, net, TOKENS))), DTYPE)
    queries = (l2_normalized(queries) * net.DIM**-0.5).to(DTYPE)
    keys = l2_normalized(keys).to(DTYPE)
    tl.debug_barrier()  # Every thread must have read the kept inputs before they are overwritten.
    _keep_inputs(projected, span, head, inputs_at, cache, net, TOKENS)

    betas = tl.sigmoid(finite(strengths))
    log_alphas = log_decay(finite(decays), tl.load(net.decay_rates + head), tl.load(net.decay_biases + head))
    log_since_start = tl.cumsum(log_alphas, 0)
    since_start = tl.exp(log_since_start)[:, None]
    predicted = since_start * product(keys, state)
    from_state = since_start * product(queries, state)
    log_between = tl.minimum(log_since_start[:, None] - log_since_start[None, :], 0.0)
    decay_mask = tl.where(place[:, None] >= place[None, :], tl.exp(log_between), 0.0)
    overlaps = product(keys, keys.T) * decay_mask * betas[:, None]
    mixing = (invert(overlaps, EXACT=DTYPE.is_fp32()) * betas[None, :]).to(DTYPE)
    corrections = product(mixing, (-predicted).to(DTYPE), product(mixing, values))
    scores = product(queries, keys.T) * decay_mask
    outputs = product(scores.to(DTYPE), corrections.to(DTYPE), from_state)

    channel = tl.arange(0, net.DIM)[None, :]
    gates_at = projected + own_rows[:, None] * net.WIDTH + output_gate_column(head, net) + channel
    results = gated_norm(outputs, tl.load(gates_at, is_new[:, None], 0.0), net)
    tl.store(out + (own_rows[:, None] * net.HEADS + head) * net.DIM + channel, results, is_new[:, None])

    if behind + 1 >= cache.INTERVAL:  # The state takes the newest token, but no draft.
        log_until_newest = tl.sum(tl.where(place == behind, log_since_start, 0.0))
        to_newest = tl.where(place <= behind, tl.exp(tl.minimum(log_until_newest - log_since_start, 0.0)), 0.0)
        added = product(keys.T, (corrections * to_newest[:, None]).to(DTYPE))
        tl.store(stored, tl.load(stored) * tl.exp(log_until_newest) + added)  # Keeping it would take every register.


@triton.jit
def _rounded(x, DTYPE: tl.constexpr):
    """Rounds a product's operand here. Triton would otherwise move all that it is made from through shared memory."""
    x = x.to(DTYPE)
    if HAS_PTX and not DTYPE.is_fp32():
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], dtype=x.dtype, is_pure=False, pack=2)
    return x


@triton.jit
def _convolve_kept(KIND: tl.constexpr, span, head, inputs_at, cache, net, TOKENS: tl.constexpr):
    """Returns what the tokens before the span add to each token's convolution."""
    columns = column_of(KIND, head, net) + tl.arange(0, net.DIM)[None, :]
    total = tl.zeros([TOKENS, net.DIM], tl.float32)
    for back in tl.static_range(CONV_HISTORY + 1):
        place = tl.arange(0, TOKENS)[:, None] - back
        position = span.state_length + place
        is_kept = (place < span.behind) & (position >= 0)
        kept = kept_inputs(cache, span.slot, inputs_at, head=head, position=position, kind=KIND, live=is_kept, net=net)
        total += tl.load(kept, is_kept, 0.0) * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    return total


@triton.jit
def _convolve_new(KIND: tl.constexpr, projected, span, head, net, TOKENS: tl.constexpr):
    """Returns what the span's own tokens add to each token's convolution."""
    columns = column_of(KIND, head, net) + tl.arange(0, net.DIM)[None, :]
    total = tl.zeros([TOKENS, net.DIM], tl.float32)
    for back in tl.static_range(CONV_HISTORY + 1):
        in_span = tl.arange(0, TOKENS)[:, None] - back - span.behind
        is_new = (in_span >= 0) & (in_span < span.length)
        inputs = tl.load(projected + (span.row + in_span).to(tl.int64) * net.WIDTH + columns, is_new, 0.0)
        total += inputs * conv_weights(CONV_HISTORY - back, columns, columns >= 0, net)
    return total


@triton.jit
def _keep_inputs(projected, span, head, inputs_at, cache, net, TOKENS: tl.constexpr):
    in_span = tl.arange(0, TOKENS)[:, None]
    channel = tl.arange(0, net.DIM)[None, :]
    live = in_span < span.length
    position = span.state_length + span.behind + in_span
    given = projected + (span.row + in_span).to(tl.int64) * net.WIDTH
    for kind in tl.static_range(GATES + 1):
        if kind == GATES:
            strengths = tl.load(given + strength_column(head, net), live).to(tl.float32)
            decays = tl.load(given + strength_column(head, net) + net.HEADS, live).to(tl.float32)
            inputs = tl.where(channel == STRENGTH, strengths, tl.where(channel == DECAY, decays, 0.0))
        else:
            inputs = tl.load(given + column_of(kind, head, net) + channel, live).to(tl.float32)
        kept = kept_inputs(cache, span.slot, inputs_at, head=head, position=position, kind=kind, live=live, net=net)
        tl.store(kept, inputs, live)
