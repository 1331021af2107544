"""Turns a plan into the integers that the device needs. They are all that a tensor-parallel rank is told."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .plan import Plan

Array = TypeVar("Array", NDArray[np.int32], Tensor)
PADDED_ROWS = 2048  # above it, padding costs more than launching kernels one by one, so a step gets little


class Shape(NamedTuple):
    """The sizes of a step, which fix every kernel launch in it. A CUDA graph serves all steps that fit its shape."""

    rows: int
    decodes: int  # rows, drafts included
    tiles: int
    outputs: int
    drafts: bool

    def fits(self, other: "Shape") -> bool:
        return bool(self.tiles) == bool(other.tiles) and all(a <= b for a, b in zip(self, other, strict=True))

    @property
    def size(self) -> int:
        return sum(map(_aligned, self._lengths()))

    def split(self, data: Array) -> list[Array]:
        """Views of a step's data: slots, offsets, decodes, tiles, outputs and picks."""
        parts, start = [], 0
        for length in self._lengths():
            parts.append(data[start : start + length])
            start += _aligned(length)
        return parts

    def picks(self, data: Tensor, samples: int) -> Tensor:
        start = len(data) - _aligned(2 * self.outputs)
        return data[start : start + 2 * samples].view(samples, 2)

    def blank(self) -> "Layout":
        """All padding: a step that launches every kernel and changes nothing."""
        data = np.zeros(self.size, np.int32)
        slots, _, decodes, *_ = self.split(data)
        slots[:] = decodes[:] = -1
        return Layout(self, data, 0)

    def _lengths(self) -> tuple[int, ...]:
        return self.rows, self.rows, self.decodes, 2 * self.tiles, self.outputs, 2 * self.outputs


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Shape
    data: NDArray[np.int32]
    samples: int  # the leading output rows; the others score


def lay_out(plan: Plan, tile_rows: int, shapes: list[Shape]) -> Layout:
    """Pad the plan to the first of `shapes` that it fits, if any."""
    slots = [span.slot for span in plan.decodes for _ in range(span.rows)]
    ahead = [draft for span in plan.decodes for draft in range(span.rows)]
    decodes = rows = len(slots)
    outputs, scoring = list(range(decodes)), list[int]()
    tiles: list[tuple[int, int, int]] = []
    for span in plan.chunks:
        tiles += [(span.start + n, rows + n, min(tile_rows, span.rows - n)) for n in range(0, span.rows, tile_rows)]
        scoring += range(rows + span.scored.start - 1 - span.start, rows + span.scored.stop - 1 - span.start)
        rows += span.rows
        if span.samples:
            outputs.append(rows - 1)
            slots.append(span.slot)
    samples = len(outputs)
    outputs += scoring
    exact = Shape(rows, decodes, len(tiles), max(1, len(outputs)), decodes > len(plan.decodes))
    most = max(PADDED_ROWS, rows + 128)
    shape = next((shape for shape in shapes if rows <= shape.rows <= most and exact.fits(shape)), exact)

    data = shape.blank().data
    row_slots, offsets, decode_slots, tile_table, output_rows, picks = shape.split(data)
    picks[: 2 * samples : 2], picks[1 : 2 * decodes : 2] = slots, ahead
    row_slots[:decodes] = decode_slots[:decodes] = picks[: 2 * decodes : 2]
    offsets[:decodes] = -1 - picks[1 : 2 * decodes : 2]
    row = decodes
    for span in plan.chunks:
        row_slots[row : row + span.rows] = span.slot
        offsets[row : row + span.rows] = np.arange(span.start, span.start + span.rows)
        row += span.rows
    if tiles:
        tiles.sort(reverse=True)  # the latest positions have the most to read, so they start first
        tile_table[: 2 * len(tiles)] = [number for tile in tiles for number in tile[1:]]
        output_rows[: len(outputs)] = outputs
    return Layout(shape, data, samples)


def _aligned(length: int) -> int:
    """Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""
    return -(-length // 4) * 4
