"""What follows a product: the bias, scale, activation and residual. Our kernels apply them as they store.

With gates, the weight has twice as many rows as the result has columns, and a program takes some gates and what they
gate.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ....spec.activation import Activation, halves
from ..launch import await_inputs, constant, launch
from ..pointwise import apply_gate, gelu, squared_relu

# The columns for each program of `_finish`. Programs cannot start as fast as memory is read unless each has much to do,
# but splits have few rows, and need many programs to fill the GPU.
FINISHED_COLUMNS = 2048
FINISHED_COLUMNS_OF_SPLITS = 512


class Epilogue(NamedTuple):
    """Says how a product becomes a result: y = ACTIVATION((product + bias) * SCALE) + add_to."""

    y: Tensor
    bias: Tensor | None
    add_to: Tensor | None
    columns: int
    row_stride: int
    SCALE: tl.constexpr
    ACTIVATION: tl.constexpr
    HALVES: tl.constexpr  # 2 if it is gated

    @property
    def is_plain(self) -> bool:
        """A plain result is the product itself, with nothing applied to it."""
        return self.bias is None and self.add_to is None and self.SCALE.value == 1 and not self.ACTIVATION.value


def result_in(
    y: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Epilogue:
    return Epilogue(
        y=y,
        bias=bias,
        add_to=add_to,
        columns=y.shape[1],
        row_stride=y.stride(0),
        SCALE=constant(scale),
        ACTIVATION=constant(activation),
        HALVES=constant(halves(activation)),
    )


def finish(products: Tensor, result: Epilogue) -> None:
    """Applies the epilogue to stored products. If they have several times the result's rows, they are splits to sum."""
    rows, columns = result.y.shape
    if result.is_plain and len(products) == rows:  # too rare for the warm-up to have compiled a kernel
        result.y.copy_(products)
        return
    splits = len(products) // rows
    each = FINISHED_COLUMNS if splits == 1 else FINISHED_COLUMNS_OF_SPLITS
    launch(
        _finish, grid=(triton.cdiv(columns, each), rows), num_warps=4 if splits == 1 else 2,
        products=products, result=result, SPLITS=splits, COLUMNS=each,
    )  # fmt: skip


@triton.jit
def _finish(products, result, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    first_column = tl.program_id(0) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    await_inputs(OVERLAP)
    out = _sum_of_splits(products, result, row, columns, 0, SPLITS)
    if result.HALVES == 2:
        out = apply_gate(out, _sum_of_splits(products, result, row, columns, 1, SPLITS), result.ACTIVATION)
    store_finished(out, result, row, True, first_column)


@triton.jit
def _sum_of_splits(products, result, row, columns, half: tl.constexpr, SPLITS: tl.constexpr):
    inside = columns < result.columns
    outputs = half * result.columns + columns
    total = 0.0
    for split in tl.static_range(SPLITS):
        starts = products + (split * tl.num_programs(1) + row) * result.HALVES * result.columns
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
    """Returns the result's first column in the `index`th tile across, and that tile's rows of the weight."""
    COLUMNS: tl.constexpr = OUTPUTS // result.HALVES
    first_column = index * COLUMNS
    output = tl.arange(0, OUTPUTS)
    column = tl.minimum(first_column + output % COLUMNS, result.columns - 1)
    half = output // COLUMNS
    return first_column, column + half * result.columns


@triton.jit
def store_tile(out, result, row, live, first_column, weight_rows):
    """Finishes a tile of products, and stores its `live` rows as those rows of the result."""
    out = scaled_with_bias(out, result, weight_rows)
    if result.HALVES == 2:
        gate, up = out.reshape(out.shape[0], 2, out.shape[1] // 2).permute(0, 2, 1).split()
        out = apply_gate(gate, up, result.ACTIVATION)
    store_finished(out, result, row, live, first_column)


@triton.jit
def scaled_with_bias(out, result, weight_rows):
    if result.bias is not None:
        out += tl.load(result.bias + weight_rows)[None, :]
    if result.SCALE != 1:
        out *= result.SCALE
    return out


@triton.jit
def store_finished(out, result, row, live, first_column):
    """Stores a tile that has had its bias, its scale and any gate. Other activations and the residual come here."""
    if result.ACTIVATION == "gelu" or result.ACTIVATION == "exact_gelu":
        out = gelu(out, result.ACTIVATION)
    if result.ACTIVATION == "relu2":
        out = squared_relu(out)
    columns = first_column + tl.arange(0, out.shape[1])[None, :]
    inside = (columns < result.columns) & live
    at = tl.cast(row, tl.int64) * result.row_stride + columns
    if result.add_to is not None:
        out += tl.load(result.add_to + at, inside)
    tl.store(result.y + at, out, inside)
