"""Defines what all recurrent layers share: when a state is written, and where its rows lie."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..records import Batch, States


class Span(NamedTuple):
    slot: int
    rows: dict[int, int]  # These are the batch's rows, by position.
    known: int  # The stored state holds so many positions.
    kept: int  # After the step, it will hold so many.


def spans_of(batch: Batch, interval: int) -> Iterator[Span]:
    slots = batch.slots.tolist()
    for slot, span in groupby(range(len(slots)), slots.__getitem__):
        if slot < 0:
            continue
        rows = {int(batch.positions[row]): row for row in span}
        first = min(rows)
        decoding = slot in batch.decodes.tolist()
        known = int(batch.state_lengths[slot]) if decoding else first
        kept = first + 1 if decoding else max(rows) + 1
        if decoding and kept - known < interval:
            kept = known
        yield Span(slot=slot, rows=rows, known=known, kept=kept)


def places_of(states: States, pages: Tensor, first: int, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the slab, page and row of consecutive rows of a sequence's memory, arranged in `shape`."""
    slabs, _, slab_rows, _ = states.values.shape
    rows = first + torch.arange(math.prod(shape)).view(shape)
    return rows // slab_rows % slabs, pages[rows // (slab_rows * slabs)].long(), rows % slab_rows
