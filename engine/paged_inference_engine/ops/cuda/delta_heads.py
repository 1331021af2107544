"""What the delta net's kernels share: where a head's inputs and memory lie, and its small formulas."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import records
from .pointwise import silu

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

    values: Tensor
    pages: int
    page_tables: Tensor
    table_stride: int
    SLABS: tl.constexpr
    SLAB_ROWS: tl.constexpr
    RECENT: tl.constexpr


@triton.jit
def head_row(first_row, head, memory, net):
    """The first of that head's rows of memory."""
    return first_row + head * (net.DIM + memory.RECENT * INPUT_ROWS)


@triton.jit
def memory_rows(memory, slot, row, live, net):
    """Pointers to the [n, 1] rows of a slot's memory, as [n, DIM]."""
    table = memory.page_tables + slot.to(tl.int64) * memory.table_stride
    page = tl.load(table + row // (memory.SLABS * memory.SLAB_ROWS), live, 0)
    slab = (row // memory.SLAB_ROWS % memory.SLABS * memory.pages + page).to(tl.int64)
    return memory.values + (slab * memory.SLAB_ROWS + row % memory.SLAB_ROWS) * net.DIM + tl.arange(0, net.DIM)[None, :]


@triton.jit
def input_row(start, position, kind, memory, net):
    """Where the head whose memory begins at `start` keeps that row of that position's inputs."""
    return start + net.DIM + position % memory.RECENT * INPUT_ROWS + kind


@triton.jit
def column_of(kind, head, net):
    """Where that head's Q, K or V starts in a projected row, and in the convolution's weights."""
    shared = kind * net.KEY_HEADS + head // (net.HEADS // net.KEY_HEADS)
    return tl.where(kind < VALUE, shared, 2 * net.KEY_HEADS + head) * net.DIM


@triton.jit
def output_gate_column(head, net):
    return (2 * net.KEY_HEADS + net.HEADS + head) * net.DIM


@triton.jit
def strength_column(head, net):
    """The decay's is HEADS further on."""
    return 2 * (net.KEY_HEADS + net.HEADS) * net.DIM + head


@triton.jit
def load_inputs(projected_row, head, net):
    """One token's, as float32 [INPUT_ROWS, DIM]."""
    kind, channel = tl.arange(0, INPUT_ROWS)[:, None], tl.arange(0, net.DIM)[None, :]
    qkv = tl.load(projected_row + column_of(kind, head, net) + channel, kind < GATES, 0.0)
    gates = tl.load(projected_row + strength_column(head, net) + channel * net.HEADS, channel < 2, 0.0)
    return tl.where(kind < GATES, qkv, gates).to(tl.float32)


@triton.jit
def conv_weights(tap, columns, live, net):
    return tl.load(net.conv + tap * (2 * net.KEY_HEADS + net.HEADS) * net.DIM + columns, live, 0.0)


@triton.jit
def unit(rows):
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + 1e-6)


@triton.jit
def log_decay(given, rate, bias):
    x = given + bias
    return -rate * (tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x))))  # softplus, which cannot overflow


@triton.jit
def finished(recalled, gain, output_gates, net):
    """Norm and gate [DIM, n] results."""
    scale = tl.rsqrt(tl.sum(recalled * recalled, 0, keep_dims=True) / net.DIM + net.eps)
    return recalled * scale * gain * silu(output_gates.to(tl.float32))
