"""Says how attention is cut into tiles, from the size of a head and the card's generation.

The choices are the fastest that were found on an H100.
"""

from typing import NamedTuple

from triton import next_power_of_2

from ...records import Attention
from ..launch import architecture, is_sm90_or_later

PREFILL_TILE = 64  # A tile has this many queries. With heads of 128, twice as many are 10% slower.
WIDE_TILE = 128
DECODE_TILE = 16  # A tensor core multiplies no fewer queries, so rows that fill this many up are free.
SPAN_QUERY_BYTES = 32 * 1024  # With more queries in a tile of drafts, a small card would run out of shared memory.
FOUR_WARPS_VALUES = 64 * 128  # The queries of a larger tile of drafts would spill from the registers of four warps.
FEW_DECODES = 4  # Up to this many rows, latency counts for more than bandwidth.
LARGE_PROGRAMS = 128  # This is about one for each multiprocessor of an sm_90.


class HeadSize(NamedTuple):
    padded_dim: int
    itemsize: int  # Each value of a query has this many bytes.
    int8: bool  # The KV cache is quantized to int8.

    @property
    def bytes(self) -> int:
        return self.padded_dim * self.itemsize

    @property
    def has_16_bit_kv(self) -> bool:
        return self.itemsize == 2 and not self.int8


class Tiling(NamedTuple):
    keys: int  # The loop takes this many positions at a time.
    warps: int
    stages: int  # Looking up the block takes half of the pipeline's stages.
    programs: int = 0  # It takes this many decoding programs to saturate memory.
    trim: bool = False  # Reading nothing past a context's end is 3% faster for 256 sequences, and 1.5% slower for 16.
    queries: int = PREFILL_TILE  # A prefill's tile has this many, unless `most_queries` is lower.


def tile_rows(attention: Attention) -> int:
    """Returns how many rows of a chunk the largest tile of this layer holds."""
    return rows_with(most_queries(attention), attention)


def rows_with(queries: int, attention: Attention) -> int:
    """Returns how many rows a tile of `queries` holds. A row takes one for each query head that shares a KV head."""
    group = attention.heads // attention.kv_heads
    return max(1, queries // group)


def most_queries(attention: Attention) -> int:
    if attention.dim > 256:  # The registers hold no more.
        return PREFILL_TILE // 2
    if attention.dim > 128 and architecture() == 90:
        return WIDE_TILE
    return PREFILL_TILE


def for_prefill(size: HeadSize) -> Tiling:
    if size.has_16_bit_kv and is_sm90_or_later():
        if size.padded_dim == 512:
            return Tiling(keys=32, warps=4, stages=2)
        if size.padded_dim == 256 and architecture() == 90:  # Later cards may lack the shared memory for this.
            return Tiling(keys=64, warps=8, stages=3, queries=WIDE_TILE)
        if size.padded_dim == 256:
            return Tiling(keys=32, warps=4, stages=3)
    if size.bytes > 256:
        return Tiling(keys=16, warps=4, stages=1)
    if size.bytes == 256 and is_sm90_or_later() and not size.int8:
        return Tiling(keys=64, warps=4, stages=5)
    return Tiling(keys=64, warps=4, stages=2)


def for_spans(size: HeadSize, attention: Attention, *, longest: int) -> Tiling | None:
    """Returns the tiling for spans of drafts, or None if that of decodes serves."""
    wanted = next_power_of_2(longest * attention.heads // attention.kv_heads)
    queries = min(wanted, PREFILL_TILE, SPAN_QUERY_BYTES // size.bytes)
    suits_four_warps = size.padded_dim <= 256 and queries * size.padded_dim <= FOUR_WARPS_VALUES
    if size.has_16_bit_kv and suits_four_warps and architecture() == 90:
        return Tiling(keys=64, warps=4, stages=5, programs=LARGE_PROGRAMS, queries=max(queries, DECODE_TILE))
    if queries <= DECODE_TILE:
        return None
    if size.bytes > 256:
        return Tiling(keys=16, warps=8, stages=3, programs=2 * LARGE_PROGRAMS, queries=queries)
    return Tiling(keys=64, warps=4, stages=2, programs=2 * LARGE_PROGRAMS, queries=queries)


def for_decodes(size: HeadSize, *, kv_heads: int, rows: int, independent: bool) -> Tiling:
    few = independent and rows <= FEW_DECODES
    # Each multiprocessor gets one large program. Smaller ones crowd onto those that the product before has left idle.
    if size.has_16_bit_kv and architecture() == 90:
        if size.padded_dim == 512:
            return Tiling(keys=32, warps=4, stages=5, programs=LARGE_PROGRAMS)
        if size.padded_dim == 256 and few:
            return Tiling(keys=64, warps=4, stages=5, programs=LARGE_PROGRAMS)
        if size.padded_dim == 128 and independent and rows > 1 and rows * kv_heads <= LARGE_PROGRAMS:
            return Tiling(keys=64, warps=4, stages=9, programs=LARGE_PROGRAMS)
    if size.has_16_bit_kv and size.padded_dim == 256 and not few:
        return Tiling(keys=32, warps=2, stages=5, programs=128, trim=True)
    if size.bytes > 256:
        return Tiling(keys=16, warps=4, stages=2, programs=256)
    if few:
        return Tiling(keys=64, warps=2, stages=2, programs=256)
    if size.int8:
        return Tiling(keys=64, warps=1, stages=2, programs=1024)
    return Tiling(keys=32, warps=1, stages=5, programs=128 if size.bytes == 256 else 256, trim=True)
