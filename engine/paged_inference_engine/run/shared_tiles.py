"""Cuts the prefixes that rows share into tiles of work: a few rows, by some of their positions.

Decodes gain by reading a prefix once. A short chunk gains by its pieces: alone, its few tiles leave the GPU idle.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ops.records import RUN_ROWS
from ..schedule.plan import Plan

SHARED_TILES = 32  # times the KV heads, about what an H100 runs at once
MOST_PIECES = 16  # of one prefix. Each row joins its pieces' results one after another
PIECE_MULTIPLE = 256  # positions: whole blocks of any size
DEEP = 2048  # positions before a chunk that are worth dividing


class _Run(NamedTuple):
    first: int
    rows: int
    positions: int


def fill_shared(plan: Plan, tile_rows: int, tiles: NDArray[np.int32], rows: NDArray[np.int32]) -> None:
    """Write `Shared.tiles` and `Shared.rows`. Rows for which no tile is left read their whole context themselves."""
    runs = _runs(plan, tile_rows)[: len(tiles)]
    pieces = [1] * len(runs)
    for _ in range(len(tiles) - len(runs) if runs else 0):  # the longest piece decides how long the kernel takes
        pieces[max(range(len(runs)), key=lambda index: runs[index].positions / pieces[index])] += 1

    tile = 0
    for (first, count, positions), wanted in zip(runs, pieces, strict=True):
        length = -(-positions // (min(wanted, MOST_PIECES) * PIECE_MULTIPLE)) * PIECE_MULTIPLE
        own = [(first, count, start, min(start + length, positions)) for start in range(0, positions, length)]
        tiles[tile : tile + len(own)] = own
        rows[first : first + count] = [(positions, tile * tile_rows + row, len(own)) for row in range(count)]
        tile += len(own)


def _runs(plan: Plan, tile_rows: int) -> list[_Run]:
    most_rows = min(tile_rows * SHARED_TILES // 2, RUN_ROWS - 1)  # a longer chunk may go to the library
    deep = [span for span in plan.chunks if span.start >= DEEP and span.rows <= most_rows]
    if sum(-(-span.rows // tile_rows) for span in deep) > SHARED_TILES // 2:
        deep = []
    groups = [*plan.shared, *(([span], span.start // PIECE_MULTIPLE * PIECE_MULTIPLE) for span in deep)]
    if not groups:
        return []
    starts = accumulate((span.rows for span in plan.spans), initial=0)
    first_rows, runs = {span.slot: row for span, row in zip(plan.spans, starts, strict=False)}, []
    for spans, positions in groups:
        first, count = first_rows[spans[0].slot], sum(span.rows for span in spans)
        runs += [_Run(first + done, min(tile_rows, count - done), positions) for done in range(0, count, tile_rows)]
    return runs
