"""Chooses how to multiply. Our kernels save the launches and the traffic around a product; cuBLAS gets the rest."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from ....spec.activation import Activation, halves
from ...records import Linear, Norm
from ..launch import launch, multiprocessors
from ..pointwise import normalize, normalize_to_fp8
from . import tilings
from .dequantize import decoding_rows, widen
from .epilogue import Result, finish, result_in
from .gemm import many_rows
from .gemv import FETCHERS, one_row
from .tilings import Tiling
from .weight import Matrix

WIDENING = Tiling(rows=0, outputs=8, depth=1024, warps=4)
MOST_DECODING_ROWS = 1024  # for more, the weight is widened first
MOST_BLOCK_ROWS = 128  # for more, cuBLAS multiplies fp8 blocks faster


def linear(
    x: Tensor,
    layer: Linear[Matrix],
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    outputs = [weight.outputs for weight in layer.weights]
    y = x.new_empty(len(x), sum(outputs) // halves(activation)) if add_to is None else add_to
    result = result_in(y, bias=layer.bias, scale=layer.scale, activation=activation, add_to=add_to)
    if not layer.more:
        _multiply(x, layer.weight, norm, result)
        return y
    if norm and len(x) > 1:
        x, norm = normalize(x, norm), None
    products = y if result.is_plain else x.new_empty(len(x), sum(outputs))
    for weight, own in zip(layer.weights, products.split(outputs, 1), strict=True):
        _multiply(x, weight, norm, result_in(own))
    if products is not y:
        finish(products, result)
    return y


def takes_many_rows(x: Tensor, layer: Linear[Matrix]) -> bool:
    """Whether `linear`, with no activation, ends in that kernel. The one after it may then read `x` early."""
    return len(x) > 1 and not layer.more and tilings.for_many_rows(len(x), layer.weight.codes, None) is not None


def _multiply(x: Tensor, weight: Matrix, norm: Norm | None, result: Result) -> None:
    if len(x) == 1 and weight.suits_one_row:
        if norm and norm.bias is not None:  # that kernel does only RMSNorm
            x, norm = normalize(x, norm), None
        return multiply_one_row(x, weight, norm, result, tilings.for_one_row(weight))
    if multiplies_in_fp8(x, weight):
        if not weight.is_fp8_in_blocks and weight.outputs % 16 == 0:
            return _by_cublas_in_fp8(*normalize_to_fp8(x, norm), weight, result)
        if weight.block_scales is not None and len(x) > MOST_BLOCK_ROWS:
            return _by_cublas_in_blocks(*normalize_to_fp8(x, norm), weight, result)
        return _multiply_decoding(*normalize_to_fp8(x, norm), weight, result)
    x = normalize(x, norm) if norm else x
    if weight.FORMAT != "float" and len(x) <= MOST_DECODING_ROWS:
        return _multiply_decoding(x, None, weight, result)
    codes = _widened(weight, x)
    if tiling := tilings.for_many_rows(len(x), codes, result.ACTIVATION.value):
        return _multiply_many_rows(x, codes, result, tiling)
    return _by_cublas(x, codes, result)


def multiplies_in_fp8(x: Tensor, weight: Matrix) -> bool:
    """With each row's activations in fp8 too. In float16, torch's product can write bfloat16 bits."""
    fits = weight.GROUP.value in (0, 128) and weight.codes.shape[-1] % 16 == 0
    return weight.codes.dtype == torch.float8_e4m3fn and x.dtype == torch.bfloat16 and fits


def multiply_one_row(x: Tensor, weight: Matrix, norm: Norm | None, result: Result, tiling: Tiling) -> None:
    gain, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
    launch(
        one_row, grid=(cdiv(weight.outputs, tiling.outputs),), num_warps=tiling.warps, num_stages=tiling.stages,
        x=x, weight=weight, gain=gain, eps=eps, result=result,
        INPUTS=x.shape[1], OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
        AHEAD=tilings.bytes_ahead(weight) // (result.HALVES.value * FETCHERS.value) // 16 * 16,
    )  # fmt: skip


def _multiply_decoding(x: Tensor, x_scales: Tensor | None, weight: Matrix, result: Result) -> None:
    (rows, inputs), tiling = x.shape, tilings.for_decoding(len(x), weight, x.itemsize)
    share = cdiv(inputs, tiling.shares * tiling.depth) * tiling.depth
    shares = cdiv(inputs, share)
    first = result if shares == 1 else result_in(x.new_empty(shares * rows, weight.outputs, dtype=torch.float32))
    launch(
        decoding_rows, grid=(cdiv(rows, tiling.rows), cdiv(weight.outputs, tiling.outputs), shares),
        num_warps=tiling.warps, num_stages=tiling.stages,
        x=x, x_scales=x_scales, weight=weight, rows=rows, result=first,
        INPUTS=inputs, ROWS=tiling.rows, OUTPUTS=tiling.outputs, DEPTH=tiling.depth, SHARE=share,
    )  # fmt: skip
    if shares > 1:
        finish(first.y, result)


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


def _by_cublas(x: Tensor, codes: Tensor, result: Result) -> None:
    if result.is_plain:
        torch.mm(x, codes.T, out=result.y)
    elif result.add_to is not None and result.bias is None and not result.ACTIVATION.value:
        result.add_to.addmm_(x, codes.T, alpha=result.SCALE.value)
    elif result.bias is not None and result._replace(bias=None).is_plain:
        torch.addmm(result.bias, x, codes.T, out=result.y)
    else:
        finish(x @ codes.T, result)


def _by_cublas_in_fp8(x: Tensor, x_scales: Tensor, weight: Matrix, result: Result) -> None:
    assert weight.row_scales is not None
    scales = x_scales, weight.row_scales[None]
    with _products_for(result._replace(bias=None), rows=len(x), may_be_strided=False) as y:  # sm_89 ignores strides
        torch._scaled_mm(x, weight.codes.T, *scales, result.bias, out_dtype=y.dtype, use_fast_accum=True, out=y)


def _by_cublas_in_blocks(x: Tensor, x_scales: Tensor, weight: Matrix, result: Result) -> None:
    """It wants a scale for each 128 inputs of x, and rows in fours."""
    assert weight.block_scales is not None
    if spare := -len(x) % 4:
        x, x_scales = F.pad(x.view(torch.uint8), (0, 0, 0, spare)).view(x.dtype), F.pad(x_scales, (0, 0, 0, spare))
    x_scales = x_scales.T.repeat(weight.block_scales.shape[1], 1).T
    with _products_for(result, rows=len(x), may_be_strided=True) as y:
        torch._scaled_mm(x, weight.codes.T, x_scales, weight.block_scales.T, out_dtype=y.dtype, out=y)


@contextmanager
def _products_for(result: Result, *, rows: int, may_be_strided: bool) -> Iterator[Tensor]:
    """Where torch leaves so many rows of an fp8 product. If that cannot be the result itself, it is finished after."""
    y = result.y
    is_aligned = y.stride(0) % 8 == y.storage_offset() % 8 == 0
    if result.is_plain and rows == len(y) and (is_aligned if may_be_strided else y.is_contiguous()):
        yield y
    else:
        products = y.new_empty(rows, y.shape[1] * result.HALVES.value)
        yield products
        finish(products[: len(y)], result)


def _widened(weight: Matrix, x: Tensor) -> Tensor:
    if weight.FORMAT == "float":
        return weight.codes
    wide, tiling = x.new_empty(weight.outputs, x.shape[1]), WIDENING
    launch(
        widen, grid=(cdiv(weight.outputs, tiling.outputs), cdiv(x.shape[1], tiling.depth)), num_warps=tiling.warps,
        weight=weight, wide=wide, outputs=weight.outputs,
        INPUTS=x.shape[1], OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip
    return wide
