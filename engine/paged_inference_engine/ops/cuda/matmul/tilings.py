"""The ways to run a product: which kernel, with which tiles.

Up to MOST_TIMED_ROWS a product waits for memory, and small differences between cards decide which way is fastest. So a
few candidates are timed on the card (see `tuning.py`). Beyond that it waits for arithmetic, and a rule chooses tiles
that fill the card. Nothing here knows the sizes of any model.
"""

from collections.abc import Iterator
from math import ceil
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..launch import architecture, is_sm90_or_later, multiprocessors, shared_memory
from .weight import Matrix


class Tiling(NamedTuple):
    kernel: Literal["gemv", "split_k", "tma", "cublas", "grouped"]
    rows: int = 0
    outputs: int = 0  # rows of the weight
    depth: int = 0  # inputs at a time
    warps: int = 4
    stages: int = 1
    persistent: bool = False
    splits: int = 1  # programs that divide the inputs
    series: int = 1  # tiles side by side that one program takes in turn
    registers: int | None = None  # a limit for each thread, so that more programs fit a multiprocessor
    ahead: int = 0  # bytes of the weight that the L2 cache fetches while earlier kernels run
    place: Literal["alone", "first", "beside"] = "alone"  # among GEMVs of the same row. See `gemv`


class Product(NamedTuple):
    """Holds all that decides which ways are open to a product."""

    weight: Matrix
    rows: int
    inputs: int  # of x, which unlike the weight is never padded
    dtype: torch.dtype  # of x
    has_activation: bool


class GemvShape(NamedTuple):
    """A GEMV's tile, in terms that hold for every format. See `gemv.py` for lanes."""

    outputs: int
    warps: int
    lanes: int = 1  # of each row, for each thread
    stages: int = 1


MIB = 2**20
WARP = 32  # threads
MOST_TIMED_ROWS = 128
MOST_SPLIT_K_ROWS = 1024  # for more, a quantized weight is first written out as a plain one
WARMED_ROWS = 2048  # more rows are tiled as these are, so that nothing compiles after start-up
BUSY_SHARE = 0.7  # a tiling must give work to more than this share of the multiprocessors
SPLITS = 1, 2, 3, 4, 6, 8

CUBLAS = Tiling("cublas")
# These are by the bits of a code. The narrower the codes,
# the more rows of the weight must share the work that is done on each input.
GEMV_SHAPES = {
    16: [
        GemvShape(outputs=4, warps=4),
        GemvShape(outputs=8, warps=4),
        GemvShape(outputs=4, warps=1),
        GemvShape(outputs=8, warps=8),
        GemvShape(outputs=2, warps=8),
        GemvShape(outputs=4, warps=8, lanes=2),
        GemvShape(outputs=2, warps=4, lanes=2),
        GemvShape(outputs=2, warps=4, stages=2),
        GemvShape(outputs=4, warps=4, stages=2),
    ],
    8: [
        GemvShape(outputs=8, warps=2),
        GemvShape(outputs=8, warps=1),
        GemvShape(outputs=4, warps=1),
        GemvShape(outputs=8, warps=4),
        GemvShape(outputs=2, warps=4),
        GemvShape(outputs=4, warps=2, lanes=2),
        GemvShape(outputs=4, warps=2, stages=2),
        GemvShape(outputs=8, warps=1, stages=2),
    ],
    4: [
        GemvShape(outputs=8, warps=2),
        GemvShape(outputs=8, warps=1),
        GemvShape(outputs=16, warps=1),
        GemvShape(outputs=16, warps=4),
        GemvShape(outputs=8, warps=4),
        GemvShape(outputs=8, warps=1, stages=2),
        GemvShape(outputs=8, warps=2, stages=2),
        GemvShape(outputs=8, warps=4, stages=2),
    ],
}
LARGE_TMA_TILINGS = (  # the largest first
    Tiling("tma", rows=128, outputs=256, depth=64, warps=8, stages=3, persistent=True),
    Tiling("tma", rows=128, outputs=128, depth=64, warps=8, stages=5, persistent=True),
    Tiling("tma", rows=64, outputs=128, depth=64, warps=4, stages=4),
    Tiling("tma", rows=64, outputs=64, depth=128, warps=4, stages=4),
)


def row_class(rows: int) -> int:
    """Returns the rows that stand for these when candidates are timed. Tensor cores take no fewer than 16."""
    return 1 if rows == 1 else max(16, next_power_of_2(rows))


