"""Matrix products, with the norm before them and the activation or residual after."""

import ctypes
import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import Activation, Linear, Norm
from .packing import pack, pack_int8


def prepare(layer: Linear, quantization: str | None) -> Linear:
    """Put the weight in the form that `linear` is fastest with."""
    if platform.libc_ver()[0] == "glibc":  # it keeps the space of earlier full-size weights: 0.8 GB for a 1.7B model
        ctypes.CDLL(None).malloc_trim(0)
    return Linear(pack_int8(layer.weight) if quantization else pack(layer.weight) or layer.weight, layer.bias)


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
    y = layer.weight(x) if callable(layer.weight) else F.linear(x, layer.weight)
    if layer.bias is not None:
        y += layer.bias
    if activation == "swiglu":
        gate, up = y.chunk(2, 1)
        y = F.silu(gate).mul_(up)
    elif activation == "gelu":
        y = F.gelu(y, approximate="tanh")
    return y if add_to is None else y.add_(add_to)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:  # x beside -x has mean 0, so LayerNorm's one fused pass does what takes rms_norm eight
        width = x.shape[-1]
        return torch.layer_norm(torch.cat([x, -x], -1), (2 * width,), eps=norm.eps).narrow(-1, 0, width) * norm.gain
    return torch.layer_norm(x, norm.gain.shape, norm.gain, norm.bias, norm.eps)
