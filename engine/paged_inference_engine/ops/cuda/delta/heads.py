"""The delta net's kernels share these helpers, which find a head's inputs and state, and hold its small formulas."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import records
from ..pointwise import silu
from ..states import row_start

CONV_HISTORY = tl.constexpr(records.CONV_HISTORY)
INPUT_ROWS = tl.constexpr(records.INPUT_ROWS)
# A token's inputs to a head are one row of each of these *kinds*.
QUERY, KEY, VALUE, GATES = map(tl.constexpr, range(records.INPUT_ROWS))
# The row of gates has the inputs of beta and of alpha in these channels.
STRENGTH = tl.constexpr(0)
DECAY = tl.constexpr(1)


class Net(NamedTuple):
    """Holds a `records.Delta` in the form that kernels take."""

    conv: Tensor
    decay_rates: Tensor
    decay_biases: Tensor
    gain: Tensor
    eps: float
    KEY_HEADS: tl.constexpr
    HEADS: tl.constexpr
    DIM: tl.constexpr
    WIDTH: tl.constexpr  # A projected row has this many values.


@triton.jit
def state_of(cache, slot, states_at, head, value_channels, net):
    """Returns pointers to a head's state, as [channel of K, the given channels of V]."""
    first = states_at + head * net.DIM
    channel = tl.arange(0, net.DIM)
    if cache.SLAB_ROWS % net.DIM == 0:  # The state lies in one slab, and one address saves many registers.
        starts = row_start(cache, slot, first, first >= 0, net.DIM) + channel[:, None] * net.DIM
    else:
        starts = row_start(cache, slot, first + channel[:, None], channel[:, None] >= 0, net.DIM)
    return starts + value_channels[None, :]


@triton.jit
def kept_row(cache, slot, inputs_at, head, position, kind, live, net):
    """Returns where a head keeps the inputs of a kind for a position. Such rows are its convolution state."""
    row = inputs_at + (head * cache.RECENT + position.to(tl.uint32) % cache.RECENT) * INPUT_ROWS + kind
    return row_start(cache, slot, row, live, net.DIM)


@triton.jit
def kept_inputs(cache, slot, inputs_at, head, position, kind, live, net):
    """Returns [n, DIM] pointers to the values of [n, 1] kept rows."""
    return kept_row(cache, slot, inputs_at, head, position, kind, live, net) + tl.arange(0, net.DIM)[None, :]


@triton.jit
def column_of(kind, head, net):
    """Returns where a head's Q, K or V starts in a projected row, and in the convolution's weights."""
    query_or_key = kind * net.KEY_HEADS + head // (net.HEADS // net.KEY_HEADS)
    return tl.where(kind < VALUE, query_or_key, 2 * net.KEY_HEADS + head) * net.DIM


@triton.jit
def conv_width(net):
    return (2 * net.KEY_HEADS + net.HEADS) * net.DIM


@triton.jit
def output_gate_column(head, net):
    return conv_width(net) + head * net.DIM


@triton.jit
def strength_column(head, net):
    """Returns where the input of a head's beta lies in a projected row. That of its alpha is HEADS further on."""
    return 2 * (net.KEY_HEADS + net.HEADS) * net.DIM + head


@triton.jit
def load_inputs(projected_row, head, net):
    """Reads one token's inputs to a head, as float32 [INPUT_ROWS, DIM]."""
    kind = tl.arange(0, INPUT_ROWS)[:, None]
    channel = tl.arange(0, net.DIM)[None, :]
    qkv = tl.load(projected_row + column_of(kind, head, net) + channel, kind < GATES, 0.0)
    gates = projected_row + strength_column(head, net)
    strength = tl.load(gates).to(tl.float32)
    decay = tl.load(gates + net.HEADS).to(tl.float32)
    gates_row = tl.where(channel == STRENGTH, strength, tl.where(channel == DECAY, decay, 0.0))
    return tl.where(kind < GATES, qkv.to(tl.float32), gates_row)


@triton.jit
def conv_weights(tap, columns, live, net):
    return tl.load(net.conv + tap * conv_width(net) + columns, live, 0.0)


@triton.jit
def l2_normalized(rows):
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + 1e-6)


@triton.jit
def log_decay(given, rate, bias):
    """Returns the logarithm of alpha, which is -rate * softplus(given + bias). This form of it cannot overflow."""
    x = given + bias
    return -rate * (tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x))))


@triton.jit
def gated_norm(outputs, output_gates, net):
    """Applies RMSNorm to [n, DIM] outputs, and multiplies them by SiLU of their gates."""
    scale = tl.rsqrt(tl.sum(outputs * outputs, 1, keep_dims=True) / net.DIM + net.eps)
    return outputs * scale * tl.load(net.gain + tl.arange(0, net.DIM)[None, :]) * silu(output_gates.to(tl.float32))
