"""The kernels of all recurrent layers share these helpers, which find a sequence's memory and a batch's chunks."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import api
from ..records import Batch, States
from .launch import constant

LONGEST_SPAN = tl.constexpr(triton.next_power_of_2(1 + api.MAX_DRAFTS))


class StateCache(NamedTuple):
    """Holds a `records.States` in the form that kernels take, with the slots' tables of pages."""

    data: Tensor
    pages: int
    page_tables: Tensor
    table_stride: int
    SLABS: tl.constexpr
    SLAB_ROWS: tl.constexpr
    RECENT: tl.constexpr
    INTERVAL: tl.constexpr


class Rows(NamedTuple):
    """Describes a batch's rows. The first few may be decodes, which a prefill's kernels leave alone."""

    slots: Tensor
    positions: Tensor
    decode_slots: Tensor


def state_cache(states: States, batch: Batch) -> StateCache:
    slabs, pages, slab_rows, _ = states.values.shape
    return StateCache(
        data=states.values,
        pages=pages,
        page_tables=batch.state_pages,
        table_stride=batch.state_pages.stride(0),
        SLABS=constant(slabs),
        SLAB_ROWS=constant(slab_rows),
        RECENT=constant(states.recent),
        INTERVAL=constant(states.interval),
    )


@triton.jit
def row_start(cache, slot, row, live, DIM: tl.constexpr):
    """Returns pointers to the starts of rows of a sequence's memory, each of which has DIM values."""
    row = row.to(tl.uint32)  # Dividing takes fewer instructions without a sign.
    table = cache.page_tables + slot.to(tl.int64) * cache.table_stride
    page = tl.load(table + row // (cache.SLABS * cache.SLAB_ROWS), live, 0)
    slab = (row // cache.SLAB_ROWS % cache.SLABS * cache.pages + page).to(tl.int64)
    return cache.data + (slab * cache.SLAB_ROWS + row % cache.SLAB_ROWS) * DIM


@triton.jit
def chunk_slots(batch, row, rows, decodes):
    """Returns the slots of rows that are in chunks, and -1 for decodes and padding."""
    decoding = tl.load(batch.decode_slots + row, row < decodes, -1) >= 0
    return tl.where(decoding, -1, tl.load(batch.slots + row, row < rows, -1))


@triton.jit
def in_same_chunk(batch, row, slot, back):
    """Says whether the row that is `back` rows earlier belongs to the same chunk."""
    return (slot >= 0) & (tl.load(batch.slots + row - back, (slot >= 0) & (row >= back), -1) == slot)
