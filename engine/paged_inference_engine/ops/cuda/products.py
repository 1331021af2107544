"""The kernels for x @ weight.T. Each also applies the bias, scale, activation and residual.

With gates, the weight has twice as many rows as the result has columns, and a program takes some gates and what they
gate. A tile is ROWS of x by OUTPUTS rows of the weight, summed DEPTH inputs at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, await_inputs_first
from .pointwise import apply_gate, gelu
from .weight import load_tile, load_weights

BANDS = tl.constexpr(16)  # of tiles that run together, so that their rows of x stay in the L2 cache


class Result(NamedTuple):
    """y = ACTIVATION((product + bias) * SCALE) + add_to"""

    y: Tensor
    bias: Tensor | None
    add_to: Tensor | None
    COLUMNS: tl.constexpr
    SCALE: tl.constexpr
    ACTIVATION: tl.constexpr
    HALVES: tl.constexpr  # 2 if it is gated


@triton.jit
def one_row(
    x, weight, gain, eps, result,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """It starts reading while earlier kernels run."""
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    rows = weight_rows.to(tl.int64)[:, None]
    first_tile = load_weights(weight, rows, 0, INPUTS, DEPTH)
    await_inputs(OVERLAP)
    out = multiply_row(x, weight, rows, first_tile, gain, eps, INPUTS)
    store_tile(with_row_scales(out, weight, weight_rows), result, 0, True, first_column, weight_rows)


@triton.jit
def with_row_scales(out, weight, weight_rows):
    if weight.row_scales is not None:
        out *= tl.load(weight.row_scales + weight_rows)[None, :]
    return out


@triton.jit
def multiply_row(x, weight, rows, tile, gain, eps, INPUTS: tl.constexpr):
    """[1, outputs], given the weight's first `tile`. With a `gain` it also does RMSNorm, whose factor can come last."""
    DEPTH: tl.constexpr = tile.shape[1]
    sums, squares = tl.zeros(tile.shape, tl.float32), tl.zeros([1, DEPTH], tl.float32)
    for done in tl.static_range(0, INPUTS, DEPTH):
        inputs = tl.arange(0, DEPTH)[None, :]
        if done:
            tile = load_weights(weight, rows, done, INPUTS, DEPTH)
        values = tl.load(x + done + inputs, done + inputs < INPUTS, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + done + inputs, done + inputs < INPUTS, 0.0)
        sums += tile.to(tl.float32) * values
    out = tl.sum(sums, 1)[None, :]
    if gain is not None:
        out *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)[:, None]
    return out


@triton.jit(do_not_specialize=["rows", "tiles"])
def many_rows(
    x, weight, rows, tiles, result, INPUTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, PERSISTENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`x` and `weight` are TMA descriptors. A persistent program loads its next tile while it stores the last."""
    await_inputs_first(OVERLAP)
    if PERSISTENT:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _multiply_tile(tile, x, weight, rows, result, INPUTS, ROWS, OUTPUTS, DEPTH)
    else:
        _multiply_tile(tl.program_id(0), x, weight, rows, result, INPUTS, ROWS, OUTPUTS, DEPTH)


@triton.jit
def _multiply_tile(
    tile, x, weight, rows, result, INPUTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr
):
    COLUMNS: tl.constexpr = OUTPUTS // result.HALVES
    together = BANDS * ((result.COLUMNS + COLUMNS - 1) // COLUMNS)
    band, place = tile // together * BANDS, tile % together
    bands = tl.minimum(tl.cdiv(rows, ROWS) - band, BANDS)
    first_row = (band + place % bands) * ROWS
    first_column, weight_rows = tile_outputs(place // bands, result, OUTPUTS)
    sums = empty_sums(ROWS, OUTPUTS)
    for done in range(0, INPUTS, DEPTH):
        values, weights = x.load([first_row, done]), weight.load([0, first_column, done])
        sums = add_product(sums, values, weights.reshape(OUTPUTS, DEPTH))
    row = first_row + tl.arange(0, ROWS)[:, None]
    store_tile(by_rows(sums, ROWS), result, row, row < rows, first_column, weight_rows)


@triton.jit(do_not_specialize=["rows"])
def decoding_rows(
    x, weight, rows, result, INPUTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """For a quantised weight. It goes on the left of the product, where it can stay in registers once decoded."""
    first_column, weight_rows = tile_outputs(tl.program_id(1), result, OUTPUTS)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    starts, sums = x + tl.minimum(row, rows - 1).to(tl.int64) * INPUTS, tl.zeros([OUTPUTS, ROWS], tl.float32)
    await_inputs(OVERLAP)
    for done in range(0, INPUTS, DEPTH):
        values = load_tile(starts, done, INPUTS, DEPTH)
        weights = load_weights(weight, weight_rows.to(tl.int64)[:, None], done, INPUTS, DEPTH)
        sums = tl.dot(weights.to(values.dtype), values.T, sums, input_precision="ieee")
    store_tile(with_row_scales(sums.T, weight, weight_rows), result, row, row < rows, first_column, weight_rows)


@triton.jit
def widen(weight, wide, outputs, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """For cuBLAS, when there are so many rows that decoding once costs less."""
    rows = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1).to(tl.int64)[:, None]
    done = tl.program_id(1) * DEPTH
    values, inputs = load_weights(weight, rows, done, INPUTS, DEPTH).to(tl.float32), done + tl.arange(0, DEPTH)[None, :]
    if weight.row_scales is not None:
        values *= tl.load(weight.row_scales + rows)
    tl.store(wide + rows * INPUTS + inputs, values, inputs < INPUTS)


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
    return sums.T if ROWS < 64 else sums


@triton.jit
def tile_outputs(index, result, OUTPUTS: tl.constexpr):
    """The first column of the result in the `index`th tile across, and that tile's rows of the weight."""
    COLUMNS: tl.constexpr = OUTPUTS // result.HALVES
    first_column, output = index * COLUMNS, tl.arange(0, OUTPUTS)
    column, half = tl.minimum(first_column + output % COLUMNS, result.COLUMNS - 1), output // COLUMNS
    return first_column, column + half * result.COLUMNS


@triton.jit
def store_tile(out, result, row, live, first_column, weight_rows):
    """Finish a tile of products, and store its `live` rows as those rows of the result."""
    if result.bias is not None:
        out += tl.load(result.bias + weight_rows)[None, :]
    if result.SCALE != 1:
        out *= result.SCALE
    if result.HALVES == 2:
        gate, up = out.reshape(out.shape[0], 2, out.shape[1] // 2).permute(0, 2, 1).split()
        out = apply_gate(gate, up, result.ACTIVATION)
    elif result.ACTIVATION == "gelu" or result.ACTIVATION == "exact_gelu":
        out = gelu(out, result.ACTIVATION)
    columns = first_column + tl.arange(0, out.shape[1])[None, :]
    inside, at = (columns < result.COLUMNS) & live, tl.cast(row, tl.int64) * result.COLUMNS + columns
    if result.add_to is not None:
        out += tl.load(result.add_to + at, inside)
    tl.store(result.y + at, out, inside)
