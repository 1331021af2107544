"""Weights in the forms that a CPU multiplies fastest. Each is kept as the product with it, x -> x @ weight.T.

A product takes any type. It gives float32, unless the CPU multiplies in bfloat16: rounding to 16 bits between
operations that each widen again would only add calls and error.

Decoding is bound by reading the weights, and F.linear rearranges them on every call. These use torch's private
operators, whose packed forms exist on x86 only.
"""

import ctypes
import platform
from collections.abc import Callable
from functools import cache
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import Code
from ..weight import Weight

Product = Callable[[Tensor], Tensor]
Products = tuple[Product, ...]  # one for each expert, or just the one
GROUP = 96  # outputs that share an int8 scale, for each input; as many sums as AVX2 has registers to spare
BAG_ROWS = 6  # beyond it, widening the weights once costs less than reading them for each row
PIECE = 2**19  # weights to widen at a time, so that they stay in the cache


@cache
def native_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def prepare(weight: Weight, code: Code) -> Products:
    if code not in ("float", "int8"):
        raise ValueError(f"a CPU has no {code} weights")
    pack = _pack_int8 if code == "int8" else _pack_float
    if platform.libc_ver()[0] == "glibc":  # it keeps the space of earlier full-size weights: 0.8 GB for a 1.7B model
        ctypes.CDLL(None).malloc_trim(0)
    stack = weight.change(lambda each: each.view(-1, *each.shape[-2:]))
    if weight.format == "float":
        return tuple(map(pack, stack.codes))
    return tuple(_widening(stack.change(itemgetter(expert))) for expert in range(len(stack.codes)))


def _widening(weight: Weight) -> Product:
    """A checkpoint's own codes, widened a piece at a time. That costs more than the product: it only saves memory."""
    step = max(1, PIECE // weight.inputs)
    pieces = [weight.rows(slice(first, first + step)) for first in range(0, weight.outputs, step)]
    return lambda x: torch.cat([F.linear(x.float(), piece.widen()) for piece in pieces], 1)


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
    packed, product = torch.ops.mkldnn._reorder_linear_weight(weight), torch.ops.mkldnn._linear_pointwise.default
    dtype = weight.dtype
    return lambda x: product(x.to(dtype), packed, None, "none", [], "")


def _float16(weight: Tensor) -> Product:
    """Half the bytes of float32, with the arithmetic still in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def product(x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():  # looking for overrides on `packed` takes 20 us of a 27 us call
            return multiply(x.float(), packed)

    return product


def _pack_int8(weight: Tensor) -> Product:
    """Activations stay in float32: a few huge channels would take the whole range of 8 bits.

    A product is a weighted sum of the transposed weight's rows, which is what an 8-bit embedding bag computes. That
    runs at the speed of memory, where torch's own int8 product is bound by arithmetic.
    """
    (outputs, inputs), ops = weight.shape, torch.ops.quantized
    groups, step = -(-outputs // GROUP), -(-PIECE // (GROUP * inputs))
    table = torch.empty(groups * inputs, GROUP + 8, dtype=torch.uint8)  # a row ends in its scale and offset
    pieces = table.split(step * inputs)
    for rows, piece in zip(weight.split(step * GROUP), pieces, strict=True):
        grouped = F.pad(rows.float(), (0, 0, 0, -len(rows) % GROUP)).view(-1, GROUP, inputs)
        piece.copy_(ops.embedding_bag_byte_prepack(grouped.mT.reshape(-1, GROUP).contiguous()))

    bag, unpack = ops.embedding_bag_byte_rowwise_offsets.default, ops.embedding_bag_byte_unpack.default

    def product(x: Tensor) -> Tensor:
        x, rows = x.float(), x.shape[0]
        if rows <= BAG_ROWS:
            indexes, starts, owners = _bags(rows, groups, inputs)
            y = bag(table, indexes, starts, False, 0, False, x.index_select(0, owners))
        else:
            y = x.new_empty(groups, rows, GROUP)
            for piece, out in zip(pieces, y.split(step), strict=True):
                torch.bmm(x.expand(len(out), -1, -1), unpack(piece).view(-1, inputs, GROUP), out=out)
            y = y.transpose(0, 1).contiguous()
        return y.as_strided((rows, outputs), (groups * GROUP, 1))

    return product


@cache
def _bags(rows: int, groups: int, inputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """The table rows to sum, where each sum starts, and the input row that weighs it."""
    indexes = torch.arange(groups * inputs, dtype=torch.int32).repeat(rows)
    return indexes, torch.arange(0, len(indexes), inputs, dtype=torch.int32), torch.arange(rows * groups) // groups
