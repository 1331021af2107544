"""What comes before and after a library matrix product: the norm, and the activation or residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..records import Activation, Norm
from .launch import await_inputs, launch

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _normalize(x, gain, bias, y, scales, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if gain is not None:
        gains = tl.load(gain + columns, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    values = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-10) / FP8_MAX
        tl.store(scales + row, scale)
        values *= 1 / scale
    tl.store(y + row * WIDTH + columns, values, inside)


def normalize(x: Tensor, norm: Norm | None, fp8: bool = False) -> tuple[Tensor, Tensor | None]:
    """With `fp8` the result is quantized, and comes with a scale for each row."""
    rows, width = x.shape
    y = torch.empty_like(x, dtype=torch.float8_e4m3fn if fp8 else x.dtype)
    scales = x.new_empty(rows, 1, dtype=torch.float32) if fp8 else None
    gain, bias, eps = (norm.gain, norm.bias, norm.eps) if norm else (None, None, 0.0)
    block = triton.next_power_of_2(width)
    launch(_normalize, (rows,), x, gain, bias, y, scales, eps, width, block, num_warps=min(16, max(1, block // 512)))
    return y, scales


@triton.jit
def silu(x):
    return tl.fdiv(x, 1 + tl.exp(-x))


@triton.jit
def gelu(x):
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # the tanh form


@triton.jit
def _finish(x, residual, y, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(OVERLAP)
    if ACTIVATION == "swiglu":
        gates = x + row * 2 * WIDTH + columns
        values = silu(tl.load(gates, inside).to(tl.float32)) * tl.load(gates + WIDTH, inside)
    else:
        values = tl.load(x + row * WIDTH + columns, inside).to(tl.float32)
    if ACTIVATION == "gelu":
        values = gelu(values)
    if residual is not None:
        values += tl.load(residual + row * WIDTH + columns, inside)
    tl.store(y + row * WIDTH + columns, values, inside)


def finish(x: Tensor, activation: Activation | None, add_to: Tensor | None) -> Tensor:
    rows, width = len(x), x.shape[1] // (2 if activation == "swiglu" else 1)
    y = x.new_empty(rows, width) if add_to is None else add_to
    launch(_finish, (triton.cdiv(width, 1024), rows), x, add_to, y, width, activation, 1024, num_warps=2)
    return y
