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
from .finite import is_finite, not_finite

Shape = tuple[int, ...]  # [outputs, inputs], perhaps after the experts
FOR_ACTIVATIONS = r".*[._](input_scale|input_global_scale|input_zero_point|activation_scale|[qp](rob)?_scale)$"
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its int32
# GPTQ's first format stores each word of eight zero points less this. A zero point of 0 borrows from the next one in
# its word, so the offset must be added back to the whole word, and not to each of the eight.
GPTQ_ZEROS_OFFSET = 0x11111111
INT4_SPREAD = 4.2  # the standard deviation of random codes' values
FP4_SPREAD = 2.9
MXFP4_NAN = 255  # as a scale's exponent


def is_quantized(checkpoint: Safetensors, name: str) -> bool:
    if checkpoint.has(name):
        return checkpoint.dtype(name) not in ("BF16", "F16", "F32", "F64")
    return any(map(checkpoint.has, (f"{name}_packed", f"{name}_blocks", _beside(name, "qweight"))))


def read_quantized(
    checkpoint: Safetensors, quantization: Quantization, name: str, shape: Shape, *, transposed: bool = False
) -> Weight:
    """Reads the full matrix. The caller cuts out its rank's share."""
    matrix = _Matrix(checkpoint, quantization, name, shape)
    if transposed:
        if checkpoint.dtype(name) != "F8_E4M3" or not checkpoint.has(f"{name}_scale_inv"):
            raise SetupError(f"{name} is quantised and transposed, which is supported only for FP8 in blocks")
        return matrix.transposed_fp8_blocks()
    if checkpoint.has(_beside(name, "qweight")) and quantization.zeros:
        return matrix.awq() if quantization.zeros == "awq" else matrix.gptq()
    if checkpoint.has(f"{name}_blocks"):
        return matrix.mxfp4_blocks()
    stored = name if checkpoint.has(name) else f"{name}_packed"
    dtype = checkpoint.dtype(stored) if checkpoint.has(stored) else None
    match stored.removeprefix(name), dtype:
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
    """Makes a matrix that has the bytes of a real one, and values as widely spread as a plain random one's."""
    *rows, inputs = shape
    spread = inputs**-0.5
    group = scheme.group or inputs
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
        low_is_zero = codes & 15 == 0
        high_is_zero = codes < 16
        codes |= low_is_zero.byte() * 0x08 | high_is_zero.byte() * 0x80
        return Weight(codes, "int4", group, scales=(by_group * spread / INT4_SPREAD).bfloat16())
    if scheme.format == "nvfp4":
        ones = by_group.to(torch.float8_e4m3fn).view(torch.uint8)
        return Weight(codes, "nvfp4", group, scales=ones, row_scales=by_row * spread / FP4_SPREAD)
    exponent = round(127 + math.log2(spread / FP4_SPREAD))
    return Weight(codes, "mxfp4", group, scales=(by_group * exponent).to(torch.uint8))


