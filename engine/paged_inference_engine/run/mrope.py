"""Gives a step's rows their angles under M-RoPE, in which an image's token has a time, a row and a column.

The attention kernels know nothing of that. They read RoPE's table at a row's position plus its `Batch.rope_shifts`.
For text, the shift leads to the ordinary angles of an earlier position. For an image's row, it leads to a spare row at
the table's end, which is put together here from the angles of its three coordinates. While no sequence of a step has an
image, all shifts are 0 and nothing is done.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..schedule.plan import Plan
from ..spec.model import TowerSpec
from .step_copies import upload


class RopeRows(NamedTuple):
    shifts: NDArray[np.int32]  # [row]
    coordinates: NDArray[np.int64]  # [image row, time row or column]


def rope_rows(plan: Plan, tower: TowerSpec, image_rows: NDArray[np.int64], context: int) -> RopeRows | None:
    """Returns None if no sequence of the step has an image. `image_rows` are the rows that the tiles' features take."""
    if not any(span.seq.rope_shifts for span in plan.spans):
        return None
    of_decodes = [span.seq.rope_shifts.last if span.seq.rope_shifts else 0 for span in plan.decodes]
    by_span = [np.repeat(of_decodes, [span.rows for span in plan.decodes])] if plan.decodes else []
    for span in plan.chunks:
        positions = np.arange(span.start, span.start + span.rows)
        by_span.append(span.seq.rope_shifts.at(positions) if span.seq.rope_shifts else np.zeros_like(positions))
    shifts = np.concatenate(by_span, dtype=np.int32)
    reading = [work for work in plan.image_tiles if len(work.positions)]
    if not reading:
        return RopeRows(shifts, np.empty((0, 3), np.int64))

    positions = np.concatenate([work.positions for work in reading])
    place_in_tile = np.concatenate([np.arange(work.features.start, work.features.stop) for work in reading])
    columns = [work.pixels.shape[1] // tower.token_side for work in reading]
    row, column = np.divmod(place_in_tile, np.repeat(columns, [len(work.positions) for work in reading]))
    time = positions - place_in_tile + shifts[image_rows]
    shifts[image_rows] = context + np.arange(len(positions)) - positions
    return RopeRows(shifts, np.stack([time, time + row, time + column], 1))


class MRope:
    def __init__(self, tower: TowerSpec, table: Tensor, context: int) -> None:
        """`table` is the decoder's `Rotation.table`, whose rows after the first `context` are spare."""
        self._angles = table[:context]
        self._spare = table[context:]
        self._axes = torch.tensor(tower.mrope_axes * 2, device=table.device)  # for the cosines, and then the sines
        self._is_shifted = False
        self.shifts = torch.zeros(len(self._spare), dtype=torch.int32, device=table.device)

    def write(self, rows: RopeRows | None) -> None:
        if self._is_shifted:
            self.shifts.zero_()
        self._is_shifted = rows is not None
        if rows is None:
            return
        self.shifts[: len(rows.shifts)] = upload(rows.shifts, self.shifts.device)
        if len(rows.coordinates):
            by_channel = upload(rows.coordinates, self.shifts.device).index_select(1, self._axes)
            self._spare[: len(by_channel)] = self._angles.gather(0, by_channel)
