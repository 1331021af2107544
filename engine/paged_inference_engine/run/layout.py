"""Turns a plan into the integers that the device needs. They are all that a tensor-parallel rank is told."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..ops.records import CudnnChunk
from ..schedule.plan import Plan
from .cudnn_chunks import cudnn_chunks
from .shared_tiles import SHARED_TILES, fill_shared

Array = TypeVar("Array", NDArray[np.int32], Tensor)
PADDED_ROWS = 2048  # above it, padding costs more than launching kernels one by one, so a step gets little
LITTLE_PADDING = 128
COLUMNS = {"tiles": 2, "output_tiles": 2, "chunks": 2, "shared_tiles": 4, "shared_rows": 3}


@dataclass(frozen=True, slots=True, kw_only=True)
class Fields(Generic[Array]):
    """Views of a step's one array, on the host or on the device. Rows are the decodes, then the chunks."""

    slots: Array  # [rows], -1 for padding
    positions: Array  # [rows], of chunks only
    decode_slots: Array  # [decodes], -1 for padding
    tiles: Array  # [tiles, 2]: first row, and row count
    chunks: Array  # [tiles, 2]: likewise for whole chunks, of which there are no more than tiles
    outputs: Array  # [outputs]: the rows that sample, of which decodes are the first, then those that score or pool
    output_tiles: Array  # [tiles, 2]: see `Batch`
    sample_slots: Array  # [outputs], for those that sample
    ahead: Array  # [outputs], likewise: see `DecodeRows`
    shared_tiles: Array  # see `Shared`
    shared_rows: Array
    cudnn_places: Array  # see `Cudnn`
    adapters: Array  # [rows] if any has one, -1 for none
    output_adapters: Array  # [outputs], likewise


