"""What the delta net's kernels share: where a head's inputs and memory lie, and its small formulas."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import records
from ..pointwise import silu

CONV_HISTORY, INPUT_ROWS = tl.constexpr(records.CONV_HISTORY), tl.constexpr(records.INPUT_ROWS)
QUERY, KEY, VALUE, GATES = map(tl.constexpr, range(records.INPUT_ROWS))  # the kinds of those rows


class Net(NamedTuple):
    """A `Delta` as kernels take it."""

    conv: Tensor
    decay_rates: Tensor
    decay_biases: Tensor
    gain: Tensor
    eps: float
    KEY_HEADS: tl.constexpr
    HEADS: tl.constexpr
    DIM: tl.constexpr
    WIDTH: tl.constexpr  # of a projected row


class Memory(NamedTuple):
    """`States`, with the slots' tables of pages."""

    data: Tensor
    pages: int
    page_tables: Tensor
    table_stride: int
    SLABS: tl.constexpr
    SLAB_ROWS: tl.constexpr
    RECENT: tl.constexpr
    INTERVAL: tl.constexpr


@triton.jit
def state_of(memory, slot, states_at, head, value_channels, net):
    """Pointers to that head's [channel of K, those channels of V]."""
    first, channel = states_at + head * net.DIM, tl.arange(0, net.DIM)
    if memory.SLAB_ROWS % net.DIM == 0:  # it lies in one slab, and one address saves many registers
        starts = _row_start(memory, slot, first, first >= 0, net) + channel[:, None] * net.DIM
    else:
        starts = _row_start(memory, slot, first + channel[:, None], channel[:, None] >= 0, net)
    return starts + value_channels[None, :]


@triton.jit
def kept_inputs(memory, slot, inputs_at, head, position, kind, live, net):
    """Pointers to where a head keeps that kind of row for that position, as [n, DIM]."""
    row = inputs_at + (head * memory.RECENT + position % memory.RECENT) * INPUT_ROWS + kind
    return _row_start(memory, slot, row, live, net) + tl.arange(0, net.DIM)[None, :]


@triton.jit
def _row_start(memory, slot, row, live, net):
    table = memory.page_tables + slot.to(tl.int64) * memory.table_stride
    page = tl.load(table + row // (memory.SLABS * memory.SLAB_ROWS), live, 0)
    slab = (row // memory.SLAB_ROWS % memory.SLABS * memory.pages + page).to(tl.int64)
    return memory.data + (slab * memory.SLAB_ROWS + row % memory.SLAB_ROWS) * net.DIM


@triton.jit
def column_of(kind, head, net):
    """Where that head's Q, K or V starts in a projected row, and in the convolution's weights."""
    shared = kind * net.KEY_HEADS + head // (net.HEADS // net.KEY_HEADS)
    return tl.where(kind < VALUE, shared, 2 * net.KEY_HEADS + head) * net.DIM


@triton.jit
def conv_width(net):
    return (2 * net.KEY_HEADS + net.HEADS) * net.DIM


@triton.jit
def output_gate_column(head, net):
    return conv_width(net) + head * net.DIM


@triton.jit
def strength_column(head, net):
    """The decay's is HEADS further on."""
    return 2 * (net.KEY_HEADS + net.HEADS) * net.DIM + head


@triton.jit
def load_inputs(projected_row, head, net):
    """One token's, as float32 [INPUT_ROWS, DIM]."""
    kind, channel = tl.arange(0, INPUT_ROWS)[:, None], tl.arange(0, net.DIM)[None, :]
    qkv = tl.load(projected_row + column_of(kind, head, net) + channel, kind < GATES, 0.0)
    gates = projected_row + strength_column(head, net)
    strength, decay = tl.load(gates).to(tl.float32), tl.load(gates + net.HEADS).to(tl.float32)
    last_row = tl.where(channel == 0, strength, tl.where(channel == 1, decay, 0.0))
    return tl.where(kind < GATES, qkv.to(tl.float32), last_row)


@triton.jit
def conv_weights(tap, columns, live, net):
    return tl.load(net.conv + tap * conv_width(net) + columns, live, 0.0)


@triton.jit
def unit(rows):
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + 1e-6)


@triton.jit
def log_decay(given, rate, bias):
    x = given + bias
    return -rate * (tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x))))  # softplus, which cannot overflow


@triton.jit
def finished(recalled, output_gates, net):
    """Norm and gate [n, DIM] results."""
    scale = tl.rsqrt(tl.sum(recalled * recalled, 1, keep_dims=True) / net.DIM + net.eps)
    return recalled * scale * tl.load(net.gain + tl.arange(0, net.DIM)[None, :]) * silu(output_gates.to(tl.float32))
