"""Multiplies by integer weights. Activations stay in float32, since a few huge channels would take all of 8 bits.

A product is a weighted sum of the transposed weight's rows, which is what a quantised embedding bag computes. That runs
at the speed of memory, where torch's own integer products are bound by arithmetic, or need bfloat16. A bag's table has
a row for each *band* of outputs and each input, which ends in its scale and offset.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weight import Weight

Product = Callable[[Tensor], Tensor]
INT8_BAND = 96  # So many outputs share a scale for each input. AVX2 has registers to spare for as many sums.
INT4_BAND = 128
BAG_ROWS = 6  # With more rows, dequantizing the weights once costs less than reading them for each row.
PIECE = 2**19  # So many weights are dequantized at a time, so that they stay in the cache.

_ops = torch.ops.quantized


def pack_int8(weight: Tensor) -> Product:
    outputs, inputs = weight.shape
    bands = -(-outputs // INT8_BAND)
    step = -(-PIECE // (INT8_BAND * inputs))
    table = torch.empty(bands * inputs, INT8_BAND + 8, dtype=torch.uint8)
    pieces = table.split(step * inputs)
    for rows, piece in zip(weight.split(step * INT8_BAND), pieces, strict=True):
        piece.copy_(_ops.embedding_bag_byte_prepack(_in_bands(rows.float(), INT8_BAND).flatten(0, 1)))
    bag = _ops.embedding_bag_byte_rowwise_offsets.default
    unpack = _ops.embedding_bag_byte_unpack.default

    def product(x: Tensor) -> Tensor:
        x = x.float()
        rows = x.shape[0]
        if rows <= BAG_ROWS:
            indexes, starts, owners = _bags(rows, bands, inputs, inputs)
            y = bag(table, indexes, starts, False, 0, False, x.index_select(0, owners))
        else:
            y = _by_dequantizing(x, lambda index: unpack(pieces[index]), bands=bands, band=INT8_BAND, step=step)
        return y.as_strided((rows, outputs), (bands * INT8_BAND, 1))

    return product


def pack_int4(weight: Weight) -> Product:
    """Packs each code less 8. A bag sums one group of inputs, and the group's scale and zero are applied after."""
    assert weight.scales is not None
    outputs = weight.outputs
    group = weight.group
    groups = weight.scales.shape[1]
    inputs = group * groups
    short = inputs - weight.inputs
    bands = -(-outputs // INT4_BAND)
    step = -(-PIECE // (INT4_BAND * inputs))
    table = torch.empty(bands * inputs, INT4_BAND // 2 + 4, dtype=torch.uint8)
    table[:, -4:] = torch.tensor([1, -8], dtype=torch.float16).view(torch.uint8)
    pieces = table.split(step * inputs)
    for pairs, piece in zip(weight.codes.split(step * INT4_BAND), pieces, strict=True):
        codes = F.pad(torch.stack([pairs & 15, pairs >> 4], 2).flatten(1), (0, short))
        codes = _in_bands(codes, INT4_BAND).flatten(0, 1)
        piece[:, :-4] = codes[:, ::2] | codes[:, 1::2] << 4
    scales = _in_bands(weight.scales, INT4_BAND)
    row_scales = weight.row_scales
    zeros = None if weight.zeros is None else _in_bands(weight.zeros.char() - 8, INT4_BAND)
    bag = _ops.embedding_bag_4bit_rowwise_offsets.default
    unpack = _ops.embedding_bag_4bit_unpack.default

    def dequantize(index: int) -> Tensor:
        values = unpack(pieces[index]).view(-1, groups, group, INT4_BAND)
        own = slice(index * step, (index + 1) * step)
        if zeros is not None:
            values -= zeros[own, :, None]
        return values.mul_(scales[own, :, None].float())

    def product(x: Tensor) -> Tensor:
        x = F.pad(x.float(), (0, short))
        rows = x.shape[0]
        if rows <= BAG_ROWS:
            indexes, starts, owners = _bags(rows, bands, inputs, group)
            sums = bag(table, indexes, starts, False, 0, False, x.index_select(0, owners)).view(rows, *scales.shape)
            if zeros is not None:
                sums -= zeros * x.view(rows, 1, groups, group).sum(3, keepdim=True)
            y = sums.mul_(scales).sum(2)
        else:
            y = _by_dequantizing(x, dequantize, bands=bands, band=INT4_BAND, step=step)
        y = y.view(rows, -1)[:, :outputs]
        return y if row_scales is None else y * row_scales

    return product


def _in_bands(rows: Tensor, band: int) -> Tensor:
    """Rearranges [outputs, n] as [bands, n, output of the band]."""
    return F.pad(rows, (0, 0, 0, -len(rows) % band)).view(-1, band, rows.shape[1]).mT.contiguous()


def _by_dequantizing(x: Tensor, dequantize: Callable[[int], Tensor], *, bands: int, band: int, step: int) -> Tensor:
    """Multiplies a piece of `step` bands at a time. `dequantize` gives the values of the nth piece of the table."""
    y = x.new_empty(bands, len(x), band)
    for index, out in enumerate(y.split(step)):
        torch.bmm(x.expand(len(out), -1, -1), dequantize(index).view(-1, x.shape[1], band), out=out)
    return y.transpose(0, 1).contiguous()


@cache
def _bags(rows: int, bands: int, inputs: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the table rows to sum, where each sum of that length starts, and the row of x that weighs each band."""
    if rows < BAG_ROWS:  # These are views, since a copy for each count would come to more than the weight.
        indexes, starts, owners = (
            each[: len(each) // BAG_ROWS * rows] for each in _bags(BAG_ROWS, bands, inputs, length)
        )
        return indexes, starts, owners
    indexes = torch.arange(bands * inputs, dtype=torch.int32).repeat(rows)
    starts = torch.arange(0, len(indexes), length, dtype=torch.int32)
    owners = torch.arange(rows * bands) // bands
    return indexes, starts, owners
