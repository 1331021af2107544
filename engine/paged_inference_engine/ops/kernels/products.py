"""The two kernels for x @ weight.T. Each also applies the bias, activation and residual.

The result is [rows, N]. For swiglu the weight has 2 * N rows, and a program takes some gates and what they gate.
"""

import triton
import triton.language as tl

from .launch import await_inputs
from .pointwise import gelu, silu

BANDS = tl.constexpr(16)  # of tiles that run together, so that their rows of x stay in the L2 cache


@triton.jit
def one_row(
    x, weight, gain, eps, scale, bias, residual, y, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """It starts reading while earlier kernels run. With a `gain` it also does RMSNorm, whose factor can come last."""
    first, outputs = _outputs(tl.program_id(0), N, ACTIVATION, BN)
    k = tl.arange(0, BK)[None, :]
    weights = weight + outputs.to(tl.int64)[:, None] * K + k
    tile = tl.load(weights, k < K, 0.0)
    await_inputs(OVERLAP)
    sums, squares = tl.zeros([BN, BK], tl.float32), tl.zeros([1, BK], tl.float32)
    for start in tl.static_range(0, K, BK):
        inside = start + k < K
        if start:
            tile = tl.load(weights + start, inside, 0.0)
        values = tl.load(x + start + k, inside, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + start + k, inside, 0.0)
        sums += tile.to(tl.float32) * values
    out = tl.sum(sums, 1)[None, :]
    if gain is not None:
        out *= tl.rsqrt(tl.sum(squares, 1) / K + eps)[:, None]
    if scale is not None:
        out *= tl.load(scale + outputs)[None, :]
    _store(out, 0, 1, first, outputs, bias, residual, y, N, ACTIVATION)


@triton.jit(do_not_specialize=["rows", "tiles"])
def many_rows(
    x, weight, rows, tiles, bias, residual, y, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PERSISTENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`x` and `weight` are TMA descriptors. A persistent program loads its next tile while it stores the last."""
    await_inputs(OVERLAP)
    if PERSISTENT:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _tile(tile, x, weight, rows, bias, residual, y, N, K, ACTIVATION, BM, BN, BK)
    else:
        _tile(tl.program_id(0), x, weight, rows, bias, residual, y, N, K, ACTIVATION, BM, BN, BK)


@triton.jit
def _tile(
    tile, x, weight, rows, bias, residual, y, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = BN // 2 if ACTIVATION == "swiglu" else BN
    together = BANDS * ((N + WIDTH - 1) // WIDTH)
    band, place = tile // together * BANDS, tile % together
    bands = tl.minimum(tl.cdiv(rows, BM) - band, BANDS)
    top = (band + place % bands) * BM
    first, outputs = _outputs(place // bands, N, ACTIVATION, BN)
    SWAP: tl.constexpr = BM < 64  # the fastest instructions need 64 rows on their left
    out = tl.zeros([BN, BM] if SWAP else [BM, BN], tl.float32)
    for start in range(0, K, BK):
        values, weights = x.load([top, start]), weight.load([0, first, start]).reshape(BN, BK)
        out = tl.dot(weights, values.T, out) if SWAP else tl.dot(values, weights.T, out)
    _store(out.T if SWAP else out, top, rows, first, outputs, bias, residual, y, N, ACTIVATION)


@triton.jit
def _outputs(index, N: tl.constexpr, ACTIVATION: tl.constexpr, BN: tl.constexpr):
    """A program's first column of the result, and its BN rows of the weight."""
    WIDTH: tl.constexpr = BN // 2 if ACTIVATION == "swiglu" else BN
    first, n = index * WIDTH, tl.arange(0, BN)
    return first, tl.minimum(first + n % WIDTH, N - 1) + n // WIDTH * N


@triton.jit
def _store(out, top, rows, first, outputs, bias, residual, y, N: tl.constexpr, ACTIVATION: tl.constexpr):
    if bias is not None:
        out += tl.load(bias + outputs)[None, :]
    if ACTIVATION == "swiglu":
        gate, up = out.reshape(out.shape[0], 2, out.shape[1] // 2).permute(0, 2, 1).split()
        out = silu(gate) * up
    elif ACTIVATION == "gelu":
        out = gelu(out)
    m, columns = top + tl.arange(0, out.shape[0])[:, None], first + tl.arange(0, out.shape[1])[None, :]
    inside, at = (m < rows) & (columns < N), m.to(tl.int64) * N + columns
    if residual is not None:
        out += tl.load(residual + at, inside)
    tl.store(y + at, out, inside)
