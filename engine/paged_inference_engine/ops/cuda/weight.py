"""A weight as the kernels read it. They decode a quantised one tile by tile, and never store it wider."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from ..records import Code
from ..weight import Weight
from .launch import architecture

FP8_MAX = 448.0


class Matrix(NamedTuple):
    """A `Weight`. A stack is one tall matrix."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    FORMAT: tl.constexpr
    GROUP: tl.constexpr


def prepare(weight: Weight, code: Code) -> Weight:
    if code not in ("float", "fp8"):
        raise ValueError(f"the kernels have no {code} weights")
    if code == "fp8" and weight.format == "float":
        scales = weight.codes.abs().amax(-1).float().clamp(min=1e-10) / FP8_MAX
        return Weight((weight.codes / scales[..., None]).to(torch.float8_e4m3fn), "fp8", row_scales=scales)
    if weight.format == "fp8" and 0 < architecture() < 89:  # Triton has no such type there
        return replace(weight, codes=weight.codes.view(torch.uint8))
    return weight


def matrix_of(weight: Weight) -> Matrix:
    return Matrix(
        codes=weight.codes,
        scales=weight.scales,
        zeros=weight.zeros,
        row_scales=weight.row_scales,
        FORMAT=constexpr(weight.format),
        GROUP=constexpr(weight.group),
    )


@triton.jit
def load_tile(starts, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """DEPTH inputs of each of the [n, 1] rows that `starts` points at.

    With `done` added last, the tiles of an unrolled loop share their address registers. Otherwise long rows spill.
    """
    inputs = tl.arange(0, DEPTH)[None, :]
    return tl.load(starts + inputs + done, done + inputs < INPUTS, 0.0)


@triton.jit
def load_weights(weight, rows, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """Likewise for [n, 1] rows of a `Matrix`, decoded but for their row scales."""
    if weight.FORMAT == "float" or weight.FORMAT == "fp8":
        values = load_tile(weight.codes + rows * INPUTS, done, INPUTS, DEPTH)
        if values.dtype.is_uint8():
            values = _from_e4m3(values)
    else:
        pairs = load_tile(weight.codes + rows * (INPUTS // 2), done // 2, INPUTS // 2, DEPTH // 2).to(tl.int32)
        values = tl.interleave(_from_nibble(pairs & 15, weight), _from_nibble(pairs >> 4, weight))
    if weight.scales is not None:
        GROUPS: tl.constexpr = (INPUTS + weight.GROUP - 1) // weight.GROUP
        IN_TILE: tl.constexpr = (DEPTH + weight.GROUP - 1) // weight.GROUP
        grouped = values.to(tl.float32).reshape(rows.shape[0], IN_TILE, DEPTH // IN_TILE)
        if weight.zeros is not None:
            grouped -= load_tile(weight.zeros + rows * GROUPS, done // weight.GROUP, GROUPS, IN_TILE)[:, :, None]
        scales = load_tile(weight.scales + rows * GROUPS, done // weight.GROUP, GROUPS, IN_TILE)
        values = (grouped * _from_scale(scales, weight)[:, :, None]).reshape(rows.shape[0], DEPTH)
    return values


@triton.jit
def _from_nibble(nibble, weight):
    """By placing its bits in a float, which is quicker than a conversion."""
    if weight.FORMAT == "int4":
        OFFSET: tl.constexpr = 2.0**23 + (8 if weight.zeros is None else 0)
        return (nibble | 0x4B000000).to(tl.float32, bitcast=True) - OFFSET  # the bits are those of 2 ** 23
    else:
        return _half_from_bits((nibble & 8) << 12 | (nibble & 7) << 9) * 16384.0


@triton.jit
def _from_e4m3(byte):
    bits = byte.to(tl.int32)
    return _half_from_bits((bits & 128) << 8 | (bits & 127) << 7) * 256.0


@triton.jit
def _half_from_bits(bits):
    """A narrower float's exponent and fraction, put in float16, give its value over a power of two."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_scale(stored, weight):
    if weight.FORMAT == "nvfp4":
        return _from_e4m3(stored)
    elif weight.FORMAT == "mxfp4":
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)
