"""Cuts the prefixes that rows share into tiles of work: a few rows, by some of their positions.

Decodes gain by reading a prefix once. A short chunk, or what cuDNN leaves of a long one, gains by its pieces:
alone, its few tiles leave the GPU idle.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..schedule.plan import Plan

SHARED_TILES = 32  # times the KV heads, about what an H100 runs at once
MOST_PIECES = 16  # of one prefix. Each row joins its pieces' results one after another
PIECE_MULTIPLE = 256  # positions: whole blocks of any size
DEEP = 2048  # positions before a chunk that are worth dividing
DEEP_TILES = SHARED_TILES // 2  # of such chunks in a step. More keep the GPU busy as they are


class _Run(NamedTuple):
    first: int
    rows: int
    positions: int


def fill_shared(
    plan: Plan, tile_rows: int, cudnn_rows: dict[int, int], tiles: NDArray[np.int32], rows: NDArray[np.int32]
) -> None:
    """Write `Shared.tiles` and `Shared.rows`. Rows for which no tile is left read their whole context themselves.

    `cudnn_rows` has, by slot, how many of a chunk's first rows cuDNN takes.
    """
    runs = _runs(plan, tile_rows, cudnn_rows)[: len(tiles)]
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


def _runs(plan: Plan, tile_rows: int, cudnn_rows: dict[int, int]) -> list[_Run]:
    starts = accumulate((span.rows for span in plan.spans), initial=0)
    first_rows = {span.slot: row for span, row in zip(plan.spans, starts, strict=False)}
    shared = [_Run(first_rows[spans[0].slot], sum(span.rows for span in spans), seen) for spans, seen in plan.shared]
    deep = []
    for span in plan.chunks:
        taken = cudnn_rows.get(span.slot, 0)
        start, rows = span.start + taken, span.rows - taken
        if start >= DEEP and rows <= tile_rows * DEEP_TILES:
            deep.append(_Run(first_rows[span.slot] + taken, rows, start // PIECE_MULTIPLE * PIECE_MULTIPLE))
    if sum(-(-run.rows // tile_rows) for run in deep) > DEEP_TILES:
        deep = []
    return [
        _Run(first + done, min(tile_rows, rows - done), positions)
        for first, rows, positions in shared + deep
        for done in range(0, rows, tile_rows)
    ]
