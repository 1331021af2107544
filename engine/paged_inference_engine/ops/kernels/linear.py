"""Matrix products. A few rows are bound by reading the weights, and get one kernel that also does the norm, the
activation and the residual, and that starts reading while earlier kernels run. More rows go to cuBLAS."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..records import Activation, Linear, Norm
from .launch import await_inputs, launch
from .pointwise import FP8_MAX, finish, gelu, normalize, silu

FUSED_ROWS = 16


class Tiling(NamedTuple):
    outputs: int  # weight rows for each program
    depth: int  # inputs at a time
    warps: int
    stages: int = 1


def prepare(layer: Linear, quantization: str | None) -> Linear:
    if not quantization:
        return layer
    scale = layer.weight.abs().amax(1).float().clamp(min=1e-10) / FP8_MAX.value
    return Linear((layer.weight / scale[:, None]).to(torch.float8_e4m3fn), layer.bias, scale)


def linear(
    x: Tensor,
    layer: Linear,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    if tiling := _tiling(len(x), layer.weight):
        # Only RMSNorm is a factor that can wait until after the product, and not if float16 could overflow meanwhile.
        if norm and (norm.bias is not None or (len(x) > 1 and x.dtype == torch.float16)):
            x, norm = normalize(x, norm)[0], None
        return _fused(x, layer, norm, activation, add_to, tiling)
    weight, bias = layer.weight.T, layer.bias
    if layer.scale is not None:
        quantized, scales = normalize(x, norm, fp8=True)
        assert scales is not None
        y = torch._scaled_mm(quantized, weight, scales, layer.scale[None], bias, out_dtype=x.dtype, use_fast_accum=True)
    else:
        x = normalize(x, norm)[0] if norm else x
        if add_to is not None and bias is None and not activation:
            return add_to.addmm_(x, weight)
        y = x @ weight if bias is None else torch.addmm(bias, x, weight)
    return finish(y, activation, add_to) if activation or add_to is not None else y


def _tiling(rows: int, weight: Tensor) -> Tiling | None:
    """None leaves it to cuBLAS. The fastest for the matrices of three models, timed in whole steps on an H100."""
    outputs, inputs = weight.shape
    if rows == 1:
        if weight.itemsize == 1:
            return Tiling(4, 2048, 4)
        if 4096 <= inputs <= 8192:
            return Tiling(8, 2048, 8)
        if outputs > 4096 or inputs > 8192:
            return Tiling(8, 1024, 4)
        return Tiling(2, 1024, 4) if inputs <= 1024 else Tiling(4, 1024 if inputs % 2048 else 2048, 4)
    if rows > FUSED_ROWS or weight.itemsize != 2:
        return None
    if outputs > 8192:
        return Tiling(64, 256, 4, 3)
    if outputs <= inputs:
        return Tiling(16, 512, 4, 3)
    return Tiling(32, 256, 4, 4) if inputs <= 1024 and outputs <= 4096 else None


def _fused(
    x: Tensor, layer: Linear, norm: Norm | None, activation: Activation | None, add_to: Tensor | None, tiling: Tiling
) -> Tensor:
    rows, (outputs, inputs) = len(x), layer.weight.shape
    y = x.new_empty(rows, outputs // (2 if activation == "swiglu" else 1)) if add_to is None else add_to
    gain, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
    launch(
        _product, (triton.cdiv(outputs, tiling.outputs),),
        x, gain, layer.weight, layer.scale, layer.bias, add_to, y, rows, eps,
        y.shape[1], inputs, activation, 1 if rows == 1 else FUSED_ROWS, tiling.outputs, tiling.depth, tiling.warps,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["rows"])
def _product(
    x, gain, weight, scale, bias, residual, y, rows, eps,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """y is [rows, N]. For swiglu, a program takes weight rows in pairs: a gate and the row that it gates."""
    PAIR: tl.constexpr = 2 if ACTIVATION == "swiglu" else 1
    first, n = tl.program_id(0) * (BN // PAIR), tl.arange(0, BN)
    outputs = tl.minimum(first + n // PAIR, N - 1) + n % PAIR * N
    weights = weight + outputs.to(tl.int64) * K
    if BM == 1:
        out, squares = _one_row(x, gain, weights, K, BK, OVERLAP)
    else:
        out, squares = _few_rows(x, gain, weights, rows, K, BM, BN, BK, WARPS, OVERLAP)
    if gain is not None:
        out *= tl.rsqrt(squares / K + eps)[:, None]
    if scale is not None:
        out *= tl.load(scale + outputs)[None, :]
    if bias is not None:
        out += tl.load(bias + outputs)[None, :]
    if ACTIVATION == "swiglu":
        gate, up = tl.split(tl.reshape(out, [BM, BN // 2, 2]))
        out = silu(gate) * up
    elif ACTIVATION == "gelu":
        out = gelu(out)
    m, columns = tl.arange(0, BM)[:, None], first + tl.arange(0, BN // PAIR)[None, :]
    inside = (m < rows) & (columns < N)
    if residual is not None:
        out += tl.load(residual + m * N + columns, inside)
    tl.store(y + m * N + columns, out, inside)


@triton.jit
def _one_row(x, gain, weights, K: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr):
    """Returns the products [1, BN] and the input's sum of squares [1]."""
    k = tl.arange(0, BK)[None, :]
    tile = tl.load(weights[:, None] + k, k < K, 0.0)
    await_inputs(OVERLAP)
    sums, squares = tl.zeros(tile.shape, tl.float32), tl.zeros([1, BK], tl.float32)
    for start in tl.static_range(0, K, BK):
        inside = start + k < K
        if start:
            tile = tl.load(weights[:, None] + start + k, inside, 0.0)
        values = tl.load(x + start + k, inside, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + start + k, inside, 0.0)
        sums += tile.to(tl.float32) * values
    return tl.sum(sums, 1)[None, :], tl.sum(squares, 1)


@triton.jit
def _few_rows(
    x, gain, weights, rows, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """On the tensor cores. So small a result cannot be shared out among warps, so each takes a part of the depth."""
    k = tl.arange(0, WARPS)[:, None, None] * (BK // WARPS) + tl.arange(0, BK // WARPS)[None, None, :]
    m = tl.arange(0, BM)[None, :, None]
    sums, squares = tl.zeros([WARPS, BM, BN], tl.float32), tl.zeros([WARPS, BM, BK // WARPS], tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, K, BK):
        inside = start + k < K
        tile = tl.load(weights[None, :, None] + start + k, inside, 0.0)
        values = tl.load(x + m * K + start + k, inside & (m < rows), 0.0)
        if gain is not None:
            squares += values.to(tl.float32) * values
            values *= tl.load(gain + start + k, inside, 0.0)
        sums = tl.dot(values, tl.permute(tile, 0, 2, 1), sums)
    return tl.sum(sums, 0), tl.sum(tl.sum(squares, 2), 0)
