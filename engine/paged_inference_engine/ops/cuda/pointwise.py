"""These are the kernels of RMSNorm and LayerNorm, and the activations that other kernels fuse."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import activation
from ..records import Branch, Norm
from .launch import await_inputs, launch
from .matmul import weight

FP8_MAX = tl.constexpr(weight.FP8_MAX)
CLAMP = tl.constexpr(activation.CLAMP)
CLAMPED_SLOPE = tl.constexpr(activation.CLAMPED_SLOPE)


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    x, gain, bias, y, scales, add_to, factor, eps, rows,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Norms ROWS rows of `x` into `y`. A `gain` alone gives RMSNorm, and with a `bias` it gives LayerNorm.

    With `add_to`, that residual is added and the sum is multiplied by `factor`. With `scales`, each row is then
    quantized to FP8, and its scale is written there.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    at = row * WIDTH + columns
    inside = (row < rows) & (columns < WIDTH)
    if gain is not None:
        gains = tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    if gain is not None:
        values = _rms_normed(values, gains, eps, WIDTH)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0.0)
    if add_to is not None:
        values = (values + tl.load(add_to + at, inside)) * factor
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) / FP8_MAX
        tl.store(scales + row, scale, row < rows)
        values *= 1 / scale
    tl.store(y + at, values, inside)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    return _normalize_into(torch.empty_like(x), x, norm)


def add_normed(x: Tensor, y: Tensor, norm: Norm, scale: float) -> Tensor:
    """Returns (x + norm(y)) * scale."""
    return _normalize_into(torch.empty_like(x), y, norm, add_to=x, factor=scale)


def normalize_to_fp8(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """Applies the norm if there is one, and quantizes to FP8. It returns the codes, and a scale for each row."""
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    codes = _normalize_into(torch.empty_like(x, dtype=torch.float8_e4m3fn), x, norm, scales=scales)
    return codes, scales


def _normalize_into(
    y: Tensor,
    x: Tensor,
    norm: Norm | None,
    *,
    scales: Tensor | None = None,
    add_to: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    rows, width = x.shape
    gain, bias, eps = (norm.gain, norm.bias, norm.eps) if norm else (None, None, 0.0)
    program_rows = 4 if width <= 512 else 1  # With less work each, programs cannot start as fast as memory is read.
    launch(
        _normalize, grid=(triton.cdiv(rows, program_rows),), num_warps=_warps(program_rows * width),
        x=x, gain=gain, bias=bias, y=y, scales=scales, add_to=add_to, factor=factor, eps=eps, rows=rows,
        WIDTH=width, PADDED=triton.next_power_of_2(width), ROWS=program_rows,
    )  # fmt: skip
    return y


def add_branches(x: Tensor, first: Branch, second: Branch, norm: Norm, scale: float) -> Tensor:
    """Returns (x + norm(first + second)) * scale, where each branch has had its own norm."""
    rows, width = x.shape
    y = torch.empty_like(x)
    norms = (first.norm, second.norm, norm)
    launch(
        _add_branches, grid=(rows,), num_warps=_warps(width),
        x=x, first=first.values, second=second.values, y=y, factor=scale,
        gains=tuple(each.gain for each in norms), epsilons=tuple(each.eps for each in norms),
        WIDTH=width, PADDED=triton.next_power_of_2(width),
    )  # fmt: skip
    return y


@triton.jit
def _add_branches(
    x, first, second, y, factor, gains, epsilons, WIDTH: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr
):
    """Does `add_branches` for one row. The gains and epsilons are for `first`, for `second`, and for their sum."""
    columns = tl.arange(0, PADDED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    gains = [tl.load(gain + columns, inside, 0.0) for gain in gains]
    await_inputs(OVERLAP)
    x, first, second = [tl.load(each + at, inside, 0.0).to(tl.float32) for each in (x, first, second)]
    both = _rms_normed(first, gains[0], epsilons[0], WIDTH) + _rms_normed(second, gains[1], epsilons[1], WIDTH)
    tl.store(y + at, (x + _rms_normed(both, gains[2], epsilons[2], WIDTH)) * factor, inside)


@triton.jit
def _rms_normed(values, gains, eps, WIDTH: tl.constexpr):
    return values * (tl.rsqrt(tl.sum(values * values, -1, keep_dims=True) / WIDTH + eps) * gains)


def _warps(width: int) -> int:
    return min(16, max(1, triton.next_power_of_2(width) // 512))


@triton.jit
def silu(x):
    return tl.fdiv(x, 1 + tl.exp(-x))


@triton.jit
def gelu(x, ACTIVATION: tl.constexpr):
    """Applies GELU, either exactly or in its tanh approximation, which is written here as a sigmoid."""
    if ACTIVATION == "exact_gelu":
        return x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    else:
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def squared_relu(x):
    """A NaN stays one, so that an overflow is still seen. `tl.maximum` would turn it into 0."""
    return tl.where(x < 0, 0.0, x * x)


@triton.jit
def apply_gate(gate, up, ACTIVATION: tl.constexpr):
    """Applies a gated activation: SwiGLU, GeGLU, or else the clamped SwiGLU."""
    if ACTIVATION == "swiglu":
        return silu(gate) * up
    elif ACTIVATION == "geglu":
        return gelu(gate, "gelu") * up
    else:
        gate = tl.minimum(gate, CLAMP)
        return gate * tl.sigmoid(gate * CLAMPED_SLOPE) * (tl.clamp(up, -CLAMP, CLAMP) + 1)
