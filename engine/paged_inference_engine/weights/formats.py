"""Translates each published layout of a quantised matrix into a `Weight`. Its own tensors show which layout it has.

`name` is what the plain weight would be called, such as `mlp.up_proj.weight`. Most layouts add an ending to that.
"""

import math

import torch
from torch import Tensor

from ..api import SetupError
from ..files.quantization import MXFP4, Quantization, Scheme
from ..ops.weight import Weight
from .checkpoint import ALL, RandomWeights, Safetensors

Shape = tuple[int, ...]  # [outputs, inputs], perhaps after the experts
FOR_ACTIVATIONS = r".*[._](input_scale|input_global_scale|input_zero_point|activation_scale|[qp](rob)?_scale)$"
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its int32


def is_quantized(checkpoint: Safetensors, name: str) -> bool:
    if checkpoint.has(name):
        return checkpoint.dtype(name) not in ("BF16", "F16", "F32", "F64")
    return any(map(checkpoint.has, (f"{name}_packed", f"{name}_blocks", _beside(name, "qweight"))))


def read_quantized(checkpoint: Safetensors, quantization: Quantization, name: str, shape: Shape) -> Weight:
    """Whole."""
    matrix = _Matrix(checkpoint, quantization, name, shape)
    if checkpoint.has(_beside(name, "qweight")) and quantization.zeros:
        return matrix.awq() if quantization.zeros == "awq" else matrix.gptq()
    if checkpoint.has(f"{name}_blocks"):
        return matrix.mxfp4_blocks()
    stored = name if checkpoint.has(name) else f"{name}_packed"
    match stored.removeprefix(name), checkpoint.dtype(stored) if checkpoint.has(stored) else None:
        case "", "F8_E4M3":
            return matrix.fp8()
        case "", "U8" if checkpoint.has(f"{name}_scale_2"):
            return matrix.nvfp4(stored, matrix.scalar("_scale_2"))
        case "_packed", "U8" if checkpoint.has(f"{name}_global_scale") or MXFP4 not in quantization.schemes:
            return matrix.nvfp4(stored, 1 / matrix.scalar("_global_scale"))
        case "_packed", "U8":
            return matrix.mxfp4()
        case "_packed", "I32":
            return matrix.packed_int4()
    raise SetupError(f"{name} is stored in a layout that is not supported, or that config.json does not describe")


