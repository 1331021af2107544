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
    programs: int = 128  # Long contexts are split among about this many.


def for_decodes(itemsize: int, *, span_queries: int, rows: int) -> Tiling:
    """Returns the tiles for so many rows, of which a token and its drafts have up to `span_queries` queries."""
    if itemsize != 2 or architecture() not in (0, 90):
        return _fitting(span_queries, itemsize)
    ahead = 1 if architecture() else 0  # The interpreter has no cache.
    if span_queries > 32:
        return for_chunks(itemsize)._replace(ahead=ahead)
    # With one stage, two programs fit a multiprocessor, and one computes while the other waits for its tile.
    queries = 16 if span_queries <= 16 else 32
    return Tiling(queries, keys=64, warps=4, stages=1, by_tma=True, keys_on_left=True, ahead=ahead, programs=256)


def for_chunks(itemsize: int) -> Tiling:
    if itemsize != 2 or architecture() not in (0, 90):
        return _fitting(32, itemsize)
    return Tiling(queries=64, keys=64, warps=8, stages=3, by_tma=True)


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
