"""Chooses how to multiply. Our kernels save the launches and the traffic around a product; cuBLAS gets the rest.

The choices are the fastest for the matrices of three models, timed in whole steps on an H100.
"""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from ..records import Activation, Linear, Norm
from .launch import architecture, launch, multiprocessors
from .pointwise import FP8_MAX, finish, normalize
from .products import many_rows, one_row


class Tiling(NamedTuple):
    rows: int
    outputs: int  # weight rows
    depth: int  # inputs at a time
    warps: int
    stages: int = 1
    persistent: bool = False


# For `many_rows`. They take up to 200 KB of shared memory.
TILINGS = (
    Tiling(16, 64, 256, 4, 5),
    Tiling(32, 64, 128, 4, 4),
    Tiling(64, 64, 128, 4, 4),
    Tiling(64, 128, 64, 4, 4),
    Tiling(128, 128, 64, 8, 5, persistent=True),
    Tiling(128, 256, 64, 8, 3, persistent=True),
)
WARMED_ROWS = 2048  # more rows are tiled as these are, so that nothing compiles after start-up


def prepare(layer: Linear, quantization: str | None) -> Linear:
    if not quantization:
        return layer
    scale = layer.weight.abs().amax(1).float().clamp(min=1e-10) / FP8_MAX.value
    return Linear((layer.weight / scale[:, None]).to(torch.float8_e4m3fn), layer.bias, scale)


def linear(
    x: Tensor,
    layer: Linear,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    if tiling := _tiling(len(x), layer.weight, activation):
        return _fused(x, layer, norm, activation, add_to, tiling)
    weight, bias = layer.weight.T, layer.bias
    if layer.scale is not None:
        quantized, scales = normalize(x, norm, fp8=True)
        assert scales is not None
        y = torch._scaled_mm(quantized, weight, scales, layer.scale[None], bias, out_dtype=x.dtype, use_fast_accum=True)
    else:
        x = normalize(x, norm)[0] if norm else x
        if add_to is not None and bias is None and not activation:
            return add_to.addmm_(x, weight)
        y = x @ weight if bias is None else torch.addmm(bias, x, weight)
    return finish(y, activation, add_to) if activation or add_to is not None else y


def _tiling(rows: int, weight: Tensor, activation: Activation | None) -> Tiling | None:
    """None leaves it to cuBLAS."""
    outputs, inputs = weight.shape
    if rows == 1:
        if weight.itemsize == 1:
            return Tiling(1, 4, 2048, 4)
        if 4096 <= inputs <= 8192:
            return Tiling(1, 8, 2048, 8)
        if outputs > 4096 or inputs > 8192:
            return Tiling(1, 8, 1024, 4)
        return Tiling(1, 2, 1024, 4) if inputs <= 1024 else Tiling(1, 4, 1024 if inputs % 2048 else 2048, 4)
    if architecture() != 90 or weight.itemsize != 2 or inputs % 8:  # TMA needs rows that start at 16 bytes
        return None
    if rows <= 16:
        return TILINGS[0]
    if not activation:  # from here on, we only win by not writing and reading the activation's input
        return None
    return TILINGS[1] if rows <= 32 else _filling(rows, outputs)


def _filling(rows: int, outputs: int) -> Tiling | None:
    """The largest tiles that give most multiprocessors work, unless their last round would leave many idle."""
    for tiling in reversed(TILINGS[2:]):
        rounds = cdiv(min(rows, WARMED_ROWS), tiling.rows) * cdiv(outputs, tiling.outputs) / multiprocessors()
        if rounds > 0.7 and tiling.rows < rows + 64:
            break
    return tiling if rows <= 128 or rounds <= 1 or rounds >= 0.9 * ceil(rounds) else None


def _fused(
    x: Tensor, layer: Linear, norm: Norm | None, activation: Activation | None, add_to: Tensor | None, tiling: Tiling
) -> Tensor:
    if norm and (norm.bias is not None or tiling.rows > 1):
        x, norm = normalize(x, norm)[0], None
    rows, weight, halves = len(x), layer.weight, 2 if activation == "swiglu" else 1
    outputs, inputs = weight.shape
    y = x.new_empty(rows, outputs // halves) if add_to is None else add_to
    tiles = cdiv(rows, tiling.rows) * cdiv(outputs, tiling.outputs)
    result, sizes = (layer.bias, add_to, y, y.shape[1], inputs, activation), tiling[:3]
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    if tiling.rows == 1:
        gain, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
        launch(one_row, (tiles,), x, weight, gain, eps, layer.scale, *result, *sizes[1:], **options)
    else:
        describe = TensorDescriptor.from_tensor
        launch(
            many_rows, (min(tiles, multiprocessors()) if tiling.persistent else tiles,),
            describe(x, [tiling.rows, tiling.depth]),
            describe(weight.view(halves, -1, inputs), [halves, tiling.outputs // halves, tiling.depth]),
            rows, tiles, *result, *sizes, tiling.persistent, **options,
        )  # fmt: skip
    return y