def candidates(product: Product) -> list[Tiling]:
    """Returns the ways that are worth timing. The first fits any card, and serves until they have been timed."""
    weight = product.weight
    if product.rows == 1 and weight.suits_gemv(product.dtype):
        gemvs = gemv_tilings(weight, GEMV_SHAPES[min(16, 128 // weight.inputs_in_lane)])
        # With the way of a larger batch among them, one row is never much slower than several.
        return [*gemvs, by_rule(product._replace(rows=16))]
    ways = [by_rule(product)]
    if product.dtype != torch.float32:
        ways += [tiling for tiling in _tensor_core_tilings(product) if _fits(tiling, product)]
    if _suits_cublas(product):
        ways.append(CUBLAS)
    return list(dict.fromkeys(ways))


def gemv_tilings(weight: Matrix, shapes: list[GemvShape], x_rows: int = 1) -> list[Tiling]:
    """Returns those tiles of which at least half lies inside a row, or else the shallowest."""
    tilings = []
    for shape in shapes:
        lanes = max(1, shape.warps * WARP * shape.lanes // x_rows)
        depth = lanes * weight.inputs_in_lane
        tilings.append(Tiling("gemv", outputs=shape.outputs, depth=depth, warps=shape.warps, stages=shape.stages))
    well_filled = [tiling for tiling in tilings if tiling.depth <= 2 * weight.inputs]
    return well_filled or [min(tilings, key=lambda tiling: tiling.depth)]


def bytes_ahead_candidates(weight: Matrix) -> list[int]:
    """Returns how much of its weight a GEMV could have the L2 cache fetch while it waits for its input."""
    if not suits_tma(weight.codes):
        return [0]
    return [ahead for ahead in (4 * MIB, 0, 8 * MIB) if ahead <= weight.codes.nbytes]


def by_rule(product: Product) -> Tiling:
    """Returns a good way for several rows, from the card's properties and the matrix's shape."""
    weight = product.weight
    if weight.multiplies_in_fp8(product.dtype):
        is_for_cublas = product.rows > MOST_TIMED_ROWS or not weight.is_fp8_in_blocks
        return CUBLAS if is_for_cublas and _suits_cublas(product) else _split_k_by_rule(product)
    if weight.FORMAT != "float" and product.rows <= MOST_SPLIT_K_ROWS:
        return _split_k_by_rule(product)
    # On later cards our large tiles have never been timed against cuBLAS.
    if architecture() != 90 or product.dtype == torch.float32 or not _plain_suits_tma(product):
        return CUBLAS
    if product.rows <= 16:
        return Tiling("tma", rows=16, outputs=64, depth=128, stages=5)
    if not product.has_activation:
        return CUBLAS
    return _filling_tiles(product) or CUBLAS  # ours win by not writing and reading the activation's input


def suits_tma(codes: Tensor) -> bool:
    """TMA needs an sm_90 or later, and rows that start at multiples of 16 bytes."""
    return is_sm90_or_later() and codes.stride(-2) * codes.itemsize % 16 == 0


def _plain_suits_tma(product: Product) -> bool:
    """Says whether TMA can read x, and the weight as a plain matrix."""
    return is_sm90_or_later() and product.inputs * product.dtype.itemsize % 16 == 0


def _suits_cublas(product: Product) -> bool:
    """Says whether cuBLAS can multiply by the weight as it is stored."""
    weight = product.weight
    if not weight.multiplies_in_fp8(product.dtype):
        return weight.FORMAT == "float"
    if weight.is_fp8_in_blocks:
        return weight.block_scales is not None and architecture() == 90 and weight.inputs % 512 == 0
    return weight.outputs % 16 == 0


def _tensor_core_tilings(product: Product) -> Iterator[Tiling]:
    weight = product.weight
    rows = max(16, product.rows)
    if weight.FORMAT == "float":
        if _plain_suits_tma(product):
            yield from _tma_tilings(rows)
        tiles = [Tiling("split_k", rows=rows, outputs=64, depth=128, stages=4)] if rows <= 64 else []
    elif weight.FORMAT == "fp8":  # a scale serves 128 inputs
        tiles = [Tiling("split_k", rows=rows, outputs=64, depth=128, stages=stages) for stages in (4, 7)]
    elif rows > 64:
        tiles = [
            Tiling("split_k", rows=rows, outputs=64, depth=128, stages=3),
            Tiling("split_k", rows=rows, outputs=128, depth=128, stages=3, warps=8),
        ]
    else:
        tiles = [
            Tiling("split_k", rows=rows, outputs=64, depth=256, stages=3),
            Tiling("split_k", rows=rows, outputs=128, depth=256, stages=3, warps=8),
        ]
        if rows == 16:  # with more rows, this limit would make it spill
            tiles.append(Tiling("split_k", rows=rows, outputs=64, depth=256, stages=3, registers=96))
        else:
            tiles.append(Tiling("split_k", rows=rows, outputs=128, depth=128, stages=4))
    for tile in tiles:
        warps = cdiv(weight.outputs, tile.outputs) * tile.warps
        for splits in SPLITS:
            has_room = splits * warps <= 24 * multiprocessors() and 2 * splits * tile.depth <= weight.inputs
            if splits == 1 or has_room or (splits == 2 and weight.has_four_bits):
                yield tile._replace(splits=splits)


def _tma_tilings(rows: int) -> Iterator[Tiling]:
    if rows > 64:
        yield from LARGE_TMA_TILINGS[1:]
        return
    yield Tiling("tma", rows=rows, outputs=64, depth=128, stages=4 if rows < 64 else 5)
    if rows < 64:
        yield Tiling("tma", rows=rows, outputs=64, depth=256, stages=5 if rows == 16 else 4)
    else:  # only now can the weight go on the right, where a tile may have fewer than 64 outputs
        yield Tiling("tma", rows=rows, outputs=32, depth=256, stages=4)
    if rows > 16:
        yield Tiling("tma", rows=rows, outputs=128, depth=128, stages=4)


def _fits(tiling: Tiling, product: Product) -> bool:
    """Says whether the tiles of all stages fit in shared memory. One that still does not is passed over when timed."""
    weight = product.weight
    is_in_fp8 = weight.multiplies_in_fp8(product.dtype)
    x_bytes = 1 if is_in_fp8 else product.dtype.itemsize
    bytes_for_each_input = tiling.rows * x_bytes + tiling.outputs * 16 / weight.inputs_in_lane
    needed = tiling.stages * tiling.depth * bytes_for_each_input
    is_dequantized = weight.FORMAT != "float" and not is_in_fp8
    if is_dequantized and architecture() != 90:  # Only an sm_90 keeps the dequantized tile in registers.
        needed += tiling.outputs * tiling.depth * product.dtype.itemsize
    return needed < shared_memory()


def _split_k_by_rule(product: Product) -> Tiling:
    weight = product.weight
    rows = min(max(16, next_power_of_2(product.rows)), 256)
    if product.dtype == torch.float32:
        return Tiling("split_k", rows=16, outputs=64, depth=32, stages=2)
    if architecture() not in (0, 90):  # these fit the least shared memory that a card has
        tiling = Tiling("split_k", rows=min(rows, 64), outputs=64, depth=128, stages=3)
    elif weight.FORMAT == "fp8" and rows <= 128:  # a scale serves 128 inputs
        tiling = Tiling("split_k", rows=rows, outputs=64, depth=128, stages=4)
    elif weight.FORMAT == "fp8":
        tiling = Tiling("split_k", rows=128, outputs=128, depth=128, warps=8, stages=4)
    elif rows <= 128:
        tiling = Tiling("split_k", rows=rows, outputs=64, depth=256 if rows <= 64 else 128, stages=3)
    else:
        tiling = Tiling("split_k", rows=rows, outputs=128, depth=128, warps=8, stages=3)
    warps = _tiles(product, tiling) * tiling.warps
    room = multiprocessors() * (12 if tiling.rows <= 64 else 8)  # for warps that run at once
    return tiling._replace(splits=max((splits for splits in (1, 2, 4) if splits * warps <= room), default=1))


def _filling_tiles(product: Product) -> Tiling | None:
    """Returns the largest tiles that give most multiprocessors work, unless their last round would leave many idle."""
    for tiling in LARGE_TMA_TILINGS:
        rounds = _tiles(product, tiling) / multiprocessors()
        if rounds > BUSY_SHARE and tiling.rows < product.rows + 64:
            break
    fills_last_round = rounds <= 1 or rounds >= 0.9 * ceil(rounds)
    return tiling if product.rows <= 128 or fills_last_round else None


def _tiles(product: Product, tiling: Tiling) -> int:
    return cdiv(min(product.rows, WARMED_ROWS), tiling.rows) * cdiv(product.weight.outputs, tiling.outputs)
