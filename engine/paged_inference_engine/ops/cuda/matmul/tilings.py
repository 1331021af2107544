"""How a product is cut into tiles.

The choices are the fastest found for the benchmark's shapes: on an H100, and on an H200 for several rows of a quantised
weight. Time a one-row tiling inside its model, since kernels overlap: alone, another often wins.
"""

from collections.abc import Iterable
from math import ceil, gcd
from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from ....spec.activation import Activation
from ...records import Experts
from ..launch import architecture, multiprocessors
from .weight import Matrix


class Tiling(NamedTuple):
    rows: int
    outputs: int  # weight rows
    depth: int  # inputs at a time
    warps: int
    stages: int = 1
    persistent: bool = False
    shares: int = 1  # programs that divide the inputs
    series: int = 1  # tiles side by side that one program takes in turn


# For `many_rows`. They take up to 200 KB of shared memory.
UP_TO_16_ROWS = Tiling(rows=16, outputs=64, depth=256, warps=4, stages=5)
UP_TO_16_ROWS_IN_ONE_ROUND = UP_TO_16_ROWS._replace(depth=128)
UP_TO_32_ROWS = Tiling(rows=32, outputs=64, depth=128, warps=4, stages=4)
SMALL_SQUARE = Tiling(rows=64, outputs=64, depth=128, warps=4, stages=4)
UP_TO_64_ROWS = Tiling(rows=64, outputs=32, depth=256, warps=4, stages=4), SMALL_SQUARE
LARGEST_FIRST = (
    Tiling(rows=128, outputs=256, depth=64, warps=8, stages=3, persistent=True),
    Tiling(rows=128, outputs=128, depth=64, warps=8, stages=5, persistent=True),
    Tiling(rows=64, outputs=128, depth=64, warps=4, stages=4),
    SMALL_SQUARE,
)
# For `decoding_rows`.
DECODING = (
    Tiling(rows=16, outputs=64, depth=256, warps=4, stages=3),
    Tiling(rows=64, outputs=64, depth=256, warps=4, stages=3),
    Tiling(rows=128, outputs=64, depth=128, warps=4, stages=3),
    Tiling(rows=256, outputs=128, depth=128, warps=8, stages=3),
)
SHARES = 1, 2, 4
WARMED_ROWS = 2048  # more rows are tiled as these are, so that nothing compiles after start-up
BUSY_SHARE = 0.7  # of the multiprocessors: a tiling must give work to more
MIB = 2**20


def suits_tma(codes: Tensor) -> bool:
    """It needs rows that start at multiples of 16 bytes, and our tilings for it need an sm_90's shared memory."""
    return architecture() == 90 and codes.stride(-2) * codes.itemsize % 16 == 0


def for_decoding(rows: int, weight: Matrix, itemsize: int) -> Tiling:
    if itemsize == 4:
        return DECODING[0]._replace(depth=32, stages=2)
    tiling = next((tiling for tiling in DECODING if rows <= tiling.rows), DECODING[-1])
    if weight.FORMAT == "fp8":  # a scale serves 128 inputs
        tiling = tiling._replace(rows=min(tiling.rows, 128), depth=128, stages=4)
    if architecture() not in (0, 90):  # for the shared memory
        tiling = tiling._replace(rows=min(tiling.rows, 64), depth=128, stages=3)
    warps = cdiv(min(rows, WARMED_ROWS), tiling.rows) * cdiv(weight.outputs, tiling.outputs) * tiling.warps
    room = multiprocessors() * (12 if tiling.rows <= 64 else 8)  # for warps that run at once
    return tiling._replace(shares=max((shares for shares in SHARES if shares * warps <= room), default=1))


def for_one_row(weight: Matrix) -> Tiling:
    outputs, width = weight.codes.shape
    if weight.has_four_bits:
        return _one_row_of_four_bits(outputs, inputs=8 * width)
    if weight.is_fp8_in_blocks and outputs > 8192:
        return Tiling(rows=1, outputs=4, depth=512, warps=1)
    if weight.FORMAT == "fp8":
        return Tiling(rows=1, outputs=8 if weight.is_fp8_in_blocks else 4, depth=2048, warps=4)
    return _one_row_of_floats(outputs, inputs=width)


def _one_row_of_four_bits(outputs: int, *, inputs: int) -> Tiling:
    if outputs <= inputs == 4096:
        return Tiling(rows=1, outputs=16, depth=4096, warps=8)
    return Tiling(rows=1, outputs=16 if outputs > 8192 else 8, depth=2048, warps=4)


def _one_row_of_floats(outputs: int, *, inputs: int) -> Tiling:
    is_odd = inputs % 1024 or (outputs % 1024 and outputs < 4096)
    if is_odd and inputs > 2048:
        return Tiling(rows=1, outputs=2 if 4096 < outputs <= 16384 else 4, depth=1024, warps=4)
    if inputs > 8192:
        return Tiling(rows=1, outputs=4, depth=2048, warps=4)
    if outputs == inputs == 4096:
        return Tiling(rows=1, outputs=4, depth=512, warps=2)
    if inputs >= 4096 or (inputs >= 2048 and outputs == 1024):
        return Tiling(rows=1, outputs=8, depth=2048, warps=8)
    if outputs > 4096:
        return Tiling(rows=1, outputs=8, depth=1024, warps=4)
    if inputs <= 1024:
        return Tiling(rows=1, outputs=2, depth=1024, warps=4)
    return Tiling(rows=1, outputs=4, depth=1024 if inputs % 2048 else 2048, warps=4)


