"""Cuts the prefixes that decodes share into tiles of work: some of a group's rows, by some of its positions."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ..schedule.plan import Plan

SHARED_TILES = 32  # times the KV heads, about what an H100 runs at once
MOST_PIECES = 16  # of one prefix. Each decode joins its pieces' results one after another
PIECE_MULTIPLE = 256  # positions: whole blocks of any size


def fill_shared(plan: Plan, tile_rows: int, tiles: NDArray[np.int32], decodes: NDArray[np.int32]) -> None:
    """Write `Shared.tiles` and `Shared.decodes`. Rows for which no tile is left read their whole context themselves."""
    starts = accumulate((span.rows for span in plan.decodes), initial=0)
    first_rows = {span.slot: row for span, row in zip(plan.decodes, starts, strict=False)}
    runs = []
    for group in plan.shared:
        first, count = first_rows[group.spans[0].slot], sum(span.rows for span in group.spans)
        runs += [(first + done, min(tile_rows, count - done), group.positions) for done in range(0, count, tile_rows)]
    runs = runs[: len(tiles)]
    pieces = [1] * len(runs)
    for _ in range(len(tiles) - len(runs)):  # the longest piece decides how long the kernel takes
        pieces[max(range(len(runs)), key=lambda run: runs[run][2] / pieces[run])] += 1

    tile = 0
    for (first, count, positions), wanted in zip(runs, pieces, strict=True):
        length = -(-positions // (min(wanted, MOST_PIECES) * PIECE_MULTIPLE)) * PIECE_MULTIPLE
        own = [(first, count, start, min(start + length, positions)) for start in range(0, positions, length)]
        tiles[tile : tile + len(own)] = own
        decodes[first : first + count] = [(positions, tile * tile_rows + row, len(own)) for row in range(count)]
        tile += len(own)
