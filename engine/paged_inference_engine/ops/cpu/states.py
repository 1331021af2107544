"""All recurrent layers group a step's spans in this way, and find the rows of their memory with this."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor

from ..records import Batch, States

TOGETHER = 4  # So many decodes go together, so that their states stay in the cache between the passes over them.


@dataclass(frozen=True, slots=True, kw_only=True)
class Spans:
    """Describes spans in consecutive rows that all have the same counts."""

    slots: Tensor
    rows: slice
    known: Tensor  # [span]. Its state holds so many positions.
    pending: int  # So many tokens lie between those and its rows.
    kept: int  # So many of the pending tokens and the rows go into the stored state.


def places_of(states: States, pages: Tensor, rows: Tensor) -> Tensor:
    """Returns where these [span, n] rows of each span's memory lie among all the arena's rows."""
    slabs, page_count, slab_rows, _ = states.values.shape
    page = pages.gather(1, rows // (slab_rows * slabs))
    slab = rows // slab_rows % slabs
    return ((slab * page_count + page) * slab_rows + rows % slab_rows).flatten()


@lru_cache(maxsize=1)
def alike_spans(batch: Batch, interval: int) -> list[Spans]:
    """Groups the step's spans. All layers share the result."""
    slots = batch.slots.tolist()
    positions = batch.positions.tolist()
    lengths = batch.state_lengths.tolist()
    decodes = int((batch.decodes >= 0).sum())
    spans = []
    for slot, span in groupby(range(len(slots)), slots.__getitem__):
        first, *others = span
        if slot >= 0:
            pending = positions[first] - lengths[slot] if first < decodes else 0
            decode_keeps = pending + 1 if pending + 1 >= interval else 0
            kept = decode_keeps if first < decodes else 1 + len(others)
            spans.append((first, (1 + len(others), pending, kept)))
    groups = []
    for (rows, pending, kept), alike in groupby(spans, lambda span: span[1]):
        for firsts in torch.tensor([first for first, _ in alike]).split(TOGETHER):
            covered = slice(int(firsts[0]), int(firsts[-1]) + rows)
            known = batch.positions[firsts].long() - pending
            groups.append(Spans(slots=batch.slots[firsts], rows=covered, known=known, pending=pending, kept=kept))
    return groups
