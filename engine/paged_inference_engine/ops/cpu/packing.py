"""Packs weights in the forms that a CPU multiplies fastest. Each is kept as the product with it, x -> x @ weight.T.

A product takes any type. It gives float32, unless the CPU multiplies in bfloat16: rounding to 16 bits between
operations that each convert back would only add calls and error.

Decoding is bound by reading the weights, and F.linear rearranges them on every call. These use torch's private
operators, whose packed forms exist on x86 only.
"""

import ctypes
import platform
from functools import cache
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import Code
from ..weight import Weight
from .bags import PIECE, Product, pack_int4, pack_int8

Products = tuple[Product, ...]  # There is one for each expert, or just one.


@cache
def native_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def prepare(weight: Weight, code: Code) -> Products:
    if code not in ("float", "int8"):
        raise ValueError(f"a CPU has no {code} weights")
    pack = pack_int8 if code == "int8" else _pack_float
    if platform.libc_ver()[0] == "glibc":  # It keeps the space of earlier full-size weights, 0.8 GB for a 1.7B model.
        ctypes.CDLL(None).malloc_trim(0)
    stack = weight.change(lambda each: each.view(-1, *each.shape[-2:]))
    if weight.format == "float":
        return tuple(map(pack, stack.codes))
    matrices = (stack.change(itemgetter(expert)) for expert in range(len(stack.codes)))
    return tuple(map(pack_int4 if weight.format == "int4" else _dequantizing, matrices))


def _dequantizing(weight: Weight) -> Product:
    """Keeps a checkpoint's codes, and dequantizes a piece at a time. That is slow, and only saves memory."""
    step = max(1, PIECE // weight.inputs)
    pieces = [weight.rows(slice(first, first + step)) for first in range(0, weight.outputs, step)]
    return lambda x: torch.cat([F.linear(x.float(), piece.dequantize()) for piece in pieces], 1)


def _pack_float(weight: Tensor) -> Product:
    """The result's type never depends on the weight's values, because tensor-parallel ranks add theirs together."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        if weight.dtype == torch.bfloat16 and native_bfloat16():
            return _onednn(weight)
        # Weights that were stored in 16 bits survive float16, apart from bits below 2 ** -24.
        if all((rows.half().float() - rows).abs().max() <= 2**-24 for rows in weight.split(256)):
            return _float16(weight)
        if weight.dtype == torch.float32:
            return _onednn(weight)
    return lambda x: F.linear(x.to(weight.dtype), weight).float()


def _onednn(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight)
    product = torch.ops.mkldnn._linear_pointwise.default
    dtype = weight.dtype
    return lambda x: product(x.to(dtype), packed, None, "none", [], "")


def _float16(weight: Tensor) -> Product:
    """Keeps half the bytes of float32, while the arithmetic stays in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def product(x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():  # Looking for overrides on `packed` takes 20 us of a 27 us call.
            return multiply(x.float(), packed)

    return product
