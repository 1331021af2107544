"""Mamba-2's kernels share these helpers, which find a head's inputs and its state.

A *column* is counted from the first channel of x, since the output gates before it are neither convolved nor kept.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import records
from ..states import row_start

CONV_HISTORY = tl.constexpr(records.CONV_HISTORY)


class Net(NamedTuple):
    """Holds a `records.Mamba` in the form that kernels take."""

    conv: Tensor
    conv_bias: Tensor
    decay_rates: Tensor
    step_biases: Tensor
    skip_gains: Tensor
    gain: Tensor
    eps: float
    HEADS: tl.constexpr
    HEAD_DIM: tl.constexpr
    GROUPS: tl.constexpr
    STATE_SIZE: tl.constexpr
    WIDTH: tl.constexpr
    CONV_WIDTH: tl.constexpr
    KEPT_ROWS: tl.constexpr
    PROJECTED: tl.constexpr  # A projected row has this many values.


@triton.jit
def given_inputs(projected, row, column, net):
    """Returns pointers to inputs that are in the batch."""
    return projected + row.to(tl.int64) * net.PROJECTED + net.WIDTH + column


@triton.jit
def kept_inputs(cache, slot, inputs_at, position, column, live, net):
    """Returns pointers to where a sequence keeps the inputs of a position (its convolution state)."""
    row = inputs_at + position % cache.RECENT * net.KEPT_ROWS + column // net.STATE_SIZE
    return row_start(cache, slot, row, live, net.STATE_SIZE) + column % net.STATE_SIZE


@triton.jit
def state_of(cache, slot, states_at, x_columns, net):
    """Returns pointers to the state of [n] channels of x, as [n, STATE_SIZE]."""
    rows = states_at + x_columns[:, None]
    return row_start(cache, slot, rows, rows >= 0, net.STATE_SIZE) + tl.arange(0, net.STATE_SIZE)[None, :]


@triton.jit
def head_and_columns(net, CHANNELS: tl.constexpr):
    """Returns the head, and the columns of x, B and C, for a program that has CHANNELS channels of one head."""
    first = tl.program_id(0) * CHANNELS
    head = first // net.HEAD_DIM
    group = head // (net.HEADS // net.GROUPS)
    b_columns = net.WIDTH + group * net.STATE_SIZE + tl.arange(0, net.STATE_SIZE)
    return head, first + tl.arange(0, CHANNELS), b_columns, b_columns + net.GROUPS * net.STATE_SIZE


@triton.jit
def conv_taps(back, column, net):
    """Reads the convolution's weights for the token that is so far `back`."""
    return tl.load(net.conv + (CONV_HISTORY - back) * net.CONV_WIDTH + column)


@triton.jit
def softplus(x):
    """This form of it cannot overflow. Far below 0 it takes a series, since adding 1 would round a small step away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
