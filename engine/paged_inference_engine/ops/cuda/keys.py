"""Keys are int32 values in the same order as the floats that they stand for. Unlike NaN, any two compare."""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**31))
HIGHEST_KEY = tl.constexpr(2**31 - 1)
MINUS_INFINITY_KEY = tl.constexpr(-(2**31) + 2**23 - 1)


@triton.jit
def to_key(x):
    return _flip_if_negative(x.to(tl.int32, bitcast=True))


@triton.jit
def from_key(key):
    return _flip_if_negative(key).to(tl.float32, bitcast=True)


@triton.jit
def _flip_if_negative(bits):
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
