"""Products of several rows with a quantised weight, which is decoded on the way."""

import triton
import triton.language as tl

from ..launch import await_inputs
from .epilogue import store_tile, tile_outputs, with_row_scales
from .weight import load_codes, load_scales, load_weights


@triton.jit(do_not_specialize=["rows"])
def decoding_rows(
    x, x_scales, weight, rows, result, INPUTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, SHARE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program sums a SHARE of the inputs. Each share has its own rows of the result."""
    first_column, weight_rows = tile_outputs(tl.program_id(1), result, OUTPUTS)
    row, share = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2)
    await_inputs(OVERLAP)
    out = multiply_decoded(
        x, x_scales, row, row < rows, weight, weight_rows, share * (SHARE // DEPTH), INPUTS, SHARE, DEPTH
    )
    store_tile(out, result, share * rows + row, row < rows, first_column, weight_rows)


@triton.jit
def multiply_decoded(
    x, x_scales, x_rows, live, weight, weight_rows, first_step,
    INPUTS: tl.constexpr, SHARE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[rows, outputs]. With `x_scales`, x is in fp8 too and nothing is decoded.

    The weight goes on the left, where it can stay in registers. There a thread has rows that are 8 apart, so the tile's
    halves take turns: a gate then meets what it gates.
    """
    OUTPUTS: tl.constexpr = weight_rows.shape[0]
    rows = weight_rows.reshape(2, OUTPUTS // 16, 8).permute(1, 0, 2).reshape(OUTPUTS, 1).to(tl.int64)
    starts, sums = x + x_rows.to(tl.int64) * INPUTS, tl.zeros([OUTPUTS, x_rows.shape[0]], tl.float32)
    for step in range((SHARE + DEPTH - 1) // DEPTH):
        done = (first_step + step) * DEPTH
        inputs = done + tl.arange(0, DEPTH)[None, :]
        values = tl.load(starts + inputs, live & (inputs < INPUTS) if INPUTS % SHARE or SHARE % DEPTH else live, 0.0)
        if x_scales is None:
            weights = load_weights(weight, rows, done, INPUTS, DEPTH, values.dtype)
            sums = tl.dot(weights, values.T, sums, input_precision="ieee")
        elif weight.scales is None:
            sums = tl.dot(load_codes(weight, rows, done, INPUTS, DEPTH), values.T, sums)
        else:
            if weight.block_scales is not None:  # a scale for each row would be 3% more to read
                scales = tl.load(weight.block_scales + rows // 128 * (INPUTS // 128) + first_step + step)
            else:
                scales = load_scales(weight, rows, done, INPUTS, DEPTH).reshape(OUTPUTS, 1)
            sums += tl.dot(load_codes(weight, rows, done, INPUTS, DEPTH), values.T) * scales
    out = sums.T.reshape(x_rows.shape[0], OUTPUTS // 16, 2, 8).permute(0, 2, 1, 3).reshape(x_rows.shape[0], OUTPUTS)
    if x_scales is not None:
        out *= tl.load(x_scales + x_rows, live, 0.0)
    return with_row_scales(out, weight, weight_rows)


@triton.jit
def widen(weight, wide, outputs, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """For when there are so many rows that decoding once costs less."""
    rows = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1).to(tl.int64)[:, None]
    done = tl.program_id(1) * DEPTH
    values = load_weights(weight, rows, done, INPUTS, DEPTH, wide.dtype.element_ty)
    if weight.row_scales is not None:
        values *= tl.load(weight.row_scales + rows)
    inputs = done + tl.arange(0, DEPTH)[None, :]
    tl.store(wide + rows * INPUTS + inputs, values, inputs < INPUTS)
