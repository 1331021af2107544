"""Products of many rows with a plain weight that is read by TMA, and the pieces that other products share with them.

A tile is ROWS of x by OUTPUTS rows of the weight, summed DEPTH inputs at a time.
"""

import triton
import triton.language as tl

from ..launch import await_inputs_first
from .epilogue import store_tile, tile_outputs

BANDS = tl.constexpr(16)  # so many bands of rows run together, so that their part of x stays in the L2 cache


@triton.jit(do_not_specialize=["rows", "tiles"])
def tma_gemm(
    x, weight, rows, inputs, tiles, result,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`x` and `weight` are TMA descriptors. A persistent program loads its next tile while it stores the last."""
    await_inputs_first(OVERLAP)
    if PERSISTENT:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _multiply_tile(tile, x, weight, rows, inputs, result, ROWS, OUTPUTS, DEPTH)
    else:
        _multiply_tile(tl.program_id(0), x, weight, rows, inputs, result, ROWS, OUTPUTS, DEPTH)


@triton.jit
def _multiply_tile(
    tile, x, weight, rows, inputs, result, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr
):
    first_row, across = place_tile(tile, rows, tl.cdiv(result.columns, OUTPUTS // result.HALVES), ROWS)
    first_column, weight_rows = tile_outputs(across, result, OUTPUTS)
    sums = empty_sums(ROWS, OUTPUTS)
    for done in range(0, inputs, DEPTH):
        values = x.load([first_row, done])
        weights = weight.load([0, first_column, done])
        sums = add_product(sums, values, weights.reshape(OUTPUTS, DEPTH))
    row = first_row + tl.arange(0, ROWS)[:, None]
    store_tile(by_rows(sums, ROWS), result, row, row < rows, first_column, weight_rows)


@triton.jit
def place_tile(tile, rows, tiles_across, ROWS: tl.constexpr):
    """Returns a tile's first row, and how many tiles across it lies. Tiles are numbered down a group of BANDS first."""
    tiles_in_group = BANDS * tiles_across
    first_band = tile // tiles_in_group * BANDS
    place = tile % tiles_in_group
    bands = tl.minimum(tl.cdiv(rows, ROWS) - first_band, BANDS)
    return (first_band + place % bands) * ROWS, place // bands


@triton.jit
def empty_sums(ROWS: tl.constexpr, OUTPUTS: tl.constexpr):
    """The fastest instructions need 64 rows on their left. With fewer the weight goes there: sums are transposed."""
    return tl.zeros([OUTPUTS, ROWS] if ROWS < 64 else [ROWS, OUTPUTS], tl.float32)


@triton.jit
def add_product(sums, values, weights):
    if values.shape[0] < 64:
        return tl.dot(weights.to(values.dtype), values.T, sums, input_precision="ieee")
    else:
        return tl.dot(values, weights.to(values.dtype).T, sums, input_precision="ieee")


@triton.jit
def by_rows(sums, ROWS: tl.constexpr):
    """Returns the sums that `empty_sums` began as [rows, outputs]."""
    return sums.T if ROWS < 64 else sums
