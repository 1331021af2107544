"""Refuses weights that hold a NaN or an infinity. One such value spoils every answer.

Each check is one reduction on the tensor's own device. The copy that has just put the tensor there made the host wait
already, so waiting for the reduction adds only microseconds.
"""

import math

import torch
from torch import Tensor

from ..api import SetupError

E4M3_NANS = 0x7F, 0xFF  # That format has no infinity.


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # Each NaN is the largest byte, if read with or without a sign.
        largest_bytes = torch.stack([tensor.view(torch.int8).amax().byte(), tensor.view(torch.uint8).amax()])
        return all(byte not in E4M3_NANS for byte in largest_bytes.tolist())
    if tensor.itemsize == 1:  # torch reduces no 8-bit float.
        tensor = tensor.float()
    return all(map(math.isfinite, torch.stack(tensor.aminmax()).tolist()))


def not_finite(name: str) -> SetupError:
    remedy = "download the file again, or take a checkpoint from before its training or conversion went wrong"
    return SetupError(f"{name} has values that are not finite (NaN or infinity): {remedy}")


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a finite weight to the engine's precision. Only float16 has a smaller range than the stored types."""
    converted = tensor.to(dtype)
    if dtype == torch.float16 and tensor.dtype != dtype and not is_finite(converted):
        raise SetupError(f"{name} has values that overflow float16: use --dtype bfloat16")
    return converted
