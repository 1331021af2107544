"""Drafts with a head that makes one token in each pass.

A row needs the feature of the position before it, and only the device knows how many drafts were accepted. So each slot
keeps the features of its latest positions, each at its position modulo their number. A pass puts its guess there too,
and the target's true feature overwrites it in the same step.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.drafts.chain import ChainHead
from ...ops.records import LENGTH, Batch, DecodeRows
from .drawing import Drawing


class ChainDrafter:
    def __init__(self, head: ChainHead[Any], drawing: Drawing, *, most_drafts: int) -> None:
        self._head = head
        self._drawing = drawing
        self._kept = 1 + most_drafts
        slots = len(drawing.table.header) + 1  # Rows that are not kept write to the last one, as slot -1.
        self._features = head.embedding.new_zeros(slots, self._kept, head.embedding.shape[1])

    def passes(self, count: int) -> list[range]:
        return [range(ahead, ahead + 1) for ahead in range(count)]

    def draft(self, batch: Batch, rows: DecodeRows, *, width: int) -> None:
        head = self._head
        attending = batch
        if not head.keeps_kv:  # Every pass then attends from the last position that the target has read.
            last_read = self._drawing.table.header[batch.slots, LENGTH] - 2
            attending = replace(batch, positions=last_read.where(batch.slots >= 0, 0))
        guess = head.advance(self._recall(batch), attending)
        self._keep(guess.features, batch.slots, batch)
        self._drawing.write(self._drawing.pick(head.logits(guess.normed), rows), rows)

    def absorb(self, batch: Batch, taps: list[Tensor]) -> None:
        features = self._head.features(taps)
        slots = batch.slots
        if self._head.keeps_kv:
            earlier_features = self._recall(batch)
            if not batch.independent:
                continues_span = slots == F.pad(slots, (1, 0), value=-1)[:-1]
                earlier_features = torch.where(continues_span[:, None], features.roll(1, 0), earlier_features)
            self._head.absorb(earlier_features, batch)
        if not batch.independent:
            is_overtaken = slots == F.pad(slots, (0, self._kept), value=-1)[self._kept :]
            slots = slots.masked_fill(is_overtaken, -1)
        self._keep(features, slots, batch)

    def forget(self, slots: Tensor) -> None:
        """After a hit in the prefix cache, one row then reads zeros as its feature. That can cost only acceptance."""
        self._features.index_fill_(0, slots, 0)

    def _recall(self, batch: Batch) -> Tensor:
        return self._features[batch.slots, (batch.positions - 1) % self._kept]

    def _keep(self, features: Tensor, slots: Tensor, batch: Batch) -> None:
        self._features[slots, batch.positions % self._kept] = features.to(self._features.dtype)
