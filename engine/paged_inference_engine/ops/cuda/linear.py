"""Chooses how to multiply. Our kernels save the launches and the traffic around a product; cuBLAS gets the rest.

The choices are the fastest for the matrices of three models, timed in whole steps on an H100.
"""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from ..records import Activation, Linear, Norm, halves
from ..weight import Weight
from .launch import architecture, launch, multiprocessors
from .pointwise import finish, normalize, normalize_to_fp8
from .products import Result, decoding_rows, many_rows, one_row, widen
from .weight import matrix_of


class Tiling(NamedTuple):
    rows: int
    outputs: int  # weight rows
    depth: int  # inputs at a time
    warps: int
    stages: int = 1
    persistent: bool = False


# For `many_rows`. They take up to 200 KB of shared memory.
UP_TO_16_ROWS = Tiling(rows=16, outputs=64, depth=256, warps=4, stages=5)
UP_TO_32_ROWS = Tiling(rows=32, outputs=64, depth=128, warps=4, stages=4)
LARGEST_FIRST = (
    Tiling(rows=128, outputs=256, depth=64, warps=8, stages=3, persistent=True),
    Tiling(rows=128, outputs=128, depth=64, warps=8, stages=5, persistent=True),
    Tiling(rows=64, outputs=128, depth=64, warps=4, stages=4),
    Tiling(rows=64, outputs=64, depth=128, warps=4, stages=4),
)
# For `decoding_rows`. They fit every GPU, and have not been tuned.
DECODING = (
    Tiling(rows=16, outputs=64, depth=128, warps=4, stages=4),
    Tiling(rows=64, outputs=64, depth=128, warps=4, stages=3),
    Tiling(rows=128, outputs=128, depth=64, warps=8, stages=3),
)
WIDENING = Tiling(rows=0, outputs=8, depth=512, warps=4)
MOST_DECODING_ROWS = 512  # for more, the weight is widened for cuBLAS
WARMED_ROWS = 2048  # more rows are tiled as these are, so that nothing compiles after start-up


