"""This kernel ends a Mamba-2 layer, for decodes and chunks alike, once every head has been scanned."""

import triton
import triton.language as tl

from ..launch import await_inputs
from ..pointwise import silu
from ..states import chunk_slots
from .inputs import CONV_HISTORY, given_inputs, kept_inputs


@triton.jit(do_not_specialize=["rows", "decodes", "inputs_at"])
def mamba_finish(
    projected, scanned, out, batch, rows, decodes, inputs_at, cache, net, PADDED: tl.constexpr, OVERLAP: tl.constexpr
):
    """Gates and norms one group of one row, and keeps the inputs that later steps read. The grid is (row, group)."""
    GROUP_WIDTH: tl.constexpr = net.WIDTH // net.GROUPS
    row = tl.program_id(0)
    slot = tl.load(batch.slots + row)
    inside = tl.arange(0, PADDED) < GROUP_WIDTH
    channel = tl.program_id(1) * GROUP_WIDTH + tl.arange(0, PADDED)
    gains = tl.load(net.gain + channel, inside, 0.0)
    await_inputs(OVERLAP)
    if slot < 0:
        return
    at = row.to(tl.int64) * net.WIDTH + channel
    output_gates = tl.load(projected + row.to(tl.int64) * net.PROJECTED + channel, inside, 0.0)
    gated = tl.load(scanned + at, inside, 0.0) * silu(output_gates.to(tl.float32))
    factor = tl.rsqrt(tl.sum(gated * gated) / GROUP_WIDTH + net.eps)
    tl.store(out + at, gated * factor * gains, inside)

    is_far_from_its_chunks_end = chunk_slots(batch, row + CONV_HISTORY, rows, decodes) == slot
    if not is_far_from_its_chunks_end:
        _keep_inputs(projected, row, slot, tl.load(batch.positions + row), inputs_at, cache, net, COLUMNS=PADDED)


@triton.jit
def _keep_inputs(projected, row, slot, position, inputs_at, cache, net, COLUMNS: tl.constexpr):
    """Stores a row's inputs in its sequence's memory. The row's programs take runs of COLUMNS columns in turn."""
    STORED: tl.constexpr = net.KEPT_ROWS * net.STATE_SIZE
    for first in range(tl.program_id(1) * COLUMNS, STORED, net.GROUPS * COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        inputs = tl.load(given_inputs(projected, row, column, net), column < net.CONV_WIDTH + net.HEADS, 0.0)
        kept = kept_inputs(cache, slot, inputs_at, position=position, column=column, live=column < STORED, net=net)
        tl.store(kept, inputs.to(tl.float32), column < STORED)