class _Matrix:
    """Has a method to read each layout."""

    def __init__(self, checkpoint: Safetensors, quantization: Quantization, name: str, shape: Shape) -> None:
        self._checkpoint = checkpoint
        self._quantization = quantization
        self._name = name
        self._rows = shape[:-1]  # the experts, if it is a stack of them, and the outputs
        self._outputs, self._inputs = shape[-2:]

    def fp8(self) -> Weight:
        codes = self._read(self._name, *self._rows, self._inputs)
        name = self._name + ("_scale_inv" if self._checkpoint.has(f"{self._name}_scale_inv") else "_scale")
        scales = self._whole(name)  # Despite its name, scale_inv multiplies too.
        experts = self._rows[:-1]
        if not scales.is_floating_point():
            raise SetupError(f"{name} is of type {scales.dtype}, which is not supported")
        self._checkpoint.excuse_zeros(f"{self._name}_zero_point")
        if scales.shape[len(experts) :] in ((), (1,), (1, 1), (self._outputs,), (self._outputs, 1)):
            return Weight(codes, "fp8", row_scales=scales.float().view(*experts, -1).expand(self._rows))
        return self._fp8_in_blocks(codes, scales, name)

    def transposed_fp8_blocks(self) -> Weight:
        """Reads Qwen3-VL's experts, whose codes and scales are both stored with the inputs first."""
        codes = self._read(self._name, *self._rows[:-1], self._inputs, self._outputs)
        name = f"{self._name}_scale_inv"
        return self._fp8_in_blocks(codes.mT, self._whole(name).mT, name)

    def _fp8_in_blocks(self, codes: Tensor, scales: Tensor, name: str) -> Weight:
        scheme = self._scheme("fp8", name, scales.shape[-2:])
        by_row = scales.float().repeat_interleave(scheme.rows, -2)[..., : self._outputs, :]
        return Weight(codes, "fp8", scheme.group, scales=by_row)

    def nvfp4(self, codes: str, global_scale: Tensor) -> Weight:
        if not is_finite(global_scale):  # compressed-tensors stores its reciprocal, which may be zero.
            raise not_finite(f"the global scale of {self._name}")
        scales = self._read(f"{self._name}_scale", *self._rows, self._inputs // 16, dtype=torch.float8_e4m3fn)
        pairs = self._read(codes, *self._rows, self._inputs // 2)
        return Weight(pairs, "nvfp4", 16, scales=scales.view(torch.uint8), row_scales=global_scale.expand(self._rows))

    def mxfp4(self) -> Weight:
        scales = self._exponents(f"{self._name}_scale")
        pairs = self._read(f"{self._name}_packed", *self._rows, self._inputs // 2)
        return Weight(pairs, "mxfp4", 32, scales=scales)

    def mxfp4_blocks(self) -> Weight:
        """Reads gpt-oss's layout."""
        scales = self._exponents(f"{self._name}_scales")
        blocks = self._read(f"{self._name}_blocks", *scales.shape, 16, dtype=torch.uint8)
        return Weight(blocks.flatten(-2), "mxfp4", 32, scales=scales)

    def packed_int4(self) -> Weight:
        """Reads compressed-tensors' layout."""
        name = self._name
        pairs = self._words(f"{name}_packed", *self._rows, math.ceil(self._inputs / 8)).view(torch.uint8)
        scales = self._whole(f"{name}_scale")
        scheme = self._scheme("int4", f"{name}_scale", scales.shape[-2:])
        group = scheme.group or self._inputs
        may_be_symmetric = scheme._replace(must_have_zeros=False) in self._quantization.schemes
        if self._checkpoint.has(f"{name}_shape"):
            self._whole(f"{name}_shape")
        zeros = None
        if self._checkpoint.has(f"{name}_zero_point") or not may_be_symmetric:
            shape = *self._rows[:-1], math.ceil(self._outputs / 8), scales.shape[-1]
            by_group = _nibbles(self._words(f"{name}_zero_point", *shape).mT)
            zeros = by_group[..., : self._outputs].mT
        return Weight(pairs[..., : self._inputs // 2], "int4", group, scales=scales, zeros=zeros)

    def awq(self) -> Weight:
        def in_order(words: Tensor) -> Tensor:
            return _nibbles(words).unflatten(1, (-1, 8))[:, :, AWQ_NIBBLES].flatten(1).T

        codes = in_order(self._words(_beside(self._name, "qweight"), self._inputs, self._outputs // 8))
        scales, zero_words, group = self._scales_and_zeros()
        pairs = codes[:, ::2] | codes[:, 1::2] << 4
        return Weight(pairs, "int4", group, scales=scales, zeros=in_order(zero_words))

    def gptq(self) -> Weight:
        words = self._words(_beside(self._name, "qweight"), self._inputs // 8, self._outputs)
        pairs = words.T.contiguous().view(torch.uint8)
        scales, zero_words, group = self._scales_and_zeros()
        if self._checkpoint.has(order := _beside(self._name, "g_idx")):
            groups = self._read(order, self._inputs)
            if (groups != torch.arange(self._inputs, device=groups.device) // group).any():
                raise SetupError(f"{order} reorders the groups (desc_act), which is not supported")
        self._checkpoint.excuse_zeros(_beside(self._name, "bias"))  # AutoGPTQ gives every matrix one.
        if self._quantization.zeros == "gptq":
            zero_words = zero_words + GPTQ_ZEROS_OFFSET
        zeros = _nibbles(zero_words).T
        if self._quantization.zeros != "symmetric":
            return Weight(pairs, "int4", group, scales=scales, zeros=zeros)
        if zeros.min() != zeros.max():
            raise SetupError(f'{_beside(self._name, "qzeros")} is not symmetric, so config.json needs "sym": false')
        return Weight(pairs, "int4", group, scales=scales)

    def scalar(self, ending: str) -> Tensor:
        value = self._whole(self._name + ending)
        if value.numel() != 1:
            raise SetupError(f"{self._name}{ending} has {value.numel()} values, and only one is supported")
        return value.float().view(())

    def _scales_and_zeros(self) -> tuple[Tensor, Tensor, int]:
        """Returns AWQ's or GPTQ's scales, its zero points as they are packed, and the size of a group."""
        name = _beside(self._name, "scales")
        if len(shape := self._checkpoint.shape(name)) != 2:
            raise SetupError(f"{name} has shape {list(shape)}, and only [groups, outputs] is supported")
        scales = self._whole(name).T
        group = self._scheme("int4", name, scales.shape).group or self._inputs
        return scales, self._words(_beside(self._name, "qzeros"), scales.shape[1], self._outputs // 8), group

    def _exponents(self, name: str) -> Tensor:
        """Reads MXFP4's scales, which are powers of two."""
        exponents = self._read(name, *self._rows, self._inputs // 32, dtype=torch.uint8)
        if exponents.max() == MXFP4_NAN:
            raise not_finite(name)
        return exponents

    def _scheme(self, format: str, name: str, scales_shape: Shape) -> Scheme:
        """Returns the scheme in config.json that gives scales of this shape."""

        def group_of(scheme: Scheme) -> int:
            return min(scheme.group or self._inputs, self._inputs)

        def fits(scheme: Scheme) -> bool:
            shape = math.ceil(self._outputs / scheme.rows), math.ceil(self._inputs / group_of(scheme))
            return scheme.format == format and scales_shape == shape

        fitting = [scheme for scheme in self._quantization.schemes if fits(scheme)]
        if len({group_of(scheme) for scheme in fitting}) != 1:
            shape = list(scales_shape)
            raise SetupError(f"{name} has shape {shape}, which config.json does not explain as {format} scales")
        return fitting[0]

    def _read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._checkpoint.read(name, shape, ())
        if dtype not in (None, tensor.dtype):
            raise SetupError(f"{name} is of type {tensor.dtype}, and only {dtype} is supported")
        return tensor

    def _words(self, name: str, *shape: int) -> Tensor:
        """Reads int32 words, which hold eight 4-bit values each."""
        return self._read(name, *shape, dtype=torch.int32)

    def _whole(self, name: str) -> Tensor:
        return self._read(name, *self._checkpoint.shape(name))


def _beside(name: str, other: str) -> str:
    return f"{name.removesuffix('.weight')}.{other}"


def _nibbles(words: Tensor) -> Tensor:
    """Splits [..., n] of int32 into [..., 8 * n] of uint8, the low bits first."""
    flat = words.clone(memory_format=torch.contiguous_format).flatten()
    pairs = flat.view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
