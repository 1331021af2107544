"""The kernels that take several tokens at once, for prompts and for drafts, share these operations on tiles."""

import triton
import triton.language as tl

from ..attention.kv import LARGEST_KV


@triton.jit
def finite(x):
    """Zeroes NaN and huge values. A tile's tokens are kept apart by factors of zero, which a NaN would survive."""
    return tl.where(tl.abs(x) <= LARGEST_KV, x, 0.0).to(tl.float32)


@triton.jit
def product(left, right, add_to=None):
    return tl.dot(left, right, add_to, input_precision="ieee")


@triton.jit
def invert(matrix, EXACT: tl.constexpr):
    """Inverts the identity plus what lies below the diagonal of `matrix`.

    It starts with the blocks of two rows along the diagonal, and each round doubles the size of the inverted blocks.
    """
    SIDE: tl.constexpr = matrix.shape[0]
    DTYPE: tl.constexpr = tl.float32 if EXACT else tl.float16  # The entries are near 1, and bfloat16 has too few bits.
    row = tl.arange(0, SIDE)[:, None]
    column = tl.arange(0, SIDE)[None, :]
    apart = tl.where(row > column, row ^ column, 0)  # Its top bit is the size of the two blocks that an entry joins.
    inverse = tl.where(row == column, 1.0, tl.where(apart == 1, -matrix, 0.0))
    size = 2
    while size < SIDE:
        joining = tl.where((apart >= size) & (apart < 2 * size), matrix, 0.0).to(DTYPE)
        rounded = inverse.to(DTYPE)
        inverse -= product(product(rounded, joining).to(DTYPE), rounded)
        size *= 2
    return inverse
