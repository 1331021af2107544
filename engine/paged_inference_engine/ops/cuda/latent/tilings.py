"""Says how latent attention is cut into tiles, from the card's generation and its shared memory.

The tiles for decodes without drafts are the fastest of ten that were timed on an H200. The others were chosen to fit.
"""

from typing import NamedTuple

from ..launch import architecture, is_sm90_or_later, shared_memory

LARGE_SHARED_MEMORY = 160 * 1024  # An A100 or an H100 has more than this, and an L4 or an RTX card has less.


class Tiling(NamedTuple):
    queries: int
    keys: int  # The loop takes this many positions at a time.
    warps: int
    stages: int
    by_tma: bool = False
    fetches_ahead: bool = False  # See `absorbed.Loop`.
    programs: int = 128  # Long contexts are split among about this many.


def for_decodes(itemsize: int, *, span_queries: int) -> Tiling:
    """Returns the tiles for decodes, where a token and its drafts have up to `span_queries` queries."""
    if itemsize != 2 or architecture() not in (0, 90):
        return _fitting(span_queries, itemsize)
    if span_queries > 32:
        return for_chunks(itemsize)._replace(fetches_ahead=is_sm90_or_later())
    # Two such programs fit a multiprocessor.
    return Tiling(queries=16 if span_queries <= 16 else 32, keys=32, warps=4, stages=5, programs=256)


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
    """Returns tiles of the absorbed form for float32, and for cards other than an sm_90."""
    if itemsize == 4:
        return Tiling(queries=16, keys=16, warps=8, stages=1)
    queries = 16 if queries <= 16 else 32
    if shared_memory() < LARGE_SHARED_MEMORY:
        return Tiling(queries=queries, keys=16, warps=4, stages=3)
    return Tiling(queries=queries, keys=32, warps=4, stages=5)
