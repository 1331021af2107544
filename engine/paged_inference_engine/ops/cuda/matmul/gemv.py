"""Products of one row with a matrix, which need no tensor cores. They start reading while earlier kernels run."""

import triton
import triton.language as tl

from ..launch import await_inputs, prefetch
from .epilogue import store_tile, tile_outputs, with_row_scales
from .weight import as_scales, load_codes, load_tile, load_weights, words_in_row

LIFT = tl.constexpr(2.0**100)  # of x, since four-bit codes become tiny floats
FETCHERS = tl.constexpr(128)  # the first programs, which find room while earlier kernels run


@triton.jit
def one_row(
    x, weight, gain, eps, result,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each of the FETCHERS also has the cache fetch AHEAD bytes, from each half of a gated weight."""
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    rows = weight_rows.to(tl.int64)[:, None]
    first_tile = load_first(weight, rows, INPUTS, DEPTH)
    if AHEAD > 0 and tl.program_id(0) < FETCHERS:
        for half in tl.static_range(result.HALVES):
            start = (weight.codes + half * result.COLUMNS * INPUTS).to(tl.pointer_type(tl.int8))
            prefetch(start + tl.program_id(0) * AHEAD, AHEAD)
    await_inputs(OVERLAP)
    out = multiply_row(x, weight, rows, first_tile, gain, eps, INPUTS)
    store_tile(with_row_scales(out, weight, weight_rows), result, 0, True, first_column, weight_rows)


@triton.jit
def load_first(weight, rows, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """For `multiply_row`."""
    if weight.codes.dtype.element_ty.is_int32():
        return load_codes(weight, rows, 0, INPUTS, DEPTH)
    else:
        return _load_values(weight, rows, 0, INPUTS, DEPTH)


@triton.jit
def multiply_row(x, weight, rows, tile, gain, eps, INPUTS: tl.constexpr):
    """[1, outputs], given the weight's first `tile`. With a `gain` it also does RMSNorm, whose factor can come last."""
    if weight.codes.dtype.element_ty.is_int32():
        out, squares = multiply_words(x, weight, rows, tile, gain, INPUTS)
    else:
        out, squares = _multiply_values(x, weight, rows, tile, gain, INPUTS)
    if gain is not None:
        out *= tl.rsqrt(squares / INPUTS + eps)[:, None]
    return out


@triton.jit
def _load_values(weight, rows, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    DTYPE: tl.constexpr = weight.codes.dtype.element_ty
    return load_weights(
        weight, rows, done, INPUTS, DEPTH, tl.float32 if weight.scales is not None or DTYPE.is_uint8() else DTYPE
    )


@triton.jit
def _multiply_values(x, weight, rows, tile, gain, INPUTS: tl.constexpr):
    DEPTH: tl.constexpr = tile.shape[1]
    sums, squares = tl.zeros(tile.shape, tl.float32), tl.zeros([1, DEPTH], tl.float32)
    for done in tl.static_range(0, INPUTS, DEPTH):
        inputs = tl.arange(0, DEPTH)[None, :]
        if done:
            tile = _load_values(weight, rows, done, INPUTS, DEPTH)
        values = tl.load(x + done + inputs, done + inputs < INPUTS, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + done + inputs, done + inputs < INPUTS, 0.0)
        sums += tile.to(tl.float32) * values
    return tl.sum(sums, 1)[None, :], tl.sum(squares, 1)


@triton.jit
def multiply_words(x, weight, rows, words, gain, INPUTS: tl.constexpr):
    """For four-bit codes. `x` is a pointer, or [m, 1] of them, which the [n, 1] `rows` take in turn.

    A code costs little more than a mask and a multiply-add, since scales and zeros wait for a block's sum.
    """
    DEPTH: tl.constexpr = words.shape[1] * 8
    UNIT: tl.constexpr = (2.0**149 if weight.FORMAT == "int4" else 2.0**126) / LIFT
    PARTS: tl.constexpr = 2 if weight.GROUP == 16 else 1  # of a block, with a scale each
    sums, squares = 0.0, 0.0
    for done in tl.static_range(0, INPUTS, DEPTH):
        if done:
            words = load_codes(weight, rows, done, INPUTS, DEPTH)
        values = load_tile(x, done, INPUTS, DEPTH).to(tl.float32)
        if gain is not None:
            squares += tl.sum(values * values, 1)
            values *= load_tile(gain, done, INPUTS, DEPTH)
        by_h = values.reshape(1, values.shape[0], DEPTH // 32, 2, 2, 4, 2).permute(0, 1, 2, 5, 3, 4, 6).split()
        blocks = words.reshape(rows.shape[0] // values.shape[0], values.shape[0], DEPTH // 32, 4)
        for part in tl.static_range(PARTS):
            products, total = -0.0, -0.0
            for j in tl.static_range(4 // PARTS * part, 4 // PARTS * (part + 1)):
                for h in tl.static_range(2):
                    own = by_h[h].split()[j % 2].split()[j // 2]
                    total += own
                    products += _product(blocks, own, j, h, weight)
            products, first = tl.sum(products, 3), done + 32 * tl.arange(0, DEPTH // 32)[None, :] + 16 * part
            if weight.FORMAT == "int4":
                zeros = (
                    8
                    if weight.zeros is None
                    else _load_for(weight.zeros, weight, rows, first, INPUTS).reshape(products.shape)
                )
                products -= zeros * (tl.sum(total, 3) / UNIT)
            sums += products * as_scales(_load_for(weight.scales, weight, rows, first, INPUTS), weight).reshape(
                products.shape
            )
    return tl.sum(sums, 2).T * UNIT, squares


@triton.jit
def _load_for(table, weight, rows, inputs, INPUTS: tl.constexpr):
    """The scales or zeros of those inputs."""
    IN_WORD: tl.constexpr = 32 // table.dtype.element_ty.primitive_bitwidth
    IN_ROW: tl.constexpr = words_in_row(INPUTS, weight.GROUP, IN_WORD) * IN_WORD
    return tl.load(table + rows * IN_ROW + inputs // weight.GROUP, inputs < INPUTS, 0)


@triton.jit
def _product(words, values, j: tl.constexpr, h: tl.constexpr, weight):
    """With one code of each word, which is used as a tiny float32 where it lies."""
    if weight.FORMAT == "int4":
        BIT: tl.constexpr = 16 * h + 4 * j
        DOWN: tl.constexpr = 8 if BIT > 20 else 0  # higher bits are no longer in proportion
        return (words >> DOWN & 15 << BIT - DOWN).to(tl.float32, bitcast=True) * (values * (LIFT / 2 ** (BIT - DOWN)))
    else:
        pair = (words >> j // 2 * 8).to(tl.uint32) & 0xF000F << j % 2 * 4
        copies = pair * ((0x1040 if h else 0x10400000) >> j % 2 * 4)
        return (copies & 0x81C00000).to(tl.float32, bitcast=True) * (values * LIFT)
