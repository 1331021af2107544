"""Carries out a step's work on images, before its forward pass.

The leader runs the tower, and broadcasts the features that the step reads. Every rank puts them into fixed buffers,
from which the forward pass takes them, so a step with images replays the same CUDA graph as one without.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..machine.group import Group
from ..machine.settled import Settled
from ..model.attention import AttentionPart
from ..model.decoder import Decoder
from ..model.seeing import most_rows
from ..model.tower import PASS_PATCHES, Progress, Tower
from ..ops.records import ImageRows
from ..schedule.plan import Plan
from ..schedule.tiles import TileWork
from ..spec.model import TowerSpec
from .mrope import MRope, RopeRows, rope_rows
from .step_copies import upload


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageMarks:
    """Says what images change about a step's rows. Every rank is told this."""

    rows: NDArray[np.int64]  # These rows of the batch take the tiles' features, in order.
    sees_until: NDArray[np.int32] | None  # Each of those has one, if the decoder looks ahead inside an image.
    rope: RopeRows | None


def image_marks(plan: Plan, tower: TowerSpec, context: int) -> ImageMarks | None:
    """Returns None if images change nothing about the step."""
    reading = [work for work in plan.image_tiles if len(work.positions)]
    rows = _feature_rows(plan, reading) if reading else np.empty(0, np.int64)
    rope = rope_rows(plan, tower, rows, context) if tower.mrope_axes else None
    if not reading and rope is None:
        return None
    sees_until = None
    if tower.bidirectional_layers:  # A chunk reads such a tile to its end.
        tile_ends = np.array([work.positions[-1] + 1 for work in reading], np.int32)
        sees_until = tile_ends.repeat([len(work.positions) for work in reading])
    return ImageMarks(rows=rows, sees_until=sees_until, rope=rope)


def _feature_rows(plan: Plan, reading: list[TileWork]) -> NDArray[np.int64]:
    position_to_row = {}
    row = sum(span.rows for span in plan.decodes)
    for span in plan.chunks:
        position_to_row[span.slot] = row - span.start
        row += span.rows
    return np.concatenate([work.positions + position_to_row[work.slot] for work in reading], dtype=np.int64)


class ImageFeatures:
    def __init__(self, spec: TowerSpec, model: Decoder[Any], config: Settled, group: Group) -> None:
        """Only the leader's model has the tower. Features take the type and the width of its embedding."""
        embedding = model.embedding
        rows = most_rows(config)
        self._tower = model.tower
        self._group = group
        self._features = embedding.new_zeros(rows, 1 + len(spec.deepstack), embedding.shape[1])
        self._is_image = embedding.new_zeros(rows, 1, dtype=torch.bool)
        self._sees_until = embedding.new_zeros(rows, dtype=torch.int32) if spec.bidirectional_layers else None
        self._has_marks = False
        self._kept: dict[int, Progress | Tensor] = {}  # A slot has its unfinished tile, or else the unread features.
        self._mrope = None
        if spec.mrope_axes:
            [rotation] = {part.attention.rotation for part in model.parts if isinstance(part, AttentionPart)}
            assert rotation
            self._mrope = MRope(spec, rotation.table, config.max_model_len)

    def batch_fields(self, rows: int, *, has_chunks: bool) -> dict[str, Any]:
        """Returns the fields of `Batch` that images need, as views of the buffers."""
        fields: dict[str, Any] = {}
        if self._mrope:
            fields["rope_shifts"] = self._mrope.shifts[:rows]
        if has_chunks:
            features = self._features[:rows]
            is_image = self._is_image[:rows]
            fields["images"] = ImageRows(is_image=is_image, features=features[:, 0], deepstack=features[:, 1:])
        if has_chunks and self._sees_until is not None:
            fields["sees_until"] = self._sees_until[:rows]
        return fields

    def write(self, tiles: list[TileWork], slots_with_tiles: list[int], marks: ImageMarks | None) -> None:
        """Queues the tower's work, and leaves the buffers with just these marks."""
        if self._mrope:
            self._mrope.write(marks.rope if marks else None)
        self._clear()
        if tiles:  # An aborted request may have left a tile, whose memory these need.
            going_on = {*slots_with_tiles, *(work.slot for work in tiles if work.slices.start)}
            self._kept = {slot: kept for slot, kept in self._kept.items() if slot in going_on}
        pieces = list(self._compute(tiles))
        if marks is None or not len(marks.rows):
            return
        self._has_marks = True
        if self._group.leads:
            features = torch.cat(pieces).to(self._features.dtype)
        else:
            features = self._features.new_empty(len(marks.rows), *self._features.shape[1:])
        index = upload(marks.rows, self._group.device)
        self._features.index_copy_(0, index, self._group.broadcast(features))
        self._is_image.index_fill_(0, index, True)
        if self._sees_until is not None and marks.sees_until is not None:
            self._sees_until.index_copy_(0, index, upload(marks.sees_until, self._group.device))

    def _clear(self) -> None:
        if self._has_marks:
            self._is_image.zero_()
            if self._sees_until is not None:
                self._sees_until.zero_()
        self._has_marks = False

    def _compute(self, tiles: list[TileWork]) -> Iterator[Tensor]:
        """Yields the features that the step reads of each tile."""
        for _, group in groupby(tiles, lambda work: (work.slices.start, work.slices, work.adapter, work.pixels.shape)):
            assert self._tower
            alike = list(group)
            height, width, _ = alike[0].pixels.shape
            are_new = alike[0].slices.start == 0
            most = max(1, PASS_PATCHES // self._tower.spec.patches_in(height, width)) if are_new else 1
            for first in range(0, len(alike), most):
                yield from self._run_together(self._tower, alike[first : first + most])

    def _run_together(self, tower: Tower, together: list[TileWork]) -> Iterator[Tensor]:
        result = self._advance(tower, together)
        if isinstance(result, Progress):  # Only one tile has slices left after a step, so it has had a pass of its own.
            self._kept[together[0].slot] = result
            return
        height, width, _ = together[0].pixels.shape
        tokens = tower.spec.input.tokens_in(height, width)
        for work, features in zip(together, result, strict=True):
            read_before = tokens - len(features)
            start = work.features.start - read_before
            stop = max(0, work.features.stop - read_before)
            if work.is_kept:  # A view would keep all the other features too.
                self._kept[work.slot] = features[None, stop:].clone()
            if len(work.positions):
                yield features[start:stop]

    def _advance(self, tower: Tower, together: list[TileWork]) -> Progress | Tensor:
        """Runs the tiles' slices. Returns their unread features if no slice is left."""
        slices = together[0].slices
        slices_per_layer = together[0].slices_per_layer
        if slices.start == 0:
            self._kept.pop(together[0].slot, None)  # The slot's last owner may have left one.
            pixels = upload(np.stack([work.pixels for work in together]), self._group.device)
            so_far: Progress | Tensor = tower.embed(pixels, together[0].adapter)
        else:
            so_far = self._kept.pop(together[0].slot)
        if not isinstance(so_far, Progress):
            return so_far
        so_far = tower.run(so_far, slices, slices_per_layer)
        return tower.project(so_far) if slices.stop == tower.spec.depth * slices_per_layer else so_far