class Shape(NamedTuple):
    """The sizes of a step, which fix every kernel launch in it. A CUDA graph serves all steps that fit its shape."""

    rows: int
    decodes: int  # rows, drafts included
    tiles: int
    outputs: int
    drafts: bool
    adapted: bool = False
    cudnn: bool = False

    def fits(self, other: "Shape") -> bool:
        return bool(self.tiles) == bool(other.tiles) and all(a <= b for a, b in zip(self, other, strict=True))

    @property
    def shares(self) -> bool:
        """Whether it has `Shared` tiles. Plain decodes and full steps of prompts would only pay for them."""
        return bool(self.tiles) and (self.rows <= PADDED_ROWS or self.cudnn)

    @property
    def size(self) -> int:
        return sum(map(_aligned, self._lengths().values()))

    def fields(self, data: Array) -> Fields[Array]:
        views, start = {}, 0
        for name, length in self._lengths().items():
            views[name] = data[start : start + length]
            start += _aligned(length)
        for name, columns in COLUMNS.items():
            views[name] = views[name].reshape(len(views[name]) // columns, columns)
        return Fields(**views)

    def blank(self) -> "Layout":
        """All padding: a step that launches every kernel and changes nothing."""
        data = np.zeros(self.size, np.int32)
        fields = self.fields(data)
        fields.slots[:] = fields.decode_slots[:] = fields.adapters[:] = fields.output_adapters[:] = -1
        fields.cudnn_places[:] = -1
        return Layout(shape=self, data=data, samples=0)

    def _lengths(self) -> dict[str, int]:
        return {
            "slots": self.rows,
            "positions": self.rows,
            "decode_slots": self.decodes,
            "tiles": 2 * self.tiles,
            "chunks": 2 * self.tiles,
            "outputs": self.outputs,
            "output_tiles": 2 * self.tiles,
            "sample_slots": self.outputs,
            "ahead": self.outputs,
            "shared_tiles": 4 * SHARED_TILES if self.shares else 0,
            "shared_rows": 3 * self.rows if self.shares else 0,
            "cudnn_places": self.rows if self.cudnn else 0,
            "adapters": self.rows if self.adapted else 0,
            "output_adapters": self.outputs if self.adapted else 0,
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    shape: Shape
    data: NDArray[np.int32]
    samples: int  # the leading output rows; the others score or pool
    cudnn_chunks: list[CudnnChunk] = field(default_factory=list)
    other_tiles: int = 0  # see `Cudnn`


class _Tile(NamedTuple):
    is_ours: bool  # not cuDNN's
    position: int
    row: int
    rows: int


def lay_out(plan: Plan, tile_rows: int, shapes: list[Shape], least_cudnn_pairs: float = math.inf) -> Layout:
    """Pad the plan to the first of `shapes` that it fits, if any."""
    decode_slots = [span.slot for span in plan.decodes for _ in range(span.rows)]
    decodes = rows = len(decode_slots)
    sampling, sample_slots = list(range(decodes)), decode_slots[:]
    scoring: list[int] = []
    tiles: list[_Tile] = []
    cudnn = cudnn_chunks(plan.chunks, decodes, least_cudnn_pairs)
    cudnn_rows = {chunk.slot: len(chunk.rows) for chunk in cudnn}
    for span in plan.chunks:
        taken = cudnn_rows.get(span.slot, 0)
        tiles += (
            _Tile(is_ours=done >= taken, position=span.start + done, row=rows + done, rows=end - done)
            for done, end in pairwise([*range(0, taken, tile_rows), *range(taken, span.rows, tile_rows), span.rows])
        )
        # A token's score is in the row before it.
        scoring += (rows + position - 1 - span.start for position in span.scored)
        scoring += range(rows + span.pooled.start - span.start, rows + span.pooled.stop - span.start)
        rows += span.rows
        if span.samples:
            sampling.append(rows - 1)
            sample_slots.append(span.slot)
    outputs, drafts = sampling + scoring, decodes > len(plan.decodes)
    adapted = any(span.adapter >= 0 for span in plan.spans)
    exact = Shape(
        rows=rows,
        decodes=decodes,
        tiles=len(tiles) or min(1, len(plan.shared)),
        outputs=max(1, len(outputs)),
        drafts=drafts,
        adapted=adapted,
        cudnn=bool(cudnn),
    )
    most = max(PADDED_ROWS, rows + LITTLE_PADDING)
    shape = next((shape for shape in shapes if rows <= shape.rows <= most and exact.fits(shape)), exact)

    data = shape.blank().data
    fields = shape.fields(data)
    fields.sample_slots[: len(sampling)] = sample_slots
    fields.slots[:decodes] = fields.decode_slots[:decodes] = fields.sample_slots[:decodes]
    if drafts:
        fields.ahead[:decodes] = [ahead for span in plan.decodes for ahead in range(span.rows)]
    row = decodes
    for index, span in enumerate(plan.chunks):
        fields.chunks[index] = row, span.rows
        fields.slots[row : row + span.rows] = span.slot
        fields.positions[row : row + span.rows] = np.arange(span.start, span.start + span.rows)
        row += span.rows
    if shape.tiles:  # without any, every row is an output
        fields.outputs[: len(outputs)] = outputs
    if shape.shares:
        fill_shared(plan, tile_rows, cudnn_rows, fields.shared_tiles, fields.shared_rows)
    if tiles:
        tiles.sort(reverse=True)  # ours, then cuDNN's. Late positions have the most to read, so they start first
        fields.tiles[: len(tiles)] = [(tile.row, tile.rows) for tile in tiles]
        has_output = _hold_any(fields.tiles, fields.outputs[: len(outputs)])
        fields.output_tiles[has_output] = fields.tiles[has_output]
    if adapted:
        fields.adapters[:rows] = np.repeat([span.adapter for span in plan.spans], [span.rows for span in plan.spans])
        fields.output_adapters[: len(outputs)] = fields.adapters[outputs]
    for chunk in cudnn:
        fields.cudnn_places[chunk.rows.start : chunk.rows.stop] = chunk.place + chunk.lead + np.arange(len(chunk.rows))
    other_tiles = sum(tile.is_ours for tile in tiles)
    return Layout(shape=shape, data=data, samples=len(sampling), cudnn_chunks=cudnn, other_tiles=other_tiles)


def _hold_any(tiles: NDArray[np.int32], rows: NDArray[np.int32]) -> NDArray[np.bool_]:
    (firsts, counts), ordered = tiles.T, np.sort(rows)
    return np.less(ordered.searchsorted(firsts), ordered.searchsorted(firsts + counts))


def _aligned(length: int) -> int:
    """Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""
    return -(-length // 4) * 4
