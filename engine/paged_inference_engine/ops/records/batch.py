"""These records describe one step's rows."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

RUN_ROWS = 1024  # So many rows of a `CudnnChunk` attend to its past in one call.


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftSpans:
    """Says which decodes can read their KV together. Doing so is optional, and changes no result."""

    ahead: Tensor  # int32 [decodes]. It is 0 at a span's first row, 1 at its second, and so on.
    longest: int  # No span has more rows.


@dataclass(frozen=True, slots=True, kw_only=True)
class Shared:
    """Lists prefixes that several rows see whole. Attending to those apart is optional, and changes no result.

    A tile leaves a *part* for each of its rows, numbered tile * `Batch.tile_rows` + row. A run of rows has consecutive
    tiles, which divide its prefix.
    """

    tiles: Tensor  # [tiles, 4]. Each has its first row, row count, first position, and the position after its last.
    rows: Tensor  # [rows, 3]. Each has the positions that tiles cover for it, its first part, and its number of parts.


class CudnnChunk(NamedTuple):
    """This is all or most of a long chunk. cuDNN has few shapes, so what its rows see is cut into two round lengths.

    Every row sees the whole *past*. The *square* has a row and a column for each position from there on. Of its rows,
    those before and after the chunk's own are padding.
    """

    slot: int
    rows: range  # These are RUN_ROWS or more rows of the batch.
    start: int  # This is the first row's position.
    past: int
    side: int  # The square has so many rows and columns.
    place: int  # This is the square's first row, among those of all the step's squares.

    @property
    def lead(self) -> int:
        """Returns how many of the square's rows come before the chunk's."""
        return self.start - self.past


@dataclass(frozen=True, slots=True, kw_only=True)
class Cudnn:
    """Lists the rows that a layer without a window may leave to cuDNN. That is optional, and changes no result."""

    chunks: list[CudnnChunk]
    places: Tensor  # [rows]. Each has its place among the squares' rows, or -1.
    other_tiles: int  # So many leading `Batch.tiles` hold all the other rows of chunks.
    space: Tensor  # [K or V, position, kv head, dim]. One sequence's KV is gathered here. It stays finite.


class ExpandedChunk(NamedTuple):
    slot: int
    rows: range  # These are rows of the batch.
    start: int  # This is the first row's position.


PIECE_ALIGNMENT = 64  # No tile of keys is longer, so none holds positions of two pieces.
PIECE_CELLS = 8  # A row of `Pieces.table` is padded to so many, which keeps it aligned.


class Piece(NamedTuple):
    """Describes a stretch of a chunk's context, for which keys and values are made."""

    slot: int
    first_row: int  # The chunk starts at this row of the batch,
    rows: int
    chunk_start: int  # and at this position.
    start: int
    length: int
    offset: int  # Its keys and values start at this row, among those that are made together.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Pieces:
    """Holds pieces whose keys and values are made together. No two belong to the same chunk."""

    each: list[Piece]
    table: Tensor  # int32 [piece, PIECE_CELLS]. It has the same numbers, on the device.


@dataclass(frozen=True, slots=True, kw_only=True)
class Expanded:
    """Lists the chunks that latent attention may take in the expanded form. That is optional, and changes no result."""

    chunks: list[ExpandedChunk]
    other_tiles: int  # So many leading `Batch.tiles` hold all the other rows of chunks.
    rounds: list[Pieces]  # Taken in this order, they cover each chunk's context from its start.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ImageRows:
    """Holds the features that take the place of some rows' embeddings."""

    is_image: Tensor  # bool [rows, 1]
    features: Tensor  # [rows, hidden]. The other rows hold whatever an earlier step left.
    deepstack: Tensor  # [rows, level, hidden]. Each level is added after one of the first layers.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Batch:
    """Describes one step's rows: the decodes, then the chunks, then padding. Its indexes are int32."""

    page_tables: dict[str, Tensor]  # These are `Table.page_tables`.
    state_lengths: Tensor  # [slot], strided like the tables. A decoding slot's state holds so many positions.
    lengths: Tensor  # [slot], strided like the tables
    second_texts: Tensor  # [slot], strided like the tables. A pair's second text starts at this position.
    slots: Tensor  # [rows]. Padding has -1.
    positions: Tensor  # [rows]
    tokens: Tensor  # [rows]
    decodes: Tensor  # These are the leading `slots`, with -1 where the row is no decode.
    tiles: Tensor  # [tiles, 2]. Each piece of a chunk has its first row and row count. Padding has no rows.
    tile_rows: int  # No tile has more rows.
    chunks: Tensor  # This is like `tiles` for whole chunks, with the padding last.
    outputs: Tensor | None  # These rows need logits. None means all.
    output_tiles: Tensor  # This is `tiles`, with padding in place of those that have no output row.
    # float32 [rows]. A step that drops rows sums each one's values here first. A row that overflowed stores zeros as
    # its KV, so no later row's logits would show it, but its sum is not finite.
    row_sums: Tensor | None = None
    layer_inputs: Tensor | None = None  # [rows, layer, width], in a model that has them
    images: ImageRows | None = None  # Only a step with chunks has them, and only in a model with a tower.
    # [rows]. In a layer that looks ahead, a row sees the positions before this one, which lies within its span. A
    # window still counts back from the row's own position. A row that sees nothing ahead has 0.
    sees_until: Tensor | None = None
    rope_shifts: Tensor | None = None  # [rows]. RoPE's table is read at a row's position plus this. Padding has 0.
    draft_spans: DraftSpans | None = None
    shared: Shared | None = None
    cudnn: Cudnn | None = None
    expanded: Expanded | None = None
    adapters: Tensor | None = None  # [rows], with -1 for none. It is None if no row has one.
    output_adapters: Tensor | None = None  # This is like `adapters`, for `outputs`.
    independent: bool  # No row reads K or V that another row stores in this step.

    @property
    def rope_positions(self) -> Tensor:
        return self.positions if self.rope_shifts is None else self.positions + self.rope_shifts

    @property
    def blocks(self) -> Tensor:
        return self.page_tables["all"]

    @property
    def window_pages(self) -> Tensor:
        """Returns the page table of the layers with a window. See `Spread`."""
        return self.page_tables["window"]

    @property
    def state_pages(self) -> Tensor:
        return self.page_tables["state"]
