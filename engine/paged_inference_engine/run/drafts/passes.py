"""Lays out and runs a drafter's passes on one rank. On a GPU, each is a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ...machine.group import Group
from ...machine.settled import Settled
from ...model.decoder import Decoder
from ...model.drafts.chain import ChainHead
from ...ops.records import Batch, DecodeRows, Table
from ...spec.model import ModelSpec
from ..graphs import DECODE_ROWS, Graphs, up_to
from ..layout import Layout, Shape, decoding_shape, lay_out_draft_pass
from ..step_copies import upload
from .block import BlockDrafter
from .chain import ChainDrafter
from .drafter import Drafter, NgramDrafter
from .drawing import Drawing

PASS_ROWS = 256  # A pass has at most so many rows, which bounds its logits. Reading its weights is then no great share.


class DraftPasses:
    def __init__(
        self,
        spec: ModelSpec,
        config: Settled,
        *,
        model: Decoder[Any],
        table: Table,
        group: Group,
        batch_of: Callable[[Shape, Tensor], Batch],
    ) -> None:
        self.drafter = _drafter(model, table, group, config)
        self._device = group.device
        self._batch_of = batch_of
        self._last_asked: tuple[list[int], int] = [], 0
        self._last_layouts: list[Layout] = []
        self.shapes: list[Shape] = []
        self.graphs: Graphs[None] | None = None
        if group.capturable:
            widths = {len(rows) for count in draft_counts(spec, config) for rows in self.drafter.passes(count)}
            self.shapes = [shape for width in sorted(widths) for shape in _shapes(width, config.max_num_seqs)]
            self.graphs = Graphs(self._forward, self.shapes, self._device)

    def lay_out(self, slots: list[int], count: int) -> list[Layout]:
        """Returns the passes that give each of these slots so many drafts."""
        if (slots, count) != self._last_asked:  # Most steps have the same slots as the one before.
            self._last_asked = slots, count
            self._last_layouts = self._lay_out_anew(slots, count)
        return self._last_layouts

    def _lay_out_anew(self, slots: list[int], count: int) -> list[Layout]:
        layouts = []
        for rows in self.drafter.passes(count) if slots else ():
            at_once = PASS_ROWS // len(rows)
            for first in range(0, len(slots), at_once):
                layouts.append(lay_out_draft_pass(slots[first : first + at_once], rows, self.shapes))
        return layouts

    def begin(self, started_slots: list[int], layouts: list[Layout]) -> None:
        """Queues a step's passes, once the drafter has forgotten the slots in which new sequences start."""
        if started_slots:
            self.drafter.forget(upload(np.array(started_slots, np.int64), self._device))
        for layout in layouts:
            if self.graphs:
                self.graphs.run(layout.shape, layout.data)
            else:
                self._forward(layout.shape, upload(layout.data, self._device))

    def blank_passes(self, most_rows: int = PASS_ROWS) -> list[Callable[[], None]]:
        """Returns a pass for each graph, which launches its kernels and changes nothing. The largest comes first."""
        shapes = sorted((shape for shape in self.shapes if shape.rows <= most_rows), reverse=True)
        return [partial(self._forward, shape, upload(shape.blank().data, self._device)) for shape in shapes]

    def _forward(self, shape: Shape, data: Tensor) -> None:
        fields = shape.fields(data)
        rows = DecodeRows(slots=fields.decode_slots, ahead=fields.ahead)
        self.drafter.draft(self._batch_of(shape, data), rows, width=1 + shape.drafts)


def draft_counts(spec: ModelSpec, config: Settled) -> tuple[int, ...]:
    """Returns the numbers of drafts that a step may make, apart from none."""
    if not config.speculative_tokens:
        return ()
    return spec.draft.counts if spec.draft else (config.speculative_tokens,)


def _drafter(model: Decoder[Any], table: Table, group: Group, config: Settled) -> Drafter:
    head = model.draft_head
    if head is None:
        return NgramDrafter(model.ops, table)
    drawing = Drawing(ops=model.ops, group=group, table=table, vocab_size=model.split.vocab_size)
    if isinstance(head, ChainHead):
        return ChainDrafter(head, drawing, most_drafts=config.speculative_tokens)
    return BlockDrafter(head, drawing)


def _shapes(width: int, most_sequences: int) -> list[Shape]:
    sizes = up_to(min(most_sequences, PASS_ROWS // width), DECODE_ROWS)
    return [decoding_shape(sequences * width, drafts=width - 1) for sequences in sizes]
