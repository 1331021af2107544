"""Turns a plan into the integers that the device needs for its forward pass."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..ops.records import CudnnChunk, ExpandedChunk
from ..schedule.plan import Plan, Span
from .cudnn_chunks import cudnn_chunks
from .expanded_chunks import expanded_chunks
from .shared_tiles import SHARED_TILES, fill_shared
from .slots import aligned

Array = TypeVar("Array", NDArray[np.int32], Tensor)
PADDED_ROWS = 2048  # Above this, padding costs more than launching kernels one by one, so a step gets only a little.
LITTLE_PADDING = 128
COLUMNS = {"tiles": 2, "output_tiles": 2, "chunks": 2, "shared_tiles": 4, "shared_rows": 3}


@dataclass(frozen=True, slots=True, kw_only=True)
class Fields(Generic[Array]):
    """Holds views of a step's one array, on the host or on the device. The rows are the decodes, then the chunks.

    `Batch`, `DecodeRows`, `Shared` and `Cudnn` explain the fields that are passed on to them.
    """

    slots: Array  # [rows]. Padding has -1.
    positions: Array  # [rows]. Only the chunks' are filled in.
    decode_slots: Array  # [decodes]. Padding has -1.
    tiles: Array  # [tiles, 2]
    chunks: Array  # [tiles, 2]. There are never more chunks than tiles.
    outputs: Array  # [outputs]. Decodes come first, then other rows that sample, then those that score or pool.
    output_tiles: Array  # [tiles, 2]
    sample_slots: Array  # [outputs]. Only those that sample are filled in.
    ahead: Array  # [outputs]. Only those that sample are filled in.
    shared_tiles: Array
    shared_rows: Array
    cudnn_places: Array
    adapters: Array  # [rows], or empty if no row has one. A row without one has -1.
    output_adapters: Array  # [outputs], or empty if no row has one.


class Shape(NamedTuple):
    """Holds the sizes of a step, which fix every kernel launch in it. A CUDA graph serves all steps that fit it."""

    rows: int
    decodes: int  # These are rows, drafts included.
    tiles: int
    outputs: int
    drafts: int  # No decode has more rows than one and this many.
    adapted: bool = False
    cudnn: bool = False
    expands: bool = False

    def fits(self, graph: "Shape") -> bool:
        """Tells whether a step of this shape can be padded to the graph's."""
        has_room = (
            self.rows <= graph.rows
            and self.decodes <= graph.decodes
            and self.tiles <= graph.tiles
            and self.outputs <= graph.outputs
            and self.drafts <= graph.drafts
        )
        return has_room and self.has_chunks == graph.has_chunks and self.features <= graph.features

    @property
    def has_chunks(self) -> bool:
        return self.tiles > 0

    @property
    def features(self) -> frozenset[str]:
        """Names the optional kernels that it launches. A step that does not need them can still run them."""
        flags = {"adapters": self.adapted, "cudnn": self.cudnn, "expansion": self.expands}
        return frozenset(name for name, is_on in flags.items() if is_on)

    @property
    def shares(self) -> bool:
        """Tells whether it has `Shared` tiles. Plain decodes and full prefill steps would only pay for them."""
        return self.tiles > 0 and (self.rows <= PADDED_ROWS or self.cudnn)

    @property
    def size(self) -> int:
        return _places(self).size

    def fields(self, data: Array) -> Fields[Array]:
        views = {name: data[place] for name, place in _places(self).of_fields.items()}
        for name, columns in COLUMNS.items():
            views[name] = views[name].reshape(len(views[name]) // columns, columns)
        return Fields(**views)

    def leading(self, data: Tensor, name: str, count: int) -> Tensor:
        """Returns the first entries of one flat field. A view of a tensor is slow to make, and `fields` makes many."""
        start = _places(self).of_fields[name].start
        return data[start : start + count]

    def blank(self) -> "Layout":
        """Returns a step that is all padding. It launches every kernel and changes nothing."""
        data = np.zeros(self.size, np.int32)
        _pad(self.fields(data))
        return Layout(shape=self, data=data, samples=0)

    def lengths(self) -> dict[str, int]:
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


class _Places(NamedTuple):
    of_fields: dict[str, slice]
    size: int


@lru_cache(maxsize=1024)  # That is more than an engine has graphs.
def _places(shape: Shape) -> _Places:
    of_fields = {}
    start = 0
    for name, length in shape.lengths().items():
        of_fields[name] = slice(start, start + length)
        start += aligned(length)
    return _Places(of_fields=of_fields, size=start)


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    shape: Shape
    data: NDArray[np.int32]
    samples: int  # So many leading output rows sample. The others score or pool.
    scores: int = 0  # So many of those others score.
    cudnn_chunks: list[CudnnChunk] = field(default_factory=list)
    expanded_chunks: list[ExpandedChunk] = field(default_factory=list)
    other_tiles: int = 0  # See `Cudnn` and `Expanded`.


class _Tile(NamedTuple):
    is_ours: bool  # Otherwise cuDNN takes its rows, or they are expanded.
    position: int
    row: int
    rows: int


def lay_out(
    plan: Plan,
    tile_rows: int,
    shapes: list[Shape],
    least_cudnn_pairs: float = math.inf,
    least_expanded_pairs: float = math.inf,
) -> Layout:
    """Pads the plan to the first of `shapes` that it fits, if there is one."""
    sample_slots = [span.slot for span in plan.decodes for _ in range(span.rows)]
    decodes = len(sample_slots)
    cudnn = cudnn_chunks(plan.chunks, decodes, least_cudnn_pairs)
    cudnn_rows = {chunk.slot: len(chunk.rows) for chunk in cudnn}
    expanded = expanded_chunks(plan.chunks, decodes, least_expanded_pairs)
    assert not (cudnn and expanded), "no model has both plain and latent attention"
    taken_rows = cudnn_rows | {chunk.slot: len(chunk.rows) for chunk in expanded}

    rows = decodes
    sampling = list(range(decodes))
    scoring: list[int] = []
    tiles: list[_Tile] = []
    for span in plan.chunks:
        tiles += _tiles_of(span, first_row=rows, tile_rows=tile_rows, taken_rows=taken_rows.get(span.slot, 0))
        position_to_row = rows - span.start
        scoring += [position - 1 + position_to_row for position in span.scored]  # A token's logits are a row before it.
        scoring += range(span.pooled.start + position_to_row, span.pooled.stop + position_to_row)
        rows += span.rows
        if span.samples:
            sampling.append(rows - 1)
            sample_slots.append(span.slot)
    outputs = sampling + scoring

    exact = Shape(
        rows=rows,
        decodes=decodes,
        tiles=len(tiles) or min(1, len(plan.shared)),  # Only shapes with tiles can read shared prefixes once.
        outputs=max(1, len(outputs)),
        drafts=plan.drafts if decodes > len(plan.decodes) else 0,
        adapted=any(span.adapter >= 0 for span in plan.spans),
        cudnn=bool(cudnn),
        expands=bool(expanded),
    )
    most_rows = max(PADDED_ROWS, rows + LITTLE_PADDING)
    graph = next((shape for shape in shapes if rows <= shape.rows <= most_rows and exact.fits(shape)), None)
    shape = graph or _with_compiled_kernels(exact, shapes)

    data = np.zeros(shape.size, np.int32)
    fields = shape.fields(data)
    _pad(fields)
    fields.sample_slots[: len(sampling)] = sample_slots
    fields.slots[:decodes] = fields.decode_slots[:decodes] = fields.sample_slots[:decodes]
    if exact.drafts:
        fields.ahead[:decodes] = [ahead for span in plan.decodes for ahead in range(span.rows)]
    _fill_chunks(fields, plan.chunks, first_row=decodes)
    if shape.has_chunks:  # Without any, every row is an output.
        fields.outputs[: len(outputs)] = outputs
    if shape.shares:
        fill_shared(plan, tile_rows, cudnn_rows, fields.shared_tiles, fields.shared_rows)
    if tiles:
        _fill_tiles(fields, tiles, fields.outputs[: len(outputs)])
    if exact.adapted:
        fields.adapters[:rows] = np.repeat([span.adapter for span in plan.spans], [span.rows for span in plan.spans])
        fields.output_adapters[: len(outputs)] = fields.adapters[outputs]
    for chunk in cudnn:
        fields.cudnn_places[chunk.rows.start : chunk.rows.stop] = chunk.place + chunk.lead + np.arange(len(chunk.rows))
    other_tiles = sum(tile.is_ours for tile in tiles)
    return Layout(
        shape=shape,
        data=data,
        samples=len(sampling),
        scores=sum(len(span.scored) for span in plan.chunks),
        cudnn_chunks=cudnn,
        expanded_chunks=expanded,
        other_tiles=other_tiles,
    )


def lay_out_draft_pass(slots: list[int], ahead: range, shapes: list[Shape]) -> Layout:
    """Gives each slot a row at each of these distances past its newest token, and pads them to one of `shapes`."""
    rows = len(slots) * len(ahead)
    exact = decoding_shape(rows, drafts=len(ahead) - 1)
    shape = next((shape for shape in shapes if shape.drafts == exact.drafts and shape.rows >= rows), exact)
    layout = shape.blank()
    fields = shape.fields(layout.data)
    fields.slots[:rows] = fields.decode_slots[:rows] = fields.sample_slots[:rows] = np.repeat(slots, len(ahead))
    fields.ahead[:rows] = np.tile(ahead, len(slots))
    return layout


def decoding_shape(rows: int, *, drafts: int) -> Shape:
    return Shape(rows=rows, decodes=rows, tiles=0, outputs=rows, drafts=drafts)


def _with_compiled_kernels(exact: Shape, graphs: list[Shape]) -> Shape:
    """Gives a step without a graph the graphs' room for drafts, since that chooses attention's kernel."""
    is_plain_decodes = not (exact.has_chunks or exact.drafts)
    if is_plain_decodes or not graphs:
        return exact
    return exact._replace(drafts=max(graph.drafts for graph in graphs))


def _pad(fields: Fields[NDArray[np.int32]]) -> None:
    """Marks every row of a zeroed array as padding."""
    for array in fields.slots, fields.decode_slots, fields.adapters, fields.output_adapters, fields.cudnn_places:
        array[:] = -1


def _tiles_of(span: Span, *, first_row: int, tile_rows: int, taken_rows: int) -> list[_Tile]:
    """Cuts a chunk into tiles. None straddles the end of the leading rows that cuDNN takes, or that are expanded."""
    edges = [*range(0, taken_rows, tile_rows), *range(taken_rows, span.rows, tile_rows), span.rows]
    return [
        _Tile(is_ours=start >= taken_rows, position=span.start + start, row=first_row + start, rows=end - start)
        for start, end in pairwise(edges)
    ]


def _fill_chunks(fields: Fields[NDArray[np.int32]], chunks: list[Span], *, first_row: int) -> None:
    row = first_row
    for index, span in enumerate(chunks):
        fields.chunks[index] = row, span.rows
        fields.slots[row : row + span.rows] = span.slot
        fields.positions[row : row + span.rows] = np.arange(span.start, span.start + span.rows)
        row += span.rows


def _fill_tiles(fields: Fields[NDArray[np.int32]], tiles: list[_Tile], outputs: NDArray[np.int32]) -> None:
    """Puts our tiles before cuDNN's. Late positions have the most to read, so they start first."""
    fields.tiles[: len(tiles)] = [(tile.row, tile.rows) for tile in sorted(tiles, reverse=True)]
    first_rows, counts = fields.tiles.T
    ordered = np.sort(outputs)
    has_output = ordered.searchsorted(first_rows) < ordered.searchsorted(first_rows + counts)
    fields.output_tiles[has_output] = fields.tiles[has_output]