def bytes_ahead(weight: Matrix) -> int:
    """What `one_row` has the L2 cache fetch while it waits. Four-bit codes, which decoding holds up, gain little."""
    outputs, inputs = weight.codes.shape
    if weight.has_four_bits or not suits_tma(weight.codes) or weight.codes.nbytes < 4 * MIB:
        return 0
    return min(weight.codes.nbytes, 8 * MIB if outputs <= inputs else 4 * MIB)


def for_many_rows(rows: int, codes: Tensor, activation: Activation | None) -> Tiling | None:
    if codes.itemsize != 2 or not suits_tma(codes):
        return None
    if rows <= 16:
        shallow = None if activation else _in_one_round([UP_TO_16_ROWS_IN_ONE_ROUND], outputs=len(codes))
        return shallow or UP_TO_16_ROWS
    if activation:  # we win by not writing and reading its input
        return UP_TO_32_ROWS if rows <= 32 else _filling(rows, outputs=len(codes))
    return _in_one_round(UP_TO_64_ROWS, outputs=len(codes)) if rows <= 64 else None


def _in_one_round(candidates: Iterable[Tiling], outputs: int) -> Tiling | None:
    """Tiles of which most multiprocessors get one, and none gets two."""
    for tiling in candidates:
        if BUSY_SHARE < cdiv(outputs, tiling.outputs) / multiprocessors() <= 1:
            return tiling
    return None


def _filling(rows: int, outputs: int) -> Tiling | None:
    """The largest tiles that give most multiprocessors work, unless their last round would leave many idle."""
    for tiling in LARGEST_FIRST:
        rounds = cdiv(min(rows, WARMED_ROWS), tiling.rows) * cdiv(outputs, tiling.outputs) / multiprocessors()
        if rounds > BUSY_SHARE and tiling.rows < rows + 64:
            break
    return tiling if rows <= 128 or rounds <= 1 or rounds >= 0.9 * ceil(rounds) else None


def for_one_row_up(weight: Matrix) -> Tiling:
    if weight.is_fp8_in_blocks and weight.codes.shape[-1] > 2048:  # one warp would spill
        return Tiling(rows=1, outputs=8, depth=2048, warps=4)
    return Tiling(rows=1, outputs=4, depth=1024, warps=1)


def for_one_row_down(weight: Matrix, choices: int) -> Tiling:
    if weight.has_four_bits:
        return Tiling(rows=1, outputs=8, depth=1024, warps=4 if choices <= 4 else 8)
    if choices >= 8:
        return Tiling(rows=1, outputs=2, depth=128, warps=1)
    return Tiling(rows=1, outputs=2, depth=2048 // choices, warps=2)


def for_groups(rows_each: float, experts: Experts[Matrix], itemsize: int) -> Tiling:
    """By the mean rows for each expert. While memory is the limit, nearly every expert's rows should fit one tile."""
    is_plain = experts.up.FORMAT == experts.down.FORMAT == "float"
    in_blocks = experts.up.is_fp8_in_blocks or experts.down.is_fp8_in_blocks
    if itemsize == 4:
        return Tiling(rows=16, outputs=64, depth=32, warps=4, stages=2)
    if rows_each <= 8 and experts.up.has_four_bits and experts.down.has_four_bits:
        return Tiling(rows=16, outputs=64, depth=256, warps=4, stages=3)
    if rows_each <= 8:
        return Tiling(rows=16, outputs=64, depth=128, warps=4, stages=4)
    if rows_each <= (48 if in_blocks else 24):
        return Tiling(rows=32, outputs=64, depth=128, warps=4, stages=4)
    if in_blocks:  # a scale serves 128 inputs
        return Tiling(rows=64, outputs=128, depth=128, warps=4, stages=3)
    if rows_each <= 64 or architecture() not in (0, 90):  # other GPUs lack the shared memory for the largest
        return Tiling(rows=64, outputs=128, depth=64, warps=4, stages=3)
    return Tiling(rows=128, outputs=256 if is_plain else 128, depth=64, warps=8, stages=4)


def for_groups_down(tiling: Tiling, weight: Matrix) -> Tiling:
    """With so few inputs, a program that had one tile would spend most of its time starting."""
    if weight.is_fp8_in_blocks and tiling.rows == 64 and weight.codes.shape[-1] <= 512 and architecture() in (0, 90):
        return tiling._replace(stages=4, series=gcd(cdiv(weight.outputs, tiling.outputs), 8))
    return tiling


def for_router(rows: int, experts: int, tile_rows: int, itemsize: int) -> Tiling:
    """Its rows are also the length of a run."""
    if tile_rows <= 32:
        too_many = cdiv(rows, 16) * cdiv(experts, 16) > multiprocessors()  # of the smallest tiles
        outputs = 64 if too_many and architecture() == 90 else 16
        return Tiling(rows=16, outputs=outputs, depth=512 // itemsize, warps=4, stages=4)
    return Tiling(rows=64, outputs=64, depth=64, warps=4, stages=4)
