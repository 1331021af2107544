"""Products by cuBLAS, through torch. What cuBLAS cannot apply of an epilogue is left to a kernel of ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .epilogue import Epilogue, finish
from .weight import Matrix


def multiply_plain(x: Tensor, weight: Tensor, result: Epilogue) -> None:
    if result.is_plain:
        torch.mm(x, weight.T, out=result.y)
    elif result.add_to is not None and result.bias is None and not result.ACTIVATION.value:
        result.add_to.addmm_(x, weight.T, alpha=result.SCALE.value)
    elif result.bias is not None and result._replace(bias=None).is_plain:
        torch.addmm(result.bias, x, weight.T, out=result.y)
    else:
        finish(x @ weight.T, result)


def multiply_fp8_by_channel(x: Tensor, x_scales: Tensor, weight: Matrix, result: Epilogue) -> None:
    assert weight.row_scales is not None
    scales = x_scales, weight.row_scales[None]
    with _products_for(result._replace(bias=None), rows=len(x), may_be_strided=False) as y:  # sm_89 ignores strides
        torch._scaled_mm(x, weight.codes.T, *scales, result.bias, out_dtype=y.dtype, use_fast_accum=True, out=y)


def multiply_fp8_by_block(x: Tensor, x_scales: Tensor, weight: Matrix, result: Epilogue) -> None:
    """`x` and its scales are as `quantize_by_group` gives them, so they may have more rows than the result."""
    assert weight.block_scales is not None
    with _products_for(result, rows=len(x), may_be_strided=True) as y:
        torch._scaled_mm(x, weight.codes.T, x_scales, weight.block_scales.T, out_dtype=y.dtype, out=y)


@contextmanager
def _products_for(result: Epilogue, *, rows: int, may_be_strided: bool) -> Iterator[Tensor]:
    """Gives torch a place for so many rows of an FP8 product. If that is not the result itself, it is finished."""
    y = result.y
    is_aligned = y.stride(0) % 8 == 0 and y.storage_offset() % 8 == 0
    is_writable = is_aligned if may_be_strided else y.is_contiguous()
    if result.is_plain and rows == len(y) and is_writable:
        yield y
    else:
        products = y.new_empty(rows, y.shape[1] * result.HALVES.value)
        yield products
        finish(products[: len(y)], result)