def random_quantized(checkpoint: RandomWeights, scheme: Scheme, name: str, shape: Shape) -> Weight:
    """With the bytes of a real one, and values as widely spread as a plain random one's."""
    *rows, inputs = shape
    spread, group = inputs**-0.5, scheme.group or inputs
    by_row = torch.ones(rows, device=checkpoint.device)
    by_group = by_row[..., None].expand(*rows, math.ceil(inputs / group))
    if scheme.format == "fp8":
        codes = (checkpoint.read(name, shape, (ALL,)) / spread).to(torch.float8_e4m3fn)
        if scheme.group:
            return Weight(codes, "fp8", group, scales=by_group * spread)
        return Weight(codes, "fp8", row_scales=by_row * spread)
    codes = checkpoint.bytes(name, (*rows, inputs // 2))
    if scheme.format == "int4":
        # Code 0 has no opposite. With it the mean would be off zero, and one direction would swamp the rest.
        codes |= (codes & 15 == 0).byte() * 8 | (codes < 16).byte() * 128
        return Weight(codes, "int4", group, scales=(by_group * spread / 4.2).bfloat16())
    if scheme.format == "nvfp4":
        ones = by_group.to(torch.float8_e4m3fn).view(torch.uint8)
        return Weight(codes, "nvfp4", group, scales=ones, row_scales=by_row * spread / 2.9)
    return Weight(codes, "mxfp4", group, scales=(by_group * round(127 + math.log2(spread / 2.9))).to(torch.uint8))


class _Matrix:
    def __init__(self, checkpoint: Safetensors, quantization: Quantization, name: str, shape: Shape) -> None:
        self._checkpoint, self._quantization, self._name = checkpoint, quantization, name
        self._rows, self._outputs, self._inputs = shape[:-1], shape[-2], shape[-1]

    def fp8(self) -> Weight:
        codes = self._read(self._name, *self._rows, self._inputs)
        name = self._name + ("_scale_inv" if self._checkpoint.has(f"{self._name}_scale_inv") else "_scale")
        scales, experts = self._whole(name), self._rows[:-1]  # despite its name, the first multiplies too
        if not scales.is_floating_point():
            raise SetupError(f"{name} is of type {scales.dtype}, which is not supported")
        self._checkpoint.excuse_zeros(f"{self._name}_zero_point")
        if scales.shape[len(experts) :] in ((), (1,), (1, 1), (self._outputs,), (self._outputs, 1)):
            return Weight(codes, "fp8", row_scales=scales.float().view(*experts, -1).expand(self._rows))
        scheme = self._scheme("fp8", name, scales.shape[-2:])
        by_row = scales.float().repeat_interleave(scheme.rows, -2)[..., : self._outputs, :]
        return Weight(codes, "fp8", scheme.group, scales=by_row)

    def nvfp4(self, codes: str, whole_scale: Tensor) -> Weight:
        scales = self._read(f"{self._name}_scale", *self._rows, self._inputs // 16, dtype=torch.float8_e4m3fn)
        pairs = self._read(codes, *self._rows, self._inputs // 2)
        return Weight(pairs, "nvfp4", 16, scales=scales.view(torch.uint8), row_scales=whole_scale.expand(self._rows))

    def mxfp4(self) -> Weight:
        scales = self._read(f"{self._name}_scale", *self._rows, self._inputs // 32, dtype=torch.uint8)
        return Weight(self._read(f"{self._name}_packed", *self._rows, self._inputs // 2), "mxfp4", 32, scales=scales)

    def mxfp4_blocks(self) -> Weight:
        """gpt-oss's."""
        scales = self._read(f"{self._name}_scales", *self._rows, self._inputs // 32, dtype=torch.uint8)
        blocks = self._read(f"{self._name}_blocks", *scales.shape, 16, dtype=torch.uint8)
        return Weight(blocks.flatten(-2), "mxfp4", 32, scales=scales)

    def packed_int4(self) -> Weight:
        """compressed-tensors'."""
        name, zeros = self._name, None
        pairs = self._words(f"{name}_packed", *self._rows, math.ceil(self._inputs / 8)).view(torch.uint8)
        scales = self._whole(f"{name}_scale")
        scheme = self._scheme("int4", f"{name}_scale", scales.shape[-2:])
        group = scheme.group or self._inputs
        may_be_symmetric = scheme._replace(must_have_zeros=False) in self._quantization.schemes
        if self._checkpoint.has(f"{name}_shape"):
            self._whole(f"{name}_shape")
        if self._checkpoint.has(f"{name}_zero_point") or not may_be_symmetric:
            shape = *self._rows[:-1], math.ceil(self._outputs / 8), scales.shape[-1]
            zeros = _nibbles(self._words(f"{name}_zero_point", *shape).mT)[..., : self._outputs].mT
        return Weight(pairs[..., : self._inputs // 2], "int4", group, scales=scales, zeros=zeros)

    def awq(self) -> Weight:
        def in_order(words: Tensor) -> Tensor:
            return _nibbles(words).unflatten(1, (-1, 8))[:, :, AWQ_NIBBLES].flatten(1).T

        codes = in_order(self._words(_beside(self._name, "qweight"), self._inputs, self._outputs // 8))
        scales, zeros, group = self._scales_and_zeros()
        return Weight(codes[:, ::2] | codes[:, 1::2] << 4, "int4", group, scales=scales, zeros=in_order(zeros))

    def gptq(self) -> Weight:
        words = self._words(_beside(self._name, "qweight"), self._inputs // 8, self._outputs)
        (scales, zero_words, group), kind = self._scales_and_zeros(), self._quantization.zeros
        if self._checkpoint.has(order := _beside(self._name, "g_idx")):
            groups = self._read(order, self._inputs)
            if (groups != torch.arange(self._inputs, device=groups.device) // group).any():
                raise SetupError(f"{order} reorders the groups (desc_act), which is not supported")
        self._checkpoint.excuse_zeros(_beside(self._name, "bias"))  # AutoGPTQ gives every matrix one
        pairs, zeros = words.T.contiguous().view(torch.uint8), _nibbles(zero_words).T
        if kind != "symmetric":
            return Weight(pairs, "int4", group, scales=scales, zeros=zeros + (1 if kind == "gptq" else 0))
        if zeros.min() != zeros.max():
            raise SetupError(f'{_beside(self._name, "qzeros")} is not symmetric, so config.json needs "sym": false')
        return Weight(pairs, "int4", group, scales=scales)

    def scalar(self, ending: str) -> Tensor:
        value = self._whole(self._name + ending)
        if value.numel() != 1:
            raise SetupError(f"{self._name}{ending} has {value.numel()} values, and only one is supported")
        return value.float().view(())

    def _scales_and_zeros(self) -> tuple[Tensor, Tensor, int]:
        """AWQ's and GPTQ's, and their group. The zeros are still as stored."""
        name = _beside(self._name, "scales")
        if len(shape := self._checkpoint.shape(name)) != 2:
            raise SetupError(f"{name} has shape {list(shape)}, and only [groups, outputs] is supported")
        scales = self._whole(name).T
        group = self._scheme("int4", name, scales.shape).group or self._inputs
        return scales, self._words(_beside(self._name, "qzeros"), scales.shape[1], self._outputs // 8), group

    def _scheme(self, format: str, name: str, scales: Shape) -> Scheme:
        """The one in config.json that gives scales of this shape."""
        fitting = [
            each
            for each in self._quantization.schemes
            if each.format == format
            and scales == (math.ceil(self._outputs / each.rows), math.ceil(self._inputs / (each.group or self._inputs)))
        ]
        if len({min(each.group or self._inputs, self._inputs) for each in fitting}) != 1:
            raise SetupError(f"{name} has shape {list(scales)}, which config.json does not explain as {format} scales")
        return fitting[0]

    def _read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._checkpoint.read(name, shape, ())
        if dtype not in (None, tensor.dtype):
            raise SetupError(f"{name} is of type {tensor.dtype}, and only {dtype} is supported")
        return tensor

    def _words(self, name: str, *shape: int) -> Tensor:
        """Of eight nibbles each."""
        return self._read(name, *shape, dtype=torch.int32)

    def _whole(self, name: str) -> Tensor:
        return self._read(name, *self._checkpoint.shape(name))


def _beside(name: str, other: str) -> str:
    return f"{name.removesuffix('.weight')}.{other}"


def _nibbles(words: Tensor) -> Tensor:
    """[..., n] of int32 gives [..., 8 * n] of uint8, the low bits first."""
    pairs = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
