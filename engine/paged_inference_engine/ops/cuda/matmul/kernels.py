"""Runs one product with the kernel and the tiles that a `Tiling` names."""

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from ...records import Norm
from ..launch import launch, multiprocessors
from ..pointwise import normalize, normalize_to_fp8
from . import cublas
from .dequantize import dequantize, split_k_gemm
from .epilogue import Epilogue, finish, result_in
from .gemm import tma_gemm
from .gemv import FETCHERS, gemv
from .quantize import quantize_by_group
from .tilings import Tiling
from .weight import Matrix

DEQUANTIZED_OUTPUTS = 8  # for each program that writes a weight out as a plain matrix
DEQUANTIZED_INPUTS = 1024


def multiply(x: Tensor, weight: Matrix, norm: Norm | None, result: Epilogue, tiling: Tiling) -> None:
    if norm and norm.bias is not None:  # only an RMSNorm is applied on the way, and this is a LayerNorm
        x = normalize(x, norm)
        norm = None
    if tiling.kernel == "gemv":
        _by_gemv(x, weight, norm, result, tiling)
    elif weight.multiplies_in_fp8(x.dtype):
        _in_fp8(x, weight, norm, result, tiling)
    else:
        _in_precision_of_x(normalize(x, norm) if norm else x, weight, result, tiling)


def _in_fp8(x: Tensor, weight: Matrix, norm: Norm | None, result: Epilogue, tiling: Tiling) -> None:
    if tiling.kernel == "split_k":
        _by_split_k(*normalize_to_fp8(x, norm), weight, result, tiling)
    elif weight.is_fp8_in_blocks:
        cublas.multiply_fp8_by_block(*quantize_by_group(x, norm=norm), weight, result)
    else:
        cublas.multiply_fp8_by_channel(*normalize_to_fp8(x, norm), weight, result)


def _in_precision_of_x(x: Tensor, weight: Matrix, result: Epilogue, tiling: Tiling) -> None:
    if tiling.kernel == "split_k":
        _by_split_k(x, None, weight, result, tiling)
    elif tiling.kernel == "tma":
        _by_tma(x, _plain_matrix(weight, x), result, tiling)
    else:
        cublas.multiply_plain(x, _plain_matrix(weight, x), result)


def _by_gemv(x: Tensor, weight: Matrix, norm: Norm | None, result: Epilogue, tiling: Tiling) -> None:
    fetchers = result.HALVES.value * FETCHERS.value
    launch(
        gemv, grid=(cdiv(weight.outputs, tiling.outputs),), num_warps=tiling.warps,
        x=x, weight=weight, gain=norm.gain if norm else None, eps=norm.eps if norm else 0.0, inputs=x.shape[1],
        ahead=tiling.ahead // fetchers // 16 * 16, result=result,
        OUTPUTS=tiling.outputs, DEPTH=tiling.depth, STAGES=tiling.stages, PLACE=tiling.place,
    )  # fmt: skip


def _by_split_k(x: Tensor, x_scales: Tensor | None, weight: Matrix, result: Epilogue, tiling: Tiling) -> None:
    rows, inputs = x.shape
    steps = cdiv(inputs, tiling.splits * tiling.depth)
    splits = cdiv(inputs, steps * tiling.depth)
    stored = result if splits == 1 else result_in(x.new_empty(splits * rows, weight.outputs, dtype=torch.float32))
    launch(
        split_k_gemm, grid=(cdiv(rows, tiling.rows), cdiv(weight.outputs, tiling.outputs), splits),
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        x=x, x_scales=x_scales, weight=weight, rows=rows, inputs=inputs, steps=steps, result=stored,
        ROWS=tiling.rows, OUTPUTS=tiling.outputs, DEPTH=tiling.depth, WHOLE_TILES=inputs % tiling.depth == 0,
    )  # fmt: skip
    if splits > 1:
        finish(stored.y, result)


def describe_weight(codes: Tensor, result: Epilogue, tiling: Tiling) -> TensorDescriptor:
    """Describes a weight for TMA. Gates and what they gate are two matrices, and a tile takes the same rows of both."""
    matrices = result.HALVES.value
    outputs, inputs = codes.shape[-2:]
    tile = [matrices, tiling.outputs // matrices, tiling.depth]
    return TensorDescriptor.from_tensor(codes.view(-1, outputs // matrices, inputs), tile)


def _by_tma(x: Tensor, weight: Tensor, result: Epilogue, tiling: Tiling) -> None:
    tiles = cdiv(len(x), tiling.rows) * cdiv(len(weight), tiling.outputs)
    programs = min(tiles, multiprocessors()) if tiling.persistent else tiles
    launch(
        tma_gemm, grid=(programs,), num_warps=tiling.warps, num_stages=tiling.stages,
        x=TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]), weight=describe_weight(weight, result, tiling),
        rows=len(x), inputs=x.shape[1], tiles=tiles, result=result,
        ROWS=tiling.rows, OUTPUTS=tiling.outputs, DEPTH=tiling.depth, PERSISTENT=tiling.persistent,
    )  # fmt: skip


def _plain_matrix(weight: Matrix, x: Tensor) -> Tensor:
    """Returns the weight in the type of x. A quantized one is dequantized into a matrix that lasts for one product."""
    if weight.FORMAT == "float":
        return weight.codes
    inputs = x.shape[1]
    plain = x.new_empty(weight.outputs, inputs)
    launch(
        dequantize, grid=(cdiv(weight.outputs, DEQUANTIZED_OUTPUTS), cdiv(inputs, DEQUANTIZED_INPUTS)), num_warps=4,
        weight=weight, plain=plain, outputs=weight.outputs, inputs=inputs,
        OUTPUTS=DEQUANTIZED_OUTPUTS, DEPTH=DEQUANTIZED_INPUTS,
    )  # fmt: skip
    return plain
