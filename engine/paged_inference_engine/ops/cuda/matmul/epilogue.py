"""What follows a product: the bias, scale, activation and residual. Our kernels apply them as they store.

With gates, the weight has twice as many rows as the result has columns, and a program takes some gates and what they
gate.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from ....spec.activation import Activation, halves
from ..launch import await_inputs, launch
from ..pointwise import apply_gate, gelu

FINISHED = tl.constexpr(512)  # columns for each program


class Result(NamedTuple):
    """y = ACTIVATION((product + bias) * SCALE) + add_to"""

    y: Tensor
    bias: Tensor | None
    add_to: Tensor | None
    COLUMNS: tl.constexpr
    ROW_STRIDE: tl.constexpr
    SCALE: tl.constexpr
    ACTIVATION: tl.constexpr
    HALVES: tl.constexpr  # 2 if it is gated

    @property
    def is_plain(self) -> bool:
        """The product, and no more."""
        return self.bias is None and self.add_to is None and self.SCALE.value == 1 and not self.ACTIVATION.value


def result_in(
    y: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Result:
    return Result(
        y=y,
        bias=bias,
        add_to=add_to,
        COLUMNS=constexpr(y.shape[1]),
        ROW_STRIDE=constexpr(y.stride(0)),
        SCALE=constexpr(scale),
        ACTIVATION=constexpr(activation),
        HALVES=constexpr(halves(activation)),
    )


def finish(products: Tensor, result: Result) -> None:
    """For products that were stored as they are. With several times the result's rows, they are shares to sum."""
    rows, columns = result.y.shape
    if result.is_plain and len(products) == rows:  # too rare for the warm-up to have compiled a kernel
        result.y.copy_(products)
        return
    launch(
        _finish, grid=(triton.cdiv(columns, FINISHED.value), rows), num_warps=2,
        products=products, result=result, SHARES=len(products) // rows,
    )  # fmt: skip


@triton.jit
def _finish(products, result, SHARES: tl.constexpr, OVERLAP: tl.constexpr):
    row, first_column = tl.program_id(1).to(tl.int64), tl.program_id(0) * FINISHED
    columns = first_column + tl.arange(0, FINISHED)[None, :]
    await_inputs(OVERLAP)
    out = _sum_of_shares(products, result, row, columns, 0, SHARES)
    if result.HALVES == 2:
        out = apply_gate(out, _sum_of_shares(products, result, row, columns, 1, SHARES), result.ACTIVATION)
    _store(out, result, row, True, first_column)


@triton.jit
def _sum_of_shares(products, result, row, columns, half: tl.constexpr, SHARES: tl.constexpr):
    inside, outputs, total = columns < result.COLUMNS, half * result.COLUMNS + columns, 0.0
    for share in tl.static_range(SHARES):
        starts = products + (share * tl.num_programs(1) + row) * result.HALVES * result.COLUMNS
        total += tl.load(starts + outputs, inside).to(tl.float32)
    if result.bias is not None:
        total += tl.load(result.bias + outputs, inside)
    return total * result.SCALE


@triton.jit
def with_row_scales(out, weight, weight_rows):
    if weight.row_scales is not None:
        out *= tl.load(weight.row_scales + weight_rows)[None, :]
    return out


@triton.jit
def tile_outputs(index, result, OUTPUTS: tl.constexpr):
    """The first column of the result in the `index`th tile across, and that tile's rows of the weight."""
    COLUMNS: tl.constexpr = OUTPUTS // result.HALVES
    first_column, output = index * COLUMNS, tl.arange(0, OUTPUTS)
    column, half = tl.minimum(first_column + output % COLUMNS, result.COLUMNS - 1), output // COLUMNS
    return first_column, column + half * result.COLUMNS


@triton.jit
def store_tile(out, result, row, live, first_column, weight_rows):
    """Finish a tile of products, and store its `live` rows as those rows of the result."""
    if result.bias is not None:
        out += tl.load(result.bias + weight_rows)[None, :]
    if result.SCALE != 1:
        out *= result.SCALE
    if result.HALVES == 2:
        gate, up = out.reshape(out.shape[0], 2, out.shape[1] // 2).permute(0, 2, 1).split()
        out = apply_gate(gate, up, result.ACTIVATION)
    _store(out, result, row, live, first_column)


@triton.jit
def _store(out, result, row, live, first_column):
    if result.ACTIVATION == "gelu" or result.ACTIVATION == "exact_gelu":
        out = gelu(out, result.ACTIVATION)
    columns = first_column + tl.arange(0, out.shape[1])[None, :]
    inside, at = (columns < result.COLUMNS) & live, tl.cast(row, tl.int64) * result.ROW_STRIDE + columns
    if result.add_to is not None:
        out += tl.load(result.add_to + at, inside)
    tl.store(result.y + at, out, inside)
