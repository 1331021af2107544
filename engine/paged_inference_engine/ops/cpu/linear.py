"""Matrix products, with the norm before them and the activation or residual after."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import Activation, Linear, Norm
from .packing import Products


def linear(
    x: Tensor,
    layer: Linear[Products],
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    (product,) = layer.weight
    y = product(normalize(x, norm) if norm else x)
    if layer.bias is not None:
        y += layer.bias
    if layer.scale != 1:
        y *= layer.scale
    if activation == "swiglu":
        y = swiglu(y)
    elif activation == "gelu":
        y = F.gelu(y, approximate="tanh")
    return y if add_to is None else y.add_(add_to)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return F.silu(gate).mul_(up)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """RMSNorm gives float32, in four calls where torch's own makes eight. With few rows, calls are what costs."""
    if norm.bias is not None:
        return torch.layer_norm(x.to(norm.gain.dtype), norm.gain.shape, norm.gain, norm.bias, norm.eps)
    x, root = x.float(), x.shape[-1] ** 0.5
    length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(_scalar(root * norm.eps**0.5))
    return torch.addcmul(_scalar(0.0), x / length, norm.gain, value=root)


_scalar = cache(torch.tensor)
