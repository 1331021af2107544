"""Runs matrix products, with the norm before them and the activation or residual after."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.activation import CLAMP, CLAMPED_SLOPE, Activation, halves
from ..records import Branch, Linear, Norm
from .packing import Products


def linear(
    x: Tensor,
    layer: Linear[Products],
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    if norm:
        x = normalize(x, norm)
    (product,) = layer.weight
    y = product(x)
    if layer.more:
        y = torch.cat([y, *(other(x) for (other,) in layer.more)], 1)
    if layer.bias is not None:
        y += layer.bias
    if layer.scale != 1:
        y *= layer.scale
    y = activate(y, activation)
    return y if add_to is None else y.add_(add_to)


def mlp(
    x: Tensor,
    up: Linear[Products],
    down: Linear[Products],
    *,
    norm: Norm | None,
    activation: Activation,
    add_to: Tensor | None,
) -> Tensor:
    return linear(linear(x, up, norm=norm, activation=activation), down, add_to=add_to)


def adapted(
    x: Tensor, layer: Linear[Products], adapters: Tensor, *, activation: Activation | None, add_to: Tensor | None
) -> Tensor:
    y = linear(x, layer, add_to=add_to)
    low_rank = layer.low_rank
    assert low_rank
    matrices = low_rank.matrices.long()
    for adapter in set(adapters.tolist()) - {-1}:
        (rows,) = (adapters == adapter).nonzero(as_tuple=True)
        by_matrix = x[rows].float() @ low_rank.down[:, adapter].mT @ low_rank.up[:, adapter].T
        y.index_add_(0, rows, by_matrix.gather(0, matrices.expand(1, len(rows), -1))[0].to(y.dtype))
    return activate(y, activation)


def activate(y: Tensor, activation: Activation | None) -> Tensor:
    """Applies the activation, and may overwrite `y`."""
    if activation is None:
        return y
    if activation == "relu2":
        return y.relu_().square_()
    if halves(activation) == 1:
        return torch.ops.aten.gelu_(y, approximate="tanh" if activation == "gelu" else "none")
    gate, up = y.chunk(2, 1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=CLAMP)
        return (gate * CLAMPED_SLOPE).sigmoid_().mul_(gate).mul_(up.clamp_(-CLAMP, CLAMP).add_(1))
    return (F.silu(gate) if activation == "swiglu" else F.gelu(gate, approximate="tanh")).mul_(up)


def add_normed(x: Tensor, y: Tensor, norm: Norm, scale: float) -> Tensor:
    return normalize(y, norm).add_(x).mul_(scale)


def add_branches(x: Tensor, first: Branch, second: Branch, norm: Norm, scale: float) -> Tensor:
    return add_normed(x, normalize(first.values, first.norm) + normalize(second.values, second.norm), norm, scale)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """RMSNorm gives float32, in four calls where torch's own makes eight. With few rows, calls are what costs."""
    if norm.bias is not None:
        return torch.layer_norm(x.to(norm.gain.dtype), norm.gain.shape, norm.gain, norm.bias, norm.eps)
    x = x.float()
    root = x.shape[-1] ** 0.5
    length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(_scalar(root * norm.eps**0.5))
    return torch.addcmul(_scalar(0.0), x / length, norm.gain, value=root)


_scalar = cache(torch.tensor)
