"""Products of several rows with a weight in any format, which is dequantized in registers on its way.

Where a matrix has too few tiles to fill the GPU, several programs divide each tile's inputs among them (split-K).
"""

import triton
import triton.language as tl

from ..launch import await_inputs
from .epilogue import store_tile, tile_outputs, with_row_scales
from .weight import load_codes, load_scales, load_weights, shrinkage


@triton.jit(do_not_specialize=["rows", "steps"])
def split_k_gemm(
    x, x_scales, weight, rows, inputs, steps, result,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, WHOLE_TILES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program sums `steps` times DEPTH of the inputs. Each such split has its own rows of the result."""
    first_column, weight_rows = tile_outputs(tl.program_id(1), result, OUTPUTS)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    split = tl.program_id(2)
    await_inputs(OVERLAP)
    out = multiply_dequantized(
        x, x_scales, row, row < rows, weight, weight_rows, split * steps, steps, inputs, DEPTH, WHOLE_TILES
    )
    store_tile(out, result, split * rows + row, row < rows, first_column, weight_rows)


@triton.jit
def multiply_dequantized(
    x, x_scales, x_rows, live, weight, weight_rows, first_step, steps, inputs,
    DEPTH: tl.constexpr, WHOLE_TILES: tl.constexpr,
):  # fmt: skip
    """Returns the products as [rows, outputs]. With `x_scales`, x is in FP8 too and nothing is dequantized.

    The weight goes on the left, where it can stay in registers. There a thread has rows that are 8 apart, so the tile's
    halves take turns: a gate then meets what it gates. WHOLE_TILES says that DEPTH divides the inputs.
    """
    ROWS: tl.constexpr = x_rows.shape[0]
    OUTPUTS: tl.constexpr = weight_rows.shape[0]
    rows = weight_rows.reshape(2, OUTPUTS // 16, 8).permute(1, 0, 2).reshape(OUTPUTS, 1).to(tl.int64)
    starts = x + x_rows.to(tl.int64) * inputs
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(first_step, tl.minimum(first_step + steps, tl.cdiv(inputs, DEPTH))):
        done = step * DEPTH
        at = done + tl.arange(0, DEPTH)[None, :]
        values = tl.load(starts + at, live if WHOLE_TILES else live & (at < inputs), 0.0)
        if x_scales is None:
            weights = load_weights(weight, rows, done, inputs, DEPTH, values.dtype)
            sums = tl.dot(weights, values.T, sums, input_precision="ieee")
        elif weight.scales is None:
            sums = tl.dot(load_codes(weight, rows, done, inputs, DEPTH), values.T, sums)
        else:
            if weight.block_scales is not None:  # a scale for each row would be 3% more to read
                scales = tl.load(weight.block_scales + rows // 128 * (inputs // 128) + step)
            else:
                scales = load_scales(weight, rows, done, inputs, DEPTH).reshape(OUTPUTS, 1)
            sums += tl.dot(load_codes(weight, rows, done, inputs, DEPTH), values.T) * scales
    out = sums.T.reshape(ROWS, OUTPUTS // 16, 2, 8).permute(0, 2, 1, 3).reshape(ROWS, OUTPUTS)
    if x_scales is not None:
        out *= tl.load(x_scales + x_rows, live, 0.0)
    out *= shrinkage(weight.FORMAT, x.dtype.element_ty)
    return with_row_scales(out, weight, weight_rows)


@triton.jit
def dequantize(weight, plain, outputs, inputs, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """Writes the weight out as a plain matrix, for when there are so many rows that dequantizing once costs less."""
    rows = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1).to(tl.int64)[:, None]
    done = tl.program_id(1) * DEPTH
    values = load_weights(weight, rows, done, inputs, DEPTH, plain.dtype.element_ty)
    values *= shrinkage(weight.FORMAT, plain.dtype.element_ty)
    if weight.row_scales is not None:
        values *= tl.load(weight.row_scales + rows)
    at = done + tl.arange(0, DEPTH)[None, :]
    tl.store(plain + rows * inputs + at, values, at < inputs)