def linear(
    x: Tensor,
    layer: Linear[Weight],
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    if layer.more:
        y = torch.cat([linear(x, Linear(weight), norm=norm) for weight in layer.weights], 1)
        return _finished(y if layer.bias is None else y.add_(layer.bias), layer, activation, add_to)
    weight, codes = layer.weight, layer.weight.codes
    tiling = _tiling(x, weight, activation)
    if tiling is None:
        return _by_cublas(x, layer, norm, activation, add_to)
    if norm and (norm.bias is not None or len(x) > 1):  # only `one_row` does a norm itself, and only RMSNorm
        x, norm = normalize(x, norm), None
    y = x.new_empty(len(x), len(codes) // halves(activation)) if add_to is None else add_to
    result = result_in(y, bias=layer.bias, scale=layer.scale, activation=activation, add_to=add_to)
    if len(x) == 1:
        multiply_one_row(x, weight, norm, result, tiling)
    elif weight.format == "float":
        _multiply_many_rows(x, codes, result, tiling)
    else:
        launch(
            decoding_rows, grid=(cdiv(len(x), tiling.rows), cdiv(weight.outputs, tiling.outputs)),
            num_warps=tiling.warps, num_stages=tiling.stages,
            x=x, weight=matrix_of(weight), rows=len(x), result=result,
            INPUTS=weight.inputs, ROWS=tiling.rows, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
        )  # fmt: skip
    return y


def takes_many_rows(x: Tensor, layer: Linear[Weight]) -> bool:
    """Whether `linear`, with no activation, ends in that kernel. The one after it may then read `x` early."""
    return len(x) > 1 and not layer.more and _many_rows_tiling(len(x), layer.weight.codes, None) is not None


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
        SCALE=constexpr(scale),
        ACTIVATION=constexpr(activation),
        HALVES=constexpr(halves(activation)),
    )


def multiply_one_row(x: Tensor, weight: Weight, norm: Norm | None, result: Result, tiling: Tiling) -> None:
    outputs, inputs = weight.outputs, weight.inputs
    gain, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
    launch(
        one_row, grid=(cdiv(outputs, tiling.outputs),), num_warps=tiling.warps, num_stages=tiling.stages,
        x=x, weight=matrix_of(weight), gain=gain, eps=eps, result=result,
        INPUTS=inputs, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip


def suits_tma(codes: Tensor) -> bool:
    """It needs rows that start at multiples of 16 bytes, and our tilings for it need an sm_90's shared memory."""
    return architecture() == 90 and codes.stride(-2) * codes.itemsize % 16 == 0


def describe_weight(codes: Tensor, result: Result, tiling: Tiling) -> TensorDescriptor:
    """For TMA. Gates and what they gate are two matrices, and a tile takes the same rows of both."""
    matrices, (outputs, inputs) = result.HALVES.value, codes.shape[-2:]
    tile = [matrices, tiling.outputs // matrices, tiling.depth]
    return TensorDescriptor.from_tensor(codes.view(-1, outputs // matrices, inputs), tile)


def _multiply_many_rows(x: Tensor, codes: Tensor, result: Result, tiling: Tiling) -> None:
    outputs, inputs = codes.shape
    tiles = cdiv(len(x), tiling.rows) * cdiv(outputs, tiling.outputs)
    programs = min(tiles, multiprocessors()) if tiling.persistent else tiles
    launch(
        many_rows, grid=(programs,), num_warps=tiling.warps, num_stages=tiling.stages,
        x=TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]), weight=describe_weight(codes, result, tiling),
        rows=len(x), tiles=tiles, result=result,
        INPUTS=inputs, ROWS=tiling.rows, OUTPUTS=tiling.outputs, DEPTH=tiling.depth, PERSISTENT=tiling.persistent,
    )  # fmt: skip


def _by_cublas(
    x: Tensor, layer: Linear[Weight], norm: Norm | None, activation: Activation | None, add_to: Tensor | None
) -> Tensor:
    stored, bias = layer.weight, layer.bias
    if stored.row_scales is not None and _multiplies_in_fp8(x, stored):
        codes, scales = normalize_to_fp8(x, norm)
        y = torch._scaled_mm(
            codes, stored.codes.T, scales, stored.row_scales[None], bias, out_dtype=x.dtype, use_fast_accum=True
        )
    else:
        x, weight = normalize(x, norm) if norm else x, _widened(stored, x.dtype).T
        if add_to is not None and bias is None and not activation:
            return add_to.addmm_(x, weight, alpha=layer.scale)
        y = x @ weight if bias is None else torch.addmm(bias, x, weight)
    return _finished(y, layer, activation, add_to)


def _finished(y: Tensor, layer: Linear[Weight], activation: Activation | None, add_to: Tensor | None) -> Tensor:
    if activation or add_to is not None or layer.scale != 1:
        return finish(y, scale=layer.scale, activation=activation, add_to=add_to)
    return y


def _multiplies_in_fp8(x: Tensor, weight: Weight) -> bool:
    """With each row's activations in fp8 too. In float16, torch's product can write bfloat16 bits."""
    aligned = weight.outputs % 16 == weight.inputs % 16 == 0
    return weight.codes.dtype == torch.float8_e4m3fn and not weight.group and x.dtype == torch.bfloat16 and aligned


def _widened(weight: Weight, dtype: torch.dtype) -> Tensor:
    if weight.format == "float":
        return weight.codes
    wide, tiling = weight.codes.new_empty(weight.outputs, weight.inputs, dtype=dtype), WIDENING
    launch(
        widen, grid=(cdiv(weight.outputs, tiling.outputs), cdiv(weight.inputs, tiling.depth)), num_warps=tiling.warps,
        weight=matrix_of(weight), wide=wide, outputs=weight.outputs,
        INPUTS=weight.inputs, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip
    return wide


def _tiling(x: Tensor, weight: Weight, activation: Activation | None) -> Tiling | None:
    """None leaves it to cuBLAS."""
    if len(x) == 1:
        return _one_row_tiling(weight.codes)
    if weight.format == "float":
        return _many_rows_tiling(len(x), weight.codes, activation)
    if len(x) > MOST_DECODING_ROWS or _multiplies_in_fp8(x, weight):
        return None
    if x.itemsize == 4:
        return DECODING[0]._replace(depth=32, stages=2)
    return next((tiling for tiling in DECODING if len(x) <= tiling.rows), DECODING[-1])


def _one_row_tiling(codes: Tensor) -> Tiling:
    outputs, inputs = codes.shape
    if codes.itemsize == 1:
        return Tiling(rows=1, outputs=4, depth=2048, warps=4)
    if 4096 <= inputs <= 8192:
        return Tiling(rows=1, outputs=8, depth=2048, warps=8)
    if outputs > 4096 or inputs > 8192:
        return Tiling(rows=1, outputs=8, depth=1024, warps=4)
    if inputs <= 1024:
        return Tiling(rows=1, outputs=2, depth=1024, warps=4)
    return Tiling(rows=1, outputs=4, depth=1024 if inputs % 2048 else 2048, warps=4)


def _many_rows_tiling(rows: int, codes: Tensor, activation: Activation | None) -> Tiling | None:
    if codes.itemsize != 2 or not suits_tma(codes):
        return None
    if rows <= 16:
        return UP_TO_16_ROWS
    if not activation:  # from here on, we only win by not writing and reading the activation's input
        return None
    return UP_TO_32_ROWS if rows <= 32 else _filling(rows, outputs=len(codes))


def _filling(rows: int, outputs: int) -> Tiling | None:
    """The largest tiles that give most multiprocessors work, unless their last round would leave many idle."""
    for tiling in LARGEST_FIRST:
        rounds = cdiv(min(rows, WARMED_ROWS), tiling.rows) * cdiv(outputs, tiling.outputs) / multiprocessors()
        if rounds > 0.7 and tiling.rows < rows + 64:
            break
    return tiling if rows <= 128 or rounds <= 1 or rounds >= 0.9 * ceil(rounds) else None
