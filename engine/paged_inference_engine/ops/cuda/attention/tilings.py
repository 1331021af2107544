"""How attention is cut into tiles. The choices are the fastest found on an H100."""

from typing import NamedTuple

from ...records import Attention
from ..launch import architecture, is_sm90_or_later

PREFILL_TILE = 64  # queries. With heads of 128, twice as many are 10% slower
WIDE_TILE = 128


class HeadSize(NamedTuple):
    padded_dim: int
    itemsize: int  # of a query
    int8: bool  # whether the KV is


class Tiling(NamedTuple):
    keys: int  # positions at a time
    warps: int
    stages: int  # looking up the block takes half of them
    programs: int = 0  # how many decoding programs it takes to saturate memory
    trim: bool = False  # read nothing past a context's end: 3% faster for 256 sequences, 1.5% slower for 16
    queries: int = PREFILL_TILE  # of a prompt, unless `most_queries` is lower


def tile_rows(attention: Attention) -> int:
    return rows_with(most_queries(attention), attention)


def rows_with(queries: int, attention: Attention) -> int:
    return max(1, queries // (attention.heads // attention.kv_heads))


def most_queries(attention: Attention) -> int:
    if attention.dim > 256:  # as the registers allow
        return PREFILL_TILE // 2
    return WIDE_TILE if attention.dim > 128 and architecture() == 90 else PREFILL_TILE


def for_prompts(size: HeadSize) -> Tiling:
    dim, itemsize, int8 = size
    head_bytes = dim * itemsize
    if (dim, itemsize) == (256, 2) and architecture() == 90 and not int8:  # later cards may lack the shared memory
        return Tiling(keys=64, warps=8, stages=3, queries=WIDE_TILE)
    if (dim, itemsize) == (256, 2) and is_sm90_or_later() and not int8:
        return Tiling(keys=32, warps=4, stages=3)
    if (dim, itemsize) == (512, 2) and is_sm90_or_later() and not int8:
        return Tiling(keys=32, warps=4, stages=2)
    if head_bytes > 256:
        return Tiling(keys=16, warps=4, stages=1)
    return Tiling(keys=64, warps=4, stages=5 if head_bytes == 256 and is_sm90_or_later() and not int8 else 2)


def for_decodes(size: HeadSize, *, kv_heads: int, rows: int, independent: bool) -> Tiling:
    dim, itemsize, int8 = size
    head_bytes = dim * itemsize
    few = independent and rows <= 4
    # One large program for each multiprocessor. Smaller ones crowd onto those that the product before has left idle.
    if architecture() == 90 and itemsize == 2 and not int8:
        if dim == 512:
            return Tiling(keys=32, warps=4, stages=5, programs=128)
        if dim == 256 and few:
            return Tiling(keys=64, warps=4, stages=5, programs=128)
        if dim == 128 and independent and 1 < rows <= 128 // kv_heads:
            return Tiling(keys=64, warps=4, stages=9, programs=128)
    if (dim, itemsize) == (256, 2) and not (few or int8):
        return Tiling(keys=32, warps=2, stages=5, programs=128, trim=True)
    if head_bytes > 256:
        return Tiling(keys=16, warps=4, stages=2, programs=256)
    if few:  # latency counts, not bandwidth
        return Tiling(keys=64, warps=2, stages=2, programs=256)
    if int8:
        return Tiling(keys=64, warps=1, stages=2, programs=1024)
    return Tiling(keys=32, warps=1, stages=5, programs=128 if head_bytes == 256 else 256, trim=True)
