"""Says how latent attention is cut into tiles, from the card's generation and its shared memory."""

from typing import NamedTuple

from ..launch import architecture, shared_memory

LARGE_SHARED_MEMORY = 160 * 1024  # An A100 or an H100 has more than this, and an L4 or an RTX card has less.


class Tiling(NamedTuple):
    queries: int
    keys: int  # The loop takes this many positions at a time.
    warps: int
    stages: int
    by_tma: bool = False
    keys_on_left: bool = False  # See `absorbed.Loop` for this and `ahead`.
    ahead: int = 0


def for_decodes(queries: int, itemsize: int) -> Tiling:
    """Returns the tiles for spans that have up to so many queries."""
    if itemsize == 2 and architecture() in (0, 90):
        if queries > 32:
            return for_chunks(itemsize)
        ahead = 2 if architecture() else 0
        return Tiling(queries=16 if queries <= 16 else 32, keys=64, warps=4, stages=3, keys_on_left=True, ahead=ahead)
    return _fitting(queries, itemsize)


def for_chunks(itemsize: int) -> Tiling:
    if itemsize == 2 and architecture() in (0, 90):
        return Tiling(queries=64, keys=32, warps=8, stages=5)
    return _fitting(32, itemsize)


def for_expanded(itemsize: int) -> Tiling:
    if itemsize == 4:
        return Tiling(queries=16, keys=16, warps=8, stages=1)
    if architecture() in (0, 90):
        return Tiling(queries=128, keys=64, warps=8, stages=2, by_tma=True)
    return Tiling(queries=64, keys=32 if shared_memory() > LARGE_SHARED_MEMORY else 16, warps=4, stages=2)


def _fitting(queries: int, itemsize: int) -> Tiling:
    """Returns tiles of the absorbed form that fit the card's registers and shared memory. They have not been timed."""
    if itemsize == 4:
        return Tiling(queries=16, keys=16, warps=8, stages=1)
    queries = 16 if queries <= 16 else 32
    if shared_memory() < LARGE_SHARED_MEMORY:
        return Tiling(queries=queries, keys=16, warps=4, stages=3)
    return Tiling(queries=queries, keys=32, warps=8, stages=5)
