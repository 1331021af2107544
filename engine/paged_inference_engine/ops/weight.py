"""Defines the one form in which every set of operations is given a matrix, whatever a checkpoint's layout was."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import torch
from torch import Tensor

Format = Literal["float", "fp8", "int4", "nvfp4", "mxfp4"]
LARGEST_GROUP = 128
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # and bit 3 is the sign


@dataclass(frozen=True, slots=True)
class Weight:
    """A value is (code - zero) * scale * row scale. A stack of experts' matrices has one more dimension, in front."""

    codes: Tensor  # [outputs, inputs]. In 4 bits, uint8 with two inputs each, the first in the low bits
    format: Format = "float"
    group: int = 0  # inputs that share a scale and a zero: a power of two. The last group may be short
    scales: Tensor | None = None  # [outputs, groups]. uint8 for FP4: e4m3 bits in NVFP4, and an exponent in MXFP4
    zeros: Tensor | None = None  # uint8, like the scales. int4 without them has 8
    row_scales: Tensor | None = None  # float32 [outputs]

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def inputs(self) -> int:
        return self.codes.shape[-1] * self.inputs_per_code

    @property
    def inputs_per_code(self) -> int:
        return 1 if self.format in ("float", "fp8") else 2

    @property
    def form(self) -> tuple[object, ...]:
        """Describes how the matrix is stored. Weights of one form can be joined."""
        return self.format, self.group, *(None if each is None else each.dtype for each in self._by_row())

    def change(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies `function` to each tensor. All are given as [..., outputs, columns]."""
        return self._with([None if each is None else function(each) for each in self._by_row()])

    def rows(self, outputs: slice | Tensor) -> Self:
        return self.change(lambda each: each[..., outputs, :])

    def columns(self, inputs: slice) -> Self:
        """Returns those inputs of the matrix. A slice that starts inside a group gets smaller groups."""
        start, stop, _ = inputs.indices(self.inputs)
        codes = self.codes[..., start // self.inputs_per_code : stop // self.inputs_per_code]
        if self.scales is None:
            return replace(self, codes=codes)
        group = math.gcd(self.group, start, LARGEST_GROUP)
        old_groups = torch.arange(start, stop, group, device=codes.device) // self.group
        zeros = None if self.zeros is None else self.zeros[..., old_groups]
        return replace(self, codes=codes, group=group, scales=self.scales[..., old_groups], zeros=zeros)

    def times(self, factors: Tensor) -> Self:
        """Multiplies the matrix by one factor for each output."""
        if self.format == "float":
            return replace(self, codes=(self.codes * factors[:, None]).to(self.codes.dtype))
        return replace(self, row_scales=factors.float() * (1 if self.row_scales is None else self.row_scales))

    def dequantize(self) -> Tensor:
        """Returns the matrix's values, which are in float32 unless the matrix is not quantised."""
        if self.format == "float":
            return self.codes
        values = _from_e4m3(self.codes) if self.format == "fp8" else _look_up(self.codes, self.format)
        if self.scales is not None:
            if short := -self.inputs % self.group:
                values = torch.nn.functional.pad(values, (0, short))
            grouped = values.unflatten(-1, (-1, self.group))
            if self.format == "int4":
                grouped -= 8 if self.zeros is None else self.zeros[..., None].float()
            grouped *= self._group_scales(self.scales)[..., None]
            values = values[..., : self.inputs]
        return values if self.row_scales is None else values.mul_(self.row_scales[..., None])

    @classmethod
    def joined(cls, weights: Sequence[Self], join: Callable[[list[Tensor]], Tensor]) -> Self:
        """Makes one matrix of several. `join` is given the list of each kind of tensor, shaped as for `change`."""
        kinds = zip(*(weight._by_row() for weight in weights), strict=True)
        return weights[0]._with([None if kind[0] is None else join(list(kind)) for kind in kinds])

    def _group_scales(self, scales: Tensor) -> Tensor:
        if self.format == "nvfp4":
            return _from_e4m3(scales)
        return (scales.float() - 127).exp2() if self.format == "mxfp4" else scales.float()

    def _by_row(self) -> list[Tensor | None]:
        return [self.codes, self.scales, self.zeros, None if self.row_scales is None else self.row_scales[..., None]]

    def _with(self, by_row: list[Tensor | None]) -> Self:
        codes, scales, zeros, row_scales = by_row
        assert codes is not None
        row_scales = None if row_scales is None else row_scales[..., 0]
        return replace(self, codes=codes, scales=scales, zeros=zeros, row_scales=row_scales)


def _from_e4m3(codes: Tensor) -> Tensor:
    """Converts FP8 codes to float32 by moving their bits. On a CPU, torch's own cast is 6 times slower."""
    bits = codes.view(torch.int8).short().mul_(2**7)  # The sign is now in the top two bits.
    bits.bitwise_and_(~(2**14))
    return bits.view(torch.float16).float().mul_(256)  # The two exponents' biases differ by 8.


def _look_up(codes: Tensor, format: Format) -> Tensor:
    values = _byte_table(format, codes.device).index_select(0, codes.flatten().int())
    return values.view(torch.float32).view(*codes.shape[:-1], -1)


@cache
def _byte_table(format: Format, device: torch.device) -> Tensor:
    """Tabulates the two float32 values of each byte as one int64, since a CPU looks single values up far faster."""
    byte = torch.arange(256)
    fp4_values = [*FP4_VALUES, *(-each for each in FP4_VALUES)]
    values = torch.tensor(range(16) if format == "int4" else fp4_values).float()
    pairs = torch.stack([values[byte % 16], values[byte // 16]], 1)
    return pairs.view(torch.int64)[:, 0].to(device)
