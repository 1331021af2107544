"""Carries out a step's work on images, before its forward pass.

The leader runs the tower, and broadcasts the features that the step reads. Every rank puts them into one fixed buffer,
from which the forward pass takes them, so a step with images replays the same CUDA graph as one without.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..machine.group import Group
from ..machine.settled import Settled
from ..model.tower import Tower
from ..ops.records import RUN_ROWS, ImageRows
from ..schedule.plan import Plan
from ..schedule.tiles import TileWork
from ..spec.model import TowerSpec
from .slots import upload

PASS_PATCHES = 8192  # Whole tiles go through the tower together, up to so many patches. That bounds its memory.


def feature_rows(plan: Plan) -> NDArray[np.int64] | None:
    """Returns the row of the batch for each feature that the step reads, in order, or None if it reads none."""
    reading = [work for work in plan.image_tiles if len(work.positions)]
    if not reading:
        return None
    position_to_row = {}
    row = sum(span.rows for span in plan.decodes)
    for span in plan.chunks:
        position_to_row[span.slot] = row - span.start
        row += span.rows
    return np.concatenate([work.positions + position_to_row[work.slot] for work in reading], dtype=np.int64)


def image_working_bytes(tower: TowerSpec, config: Settled) -> int:
    """Returns a bound on all that this file and the tower allocate on a GPU."""
    hidden = tower.projector.outputs
    mlp_width = tower.layers[0].up.outputs
    patches = max(PASS_PATCHES, tower.tile_patches)
    # A pixel's value is held as a byte, twice in float32, and twice in the engine's precision.
    embedding = tower.patch_values * (1 + 2 * 4 + 2 * config.itemsize)
    layer = (10 * tower.width + 3 * mlp_width) * config.itemsize
    projected = 3 * hidden * config.itemsize // tower.merged_side**2
    kept_tile = 2 * tower.tile_patches * max(tower.width, hidden) * config.itemsize
    # Features are held in the buffer, in pieces, and joined. The merge then makes one more copy of the hidden states.
    features = 4 * _most_rows(config) * hidden * config.itemsize
    return patches * (embedding + layer + projected) + kept_tile + features


def _most_rows(config: Settled) -> int:
    """Counts the rows of the largest forward pass. However small steps are, compiling may run one of RUN_ROWS."""
    return max(config.max_num_batched_tokens, RUN_ROWS)


class ImageFeatures:
    def __init__(self, tower: Tower | None, embedding: Tensor, config: Settled, group: Group) -> None:
        """Only the leader has the tower. Features take the type and the width of the decoder's `embedding`."""
        self._tower = tower
        self._group = group
        self._features = embedding.new_zeros(_most_rows(config), embedding.shape[1])
        self._is_image = embedding.new_zeros(_most_rows(config), 1, dtype=torch.bool)
        self._has_marks = False
        self._kept: Tensor | None = None  # This is the unfinished tile: its hidden states, or else its features.

    def rows(self, count: int) -> ImageRows:
        """Returns views of the buffer, for a forward pass with so many rows."""
        return ImageRows(is_image=self._is_image[:count], features=self._features[:count])

    def write(self, tiles: list[TileWork], rows: NDArray[np.int64] | None) -> None:
        """Queues the tower's work, and leaves the buffer with features at just these rows."""
        if self._has_marks:
            self._is_image.zero_()
        self._has_marks = rows is not None
        pieces = list(self._compute(tiles))
        if rows is None:
            return
        if self._group.leads:
            features = torch.cat(pieces).to(self._features.dtype)
        else:
            features = self._features.new_empty(len(rows), self._features.shape[1])
        index = upload(rows, self._group.device)
        self._features.index_copy_(0, index, self._group.broadcast(features))
        self._is_image.index_fill_(0, index, True)

    def _compute(self, tiles: list[TileWork]) -> Iterator[Tensor]:
        """Yields the features that the step reads of each tile."""
        for _, group in groupby(tiles, lambda work: (work.layers.start, work.layers.stop, work.adapter)):
            assert self._tower
            alike = list(group)
            most = max(1, PASS_PATCHES // self._tower.spec.tile_patches)
            for first in range(0, len(alike), most):
                together = alike[first : first + most]
                for work, result in zip(together, self._advance(self._tower, together), strict=True):
                    if work.is_kept:
                        self._kept = result.clone()  # A view would keep the whole pass's result.
                    if len(work.positions):
                        yield result[work.features]

    def _advance(self, tower: Tower, together: list[TileWork]) -> Tensor:
        """Runs the tiles' layers. Returns their features if no layer is left, and otherwise their hidden states."""
        layers = together[0].layers
        adapter = together[0].adapter
        if layers.start == 0:
            x = tower.embed(upload(np.stack([work.pixels for work in together]), self._group.device))
        else:
            assert self._kept is not None
            x = self._kept[None]
        if not layers:
            return x
        x = tower.run(x, layers, adapter)
        return tower.project(x, adapter) if layers.stop == len(tower.layers) else x
