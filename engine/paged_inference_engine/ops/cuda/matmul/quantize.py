"""Activations as FP8 with a scale for each group of 128 inputs, which is how cuBLAS multiplies FP8 by block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....spec.activation import Activation, halves
from ...records import Norm
from ..launch import await_inputs, launch
from ..pointwise import FP8_MAX, apply_gate

GROUP = tl.constexpr(128)
GROUPS_IN_TILE = tl.constexpr(16)
ROW_MULTIPLE = 4  # cuBLAS needs it


def quantize_by_group(x: Tensor, *, norm: Norm | None = None, gate: Activation | None = None) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales, with rows of zeros added to make a multiple of four.

    An RMSNorm, or a gated activation that halves the width, is applied on the way, so its result never visits memory.
    """
    assert norm is None or (norm.bias is None and gate is None)
    rows = len(x) + -len(x) % ROW_MULTIPLE
    width = x.shape[1] // halves(gate)
    codes = x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(width // GROUP.value, rows, dtype=torch.float32)
    tiles = 1 if norm else triton.cdiv(width // GROUP.value, GROUPS_IN_TILE.value)
    launch(
        _quantize_by_group, grid=(tiles, rows), num_warps=4,
        x=x, gain=norm.gain if norm else None, eps=norm.eps if norm else 0.0, codes=codes, scales=scales, rows=len(x),
        width=width, GATE=gate,
    )  # fmt: skip
    return codes, scales.T


@triton.jit(do_not_specialize=["rows"])
def _quantize_by_group(x, gain, eps, codes, scales, rows, width, GATE: tl.constexpr, OVERLAP: tl.constexpr):
    """The programs of a row share its tiles. With a norm one program has them all, and reads them a second time."""
    TILE: tl.constexpr = GROUPS_IN_TILE * GROUP
    row = tl.program_id(1).to(tl.int64)
    start = x + row * width * (1 if GATE is None else 2)
    in_tile = tl.arange(0, GROUPS_IN_TILE)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs(OVERLAP)
    if gain is not None:
        squares = tl.zeros(in_tile.shape, tl.float32)
        for first in range(0, width, TILE):
            values = tl.load(start + first + in_tile, (first + in_tile < width) & (row < rows), 0.0).to(tl.float32)
            squares += values * values
        norm_factor = tl.rsqrt(tl.sum(squares) / width + eps)
    for tile in range(tl.program_id(0), tl.cdiv(width, TILE), tl.num_programs(0)):
        columns = tile * TILE + in_tile
        inside = (columns < width) & (row < rows)
        values = tl.load(start + columns, inside, 0.0).to(tl.float32)
        if GATE is not None:
            values = apply_gate(values, tl.load(start + width + columns, inside, 0.0).to(tl.float32), GATE)
        if gain is not None:
            values *= norm_factor * tl.load(gain + columns, inside, 0.0)
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / FP8_MAX
        group = tile * GROUPS_IN_TILE + tl.arange(0, GROUPS_IN_TILE)
        tl.store(scales + group * tl.num_programs(1) + row, scale, group * GROUP < width)
        tl.store(codes + row * width + columns, values * (1 / scale)[:, None], columns < width)
