"""Sums of four-bit codes times inputs, in integer arithmetic, for the GEMV.

Turning each code into a float would cost more instructions than a fast memory leaves time for. So a lane's 32 inputs
become 16-bit integers under one scale, which keeps more of their bits than bfloat16 has. Its codes become bytes four at
a time, and one instruction (dp2a) multiplies two of each. Scales and zeros wait for a lane's sum.
"""

import triton
import triton.language as tl

from ..launch import HAS_PTX

LARGEST_INPUT = tl.constexpr(32767.0)
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 that this was added to has the nearest integer in its low bits
FP4_ZERO = tl.constexpr(12)  # an FP4 code becomes twice its value plus this, which is a byte from 0 to 24
FP4_LOW = tl.constexpr(0x03020100)  # twice the values of the codes 0 to 3, a byte each
FP4_HIGH = tl.constexpr(0x0C080604)  # and of the codes 4 to 7


@triton.jit
def lane_sums(words, values, zeros, FORMAT: tl.constexpr, HALVES_APART: tl.constexpr):
    """Returns the sums of products for each lane's first 16 inputs and for its last 16, before the weight's scales.

    `words` is [rows, lanes, 4]. `values` is four tensors of [1, lanes, 8], the `j`th of which holds the inputs that
    weight.py numbers with that `j`. Unless HALVES_APART, the first result is the whole sum and the second is zero.
    """
    largest = tl.maximum(
        tl.maximum(tl.abs(values[0]), tl.abs(values[1])), tl.maximum(tl.abs(values[2]), tl.abs(values[3]))
    )
    step = tl.maximum(tl.max(largest, 2), 1e-30) * (1 / LARGEST_INPUT)
    inverse = (1 / step)[:, :, None]
    rounded = [(each * inverse + ROUNDER).to(tl.int32, bitcast=True) for each in values]
    by_h = [each.reshape(1, words.shape[1], 4, 2).split() for each in rounded]
    # These sums are of the floats, so a NaN among the inputs still reaches the result.
    first_total = tl.sum(values[0] + values[1], 2)
    second_total = tl.sum(values[2] + values[3], 2)

    first = tl.zeros(words.shape, tl.int32)
    if FORMAT == "int4":
        for j in tl.static_range(2):
            codes = (words >> (4 * j)) & 0x0F0F0F0F  # its bytes are j and j + 2 where h is 0, then where h is 1
            first = _add_two_products(first, _pair(by_h[j][0], by_h[j + 2][0]), codes, "lo")
            first = _add_two_products(first, _pair(by_h[j][1], by_h[j + 2][1]), codes, "hi")
        return tl.sum(first, 2) * step - zeros * (first_total + second_total), 0.0
    else:
        second = tl.zeros(words.shape, tl.int32)
        # `step` is always positive. The compiler would load a plain constant into a register before each use.
        low_table = tl.where(step > 0, FP4_LOW, 0)[:, :, None]
        for h in tl.static_range(2):
            codes = _fp4_as_bytes(words, h, low_table)  # its bytes are j from 0 to 3
            first = _add_two_products(first, _pair(by_h[0][h], by_h[1][h]), codes, "lo")
            if HALVES_APART:
                second = _add_two_products(second, _pair(by_h[2][h], by_h[3][h]), codes, "hi")
            else:
                first = _add_two_products(first, _pair(by_h[2][h], by_h[3][h]), codes, "hi")
        if HALVES_APART:
            return _fp4_sum(first, step, first_total), _fp4_sum(second, step, second_total)
        else:
            return _fp4_sum(first, step, first_total + second_total), 0.0


@triton.jit
def _fp4_sum(sums, step, total):
    return tl.sum(sums, 2) * (step / 2) - total * (FP4_ZERO / 2)


@triton.jit
def _pair(low, high):
    """Packs the low 16 bits of two integers into one word."""
    return (low & 0xFFFF) | (high << 16)


@triton.jit
def _fp4_as_bytes(words, h: tl.constexpr, low_table):
    """Turns the four FP4 codes in that half of each word into four bytes."""
    negated = words ^ -0x77777778  # every code's sign bit, which is 0x88888888
    positive = _look_up_magnitudes(words >> (16 * h), low_table)
    negative = _look_up_magnitudes(negated >> (16 * h), low_table)
    return positive + FP4_ZERO * 0x01010101 - negative


@triton.jit
def _look_up_magnitudes(codes, low_table):
    """Returns a byte for each of four FP4 codes: twice its value if its sign bit is clear, and otherwise zero."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low_table, tl.cast(FP4_HIGH, tl.int32), codes],
            dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        result = tl.zeros(codes.shape, tl.int32)
        for place in tl.static_range(4):
            code = (codes >> (4 * place)) & 15
            magnitude = (tl.where(code < 4, low_table, FP4_HIGH) >> (code % 4 * 8)) & 255
            result |= tl.where(code < 8, magnitude, 0) << (8 * place)
        return result


@triton.jit
def _add_two_products(sums, pairs, codes, HALF: tl.constexpr):
    """Adds the products of two signed 16-bit inputs with the two bytes in that half of `codes`."""
    if HAS_PTX:
        INSTRUCTION: tl.constexpr = "dp2a." + HALF + ".s32.u32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(
            INSTRUCTION, "=r,r,r,r", [pairs, codes, sums], dtype=tl.int32, is_pure=True, pack=1
        )
    else:
        if HALF == "hi":
            codes >>= 16
        return sums + ((pairs << 16) >> 16) * (codes & 255) + (pairs >> 16) * ((codes >> 8) & 255)
