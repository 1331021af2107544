"""Cuts the prefixes that rows share into tiles of work. A tile is a few rows by some of their positions.

Decodes gain by reading a prefix once. A short chunk, or what cuDNN leaves of a long one, gains by having its past cut
into pieces, since its few tiles alone would leave the GPU idle.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..schedule.plan import Plan

SHARED_TILES = 32  # This times the KV heads is about what an H100 runs at once.
MOST_PIECES = 16  # A prefix has no more, since each row joins its pieces' results one after another.
PIECE_MULTIPLE = 256  # So many positions are whole blocks of any size.
DEEP = 2048  # A chunk's past is worth dividing if it has this many positions.
DEEP_TILES = SHARED_TILES // 2  # If such chunks have more tiles in a step, they keep the GPU busy as they are.


class _Run(NamedTuple):
    """A run is consecutive rows that all see the same leading positions."""

    first_row: int
    rows: int
    positions: int


def fill_shared(
    plan: Plan, tile_rows: int, cudnn_rows: dict[int, int], tiles: NDArray[np.int32], rows: NDArray[np.int32]
) -> None:
    """Writes `Shared.tiles` and `Shared.rows`. Rows for which no tile is left read their whole context themselves.

    `cudnn_rows` says, by slot, how many of a chunk's first rows cuDNN takes.
    """
    runs = _runs(plan, tile_rows, cudnn_rows)[: len(tiles)]
    if not runs:
        return
    pieces = [1] * len(runs)
    for _ in range(len(tiles) - len(runs)):  # The longest piece decides how long the kernel takes.
        slowest = max(range(len(runs)), key=lambda index: runs[index].positions / pieces[index])
        pieces[slowest] += 1

    tile = 0
    for (first_row, count, positions), wanted in zip(runs, pieces, strict=True):
        length = -(-positions // (min(wanted, MOST_PIECES) * PIECE_MULTIPLE)) * PIECE_MULTIPLE
        own = [(first_row, count, start, min(start + length, positions)) for start in range(0, positions, length)]
        tiles[tile : tile + len(own)] = own
        rows[first_row : first_row + count] = [(positions, tile * tile_rows + row, len(own)) for row in range(count)]
        tile += len(own)


def _runs(plan: Plan, tile_rows: int, cudnn_rows: dict[int, int]) -> list[_Run]:
    """Returns runs of at most `tile_rows` rows, those of shared prefixes first."""
    first_rows = {}
    row = 0
    for span in plan.spans:
        first_rows[span.slot] = row
        row += span.rows
    shared = [
        _Run(first_rows[prefix.spans[0].slot], sum(span.rows for span in prefix.spans), prefix.positions)
        for prefix in plan.shared
    ]
    deep = []
    for span in plan.chunks:
        taken = cudnn_rows.get(span.slot, 0)
        start = span.start + taken
        rows = span.rows - taken
        if start >= DEEP and rows <= tile_rows * DEEP_TILES:
            deep.append(_Run(first_rows[span.slot] + taken, rows, start // PIECE_MULTIPLE * PIECE_MULTIPLE))
    if sum(-(-run.rows // tile_rows) for run in deep) > DEEP_TILES:
        deep = []
    return [
        _Run(run.first_row + done, min(tile_rows, run.rows - done), run.positions)
        for run in shared + deep
        for done in range(0, run.rows, tile_rows)
    ]
