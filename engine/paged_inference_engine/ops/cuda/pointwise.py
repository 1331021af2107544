"""Norms and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import records
from ..records import Norm
from . import weight
from .launch import await_inputs, launch

FP8_MAX = tl.constexpr(weight.FP8_MAX)
CLAMP, CLAMPED_SLOPE = tl.constexpr(records.CLAMP), tl.constexpr(records.CLAMPED_SLOPE)


@triton.jit
def _normalize(
    x, gain, bias, y, scales, add_to, factor, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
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
    if add_to is not None:
        values = (values + tl.load(add_to + row * WIDTH + columns, inside)) * factor
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-10) / FP8_MAX
        tl.store(scales + row, scale)
        values *= 1 / scale
    tl.store(y + row * WIDTH + columns, values, inside)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    return _normalize_into(torch.empty_like(x), x, norm, scales=None)


def add_normed(x: Tensor, y: Tensor, norm: Norm, scale: float) -> Tensor:
    return _normalize_into(torch.empty_like(x), y, norm, scales=None, add_to=x, factor=scale)


def normalize_to_fp8(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each row."""
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    return _normalize_into(torch.empty_like(x, dtype=torch.float8_e4m3fn), x, norm, scales), scales


def _normalize_into(
    y: Tensor, x: Tensor, norm: Norm | None, scales: Tensor | None, add_to: Tensor | None = None, factor: float = 1.0
) -> Tensor:
    rows, width = x.shape
    gain, bias, eps = (norm.gain, norm.bias, norm.eps) if norm else (None, None, 0.0)
    padded = triton.next_power_of_2(width)
    launch(
        _normalize, grid=(rows,), num_warps=min(16, max(1, padded // 512)),
        x=x, gain=gain, bias=bias, y=y, scales=scales, add_to=add_to, factor=factor, eps=eps,
        WIDTH=width, PADDED=padded,
    )  # fmt: skip
    return y


@triton.jit
def silu(x):
    return tl.fdiv(x, 1 + tl.exp(-x))


@triton.jit
def gelu(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "exact_gelu":
        return x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    else:
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def apply_gate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "swiglu":
        return silu(gate) * up
    elif ACTIVATION == "geglu":
        return gelu(gate, "gelu") * up
    else:
        gate = tl.minimum(gate, CLAMP)
        return gate * tl.sigmoid(gate * CLAMPED_SLOPE) * (tl.clamp(up, -CLAMP, CLAMP) + 1)
