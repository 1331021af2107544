"""Matrix products, with the norm before them and the activation or residual after."""

import ctypes
import platform
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import Activation, Linear, Norm
from .packing import pack, pack_int8


def prepare(layer: Linear, quantization: str | None) -> Linear:
    """Put the weight in the form that `linear` is fastest with."""
    if platform.libc_ver()[0] == "glibc":  # it keeps the space of earlier full-size weights: 0.8 GB for a 1.7B model
        ctypes.CDLL(None).malloc_trim(0)
    return Linear(pack_int8(layer.weight) if quantization else pack(layer.weight), layer.bias)


def linear(
    x: Tensor,
    layer: Linear,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """activation(layer(norm(x))) + add_to. It may overwrite `add_to`."""
    if norm:
        x = normalize(x, norm)
    y = layer.weight(x) if callable(layer.weight) else F.linear(x.to(layer.weight.dtype), layer.weight)
    if layer.bias is not None:
        y += layer.bias
    if activation == "swiglu":
        gate, up = y.chunk(2, 1)
        y = F.silu(gate).mul_(up)
    elif activation == "gelu":
        y = F.gelu(y, approximate="tanh")
    return y if add_to is None else y.add_(add_to)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """RMSNorm gives float32, in four calls where torch's own makes eight. With few rows, calls are what costs."""
    if norm.bias is not None:
        return torch.layer_norm(x.to(norm.gain.dtype), norm.gain.shape, norm.gain, norm.bias, norm.eps)
    x, root = x.float(), x.shape[-1] ** 0.5
    length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(_scalar(root * norm.eps**0.5))
    return torch.addcmul(_scalar(0.0), x / length, norm.gain, value=root)


_scalar = cache(torch.tensor)
