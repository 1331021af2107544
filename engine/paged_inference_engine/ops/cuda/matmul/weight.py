"""This is a weight as the kernels read it. They dequantize a quantized one tile by tile, in registers.

Four-bit codes lie in int32 words, four to a *block* of 32 inputs. Input 8j + 2t + h of a block is in word t, at bit
16h + 4j. So a shift and a mask give two neighbours as 16-bit floats, in the very thread whose tensor core wants them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...records import Code
from ...weight import Weight
from ..launch import architecture, constant

FP8_MAX = 448.0
BLOCK_BYTES = 16
REORDERED_ROWS = 2**14  # so many are reordered at a time, which bounds the memory that it takes


class Matrix(NamedTuple):
    """Holds a `Weight` that is ready to multiply by. To a kernel, a stack of experts is one tall matrix."""

    codes: Tensor
    scales: Tensor | None  # a row is padded to whole words, since Triton prefetches nothing narrower
    zeros: Tensor | None  # these are padded in the same way
    row_scales: Tensor | None
    block_scales: Tensor | None  # FP8 in whole blocks of 128 by 128 has one scale here for each block
    FORMAT: tl.constexpr
    GROUP: tl.constexpr

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def inputs(self) -> int:
        """A row of four-bit codes is padded, and this counts its padding too."""
        return self.codes.shape[-1] * (8 if self.has_four_bits else 1)

    @property
    def inputs_in_lane(self) -> int:
        """This many inputs have their codes in 16 bytes."""
        return 32 if self.has_four_bits else 16 // self.codes.itemsize

    @property
    def has_four_bits(self) -> bool:
        return self.codes.dtype == torch.int32

    @property
    def is_fp8_in_blocks(self) -> bool:
        return self.FORMAT.value == "fp8" and self.scales is not None

    def suits_gemv(self, dtype: torch.dtype) -> bool:
        """Says whether the GEMV can multiply this weight by one row of that type, as it nearly always can.

        It reads rows in whole words, and needs one scale to serve a whole lane, or half a lane of FP4. With four-bit
        codes it rounds the inputs to 16 bits, which is too coarse for float32.
        """
        if self.codes.shape[-1] * self.codes.itemsize % 4 or (self.has_four_bits and dtype == torch.float32):
            return False
        return self.scales is None or self.GROUP.value >= (32 if self.FORMAT == "int4" else 16)

    @property
    def form(self) -> str:
        """Names all that a product's speed depends on, but for the weight's shape."""
        tables = {"scales": self.scales, "zeros": self.zeros, "blocks": self.block_scales}
        present = [f"{name}={table.dtype}" for name, table in tables.items() if table is not None]
        return " ".join([self.FORMAT.value, str(self.codes.dtype), f"group={self.GROUP.value}", *present])

    def multiplies_in_fp8(self, dtype: torch.dtype) -> bool:
        """Says whether tensor cores take activations of that type in FP8 too, with a scale for each row.

        They never do for float16, where torch's FP8 product can write bfloat16 bits.
        """
        fits = self.GROUP.value in (0, 128) and self.codes.shape[-1] % 16 == 0
        return self.codes.dtype == torch.float8_e4m3fn and dtype == torch.bfloat16 and fits


def prepare(weight: Weight, code: Code) -> Matrix:
    if code not in ("float", "fp8"):
        raise ValueError(f"the kernels have no {code} weights")
    if code == "fp8" and weight.format == "float":
        scales = weight.codes.abs().amax(-1).float().clamp(min=1e-10) / FP8_MAX
        weight = Weight((weight.codes / scales[..., None]).to(torch.float8_e4m3fn), "fp8", row_scales=scales)
    codes = _in_words(weight.codes) if weight.inputs_per_code == 2 else weight.codes
    if weight.format == "fp8" and 0 < architecture() < 89:  # Triton has no such type there
        codes = codes.view(torch.uint8)
    return Matrix(
        codes=codes,
        scales=None if weight.scales is None else _padded(weight.scales, 4),
        zeros=None if weight.zeros is None else _padded(weight.zeros, 4),
        row_scales=weight.row_scales,
        block_scales=_block_scales(weight),
        FORMAT=constant(weight.format),
        GROUP=constant(weight.group),
    )


def _block_scales(weight: Weight) -> Tensor | None:
    scales = weight.scales
    in_blocks = weight.format == "fp8" and weight.group == 128
    if scales is None or not in_blocks or weight.outputs % 128 or weight.inputs % 128:
        return None
    by_block = scales.reshape(-1, 128, scales.shape[-1])
    uniform = weight.row_scales is None and bool((by_block == by_block[:, :1]).all())
    return by_block[:, 0].float().contiguous() if uniform else None


def _in_words(pairs: Tensor) -> Tensor:
    padded = _padded(pairs, BLOCK_BYTES)
    for rows in padded.view(-1, padded.shape[-1]).split(REORDERED_ROWS):
        even, odd = rows.view(-1, 2, 2, 4).unbind(2)  # by j. Each is [block, j // 2, t], and a byte holds both h
        by_h = torch.stack([(even & 15) | (odd << 4), (even >> 4) | (odd & 240)], 1)
        rows.view(-1, 4, 2, 2).copy_(by_h.permute(0, 3, 1, 2))
    return padded.view(torch.int32)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    """Returns a copy whose rows take a multiple of so many bytes."""
    return F.pad(rows, (0, -rows.shape[-1] % (multiple // rows.itemsize))).contiguous()


@triton.jit
def codes_in_row(weight, inputs):
    """Returns how many elements of `weight.codes` hold so many inputs."""
    if weight.codes.dtype.element_ty.is_int32():
        return (inputs + 31) // 32 * 4
    else:
        return inputs


@triton.jit
def groups_in_row(table, GROUP: tl.constexpr, inputs):
    """Returns the length of a row of scales or of zeros, which is padded to whole words."""
    IN_WORD: tl.constexpr = 32 // table.dtype.element_ty.primitive_bitwidth
    return (inputs + GROUP * IN_WORD - 1) // (GROUP * IN_WORD) * IN_WORD


@triton.jit
def load_tile(starts, done, length, DEPTH: tl.constexpr):
    """Loads DEPTH elements of each of the [n, 1] rows that `starts` points at, after the first `done`."""
    at = tl.arange(0, DEPTH)[None, :]
    return tl.load(starts + at + done, done + at < length, 0.0)


@triton.jit
def load_codes(weight, rows, done, inputs, DEPTH: tl.constexpr):
    """Loads the codes of DEPTH inputs for [n, 1] rows of a `Matrix`, after the first `done`."""
    length = codes_in_row(weight, inputs)
    if weight.codes.dtype.element_ty.is_int32():
        return load_tile(weight.codes + rows * length, done // DEPTH * (DEPTH // 8), length, DEPTH // 8)
    else:
        return load_tile(weight.codes + rows * length, done, length, DEPTH)


@triton.constexpr_function
def shrinkage(format: str, dtype: tl.dtype) -> float:
    """Returns how many times too small the values of `load_weights` are. A product's sums are multiplied by it.

    A four-bit code that is put in a bfloat16's low bits is about 2**-128 of its value. A scale cannot grow by so much
    without overflow, but it can by 2**100, and leaving the rest for later saves a multiplication for each code.
    """
    if not dtype.is_bf16():
        return 1.0
    return {"int4": 2.0**29, "mxfp4": 2.0**26, "nvfp4": 2.0**26}.get(format, 1.0)


@triton.jit
def load_weights(weight, rows, done, inputs, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """Dequantizes the codes that `load_codes` gives, but for their row scales and their `shrinkage`.

    Only loads and constants go into the values. With a range or a scalar too, Triton would compute them in another
    layout than the product's, and convert through shared memory.
    """
    codes = load_codes(weight, rows, done, inputs, DEPTH)
    if weight.scales is None:
        values = as_floats(codes)
    else:
        scales = load_scales(weight, rows, done, inputs, DEPTH)
        if weight.FORMAT == "int4":
            zeros = None
            if weight.zeros is not None:
                zeros = _load_groups(weight.zeros, weight.GROUP, rows, done, inputs, DEPTH).to(tl.float32)
            values = _dequantize_int4(codes, scales, zeros, weight.GROUP, DTYPE)
        elif weight.FORMAT == "fp8":
            values = _grouped(as_floats(codes).to(tl.float32), weight.GROUP) * scales
        elif DTYPE.is_bf16():
            values = _multiply_add(_grouped(_tiny_fp4(codes, DTYPE), weight.GROUP), scales * 2.0**100, scales * 0)
        else:
            values = _grouped(_tiny_fp4(codes, DTYPE) * 2.0**126, weight.GROUP) * scales
    return values.to(DTYPE).reshape(rows.shape[0], DEPTH)


@triton.jit
def _dequantize_int4(words, scales, zeros, GROUP: tl.constexpr, DTYPE: tl.constexpr):
    """A float with no other bit set is in proportion to its low bits, so a mask turns a code into a tiny float."""
    TO_QUARTERS: tl.constexpr = 2.0**15 if DTYPE.is_fp16() else 2.0**127
    if DTYPE.is_fp16():
        pairs = [each & 0x07800780 for each in (words << 7, words << 3, words >> 1, words >> 5)]
        tiny = _grouped(_in_order(pairs).to(tl.float16, bitcast=True), GROUP)
    else:
        pairs = [each & 0x00F000F0 for each in (words << 4, words, words >> 4, words >> 8)]
        tiny = _grouped(_from_bfloat16(_in_order(pairs), DTYPE), GROUP)
    scales /= shrinkage("int4", DTYPE)
    if DTYPE.is_bf16() and zeros is None:  # eight times a scale is exact, so one multiply-add does it all
        return _multiply_add(tiny, scales * 4 * TO_QUARTERS, scales * -8)
    else:
        zero_quarters = 2.0 if zeros is None else (zeros / 4).to(DTYPE)
        return (tiny * TO_QUARTERS - zero_quarters) * (scales * 4).to(DTYPE)


@triton.jit
def _multiply_add(values, factors, addends):
    """Works on bfloat16 values in pairs. Left to itself, the compiler swaps each pair's halves before and after."""
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [values, factors.to(tl.bfloat16), addends.to(tl.bfloat16)],
        dtype=tl.bfloat16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def as_floats(codes):
    return _from_e4m3(codes) if codes.dtype.is_uint8() else codes


@triton.jit
def load_scales(weight, rows, done, inputs, DEPTH: tl.constexpr):
    """Returns the scales of a tile's groups, as float32 [n, groups, 1]."""
    return as_scales(_load_groups(weight.scales, weight.GROUP, rows, done, inputs, DEPTH), weight)


@triton.jit
def as_scales(stored, weight):
    if weight.FORMAT == "nvfp4":
        return _from_e4m3(stored).to(tl.float32)
    elif weight.FORMAT == "mxfp4":
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def _grouped(values, GROUP: tl.constexpr):
    GROUPS: tl.constexpr = (values.shape[1] + GROUP - 1) // GROUP
    return values.reshape(values.shape[0], GROUPS, values.shape[1] // GROUPS)


@triton.jit
def _load_groups(table, GROUP: tl.constexpr, rows, done, inputs, DEPTH: tl.constexpr):
    """Returns a tile's scales or zeros as [n, groups, 1]. They are read in whole words."""
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    IN_WORD: tl.constexpr = 32 // BITS
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    words = groups_in_row(table, GROUP, inputs) // IN_WORD
    starts = table.to(tl.pointer_type(tl.uint32)) + rows * words
    first = done // GROUP
    if GROUPS >= IN_WORD:
        bits = load_tile(starts, first // IN_WORD, words, GROUPS // IN_WORD)
    else:  # one of these loads takes place
        bits = tl.zeros(rows.shape, tl.uint32)
        for place in tl.static_range(0, IN_WORD, GROUPS):
            bits |= tl.load(starts + first // IN_WORD, (first % IN_WORD == place) & (done < inputs), 0) >> place * BITS
    if IN_WORD == 4 and GROUPS >= 4:
        bits = tl.join(bits, bits >> 16)
    if IN_WORD >= 2 and GROUPS >= 2:
        bits = tl.join(bits, bits >> BITS)
    bits = bits.to(tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32)
    return bits.to(table.dtype.element_ty, bitcast=True).reshape(rows.shape[0], GROUPS, 1)


@triton.jit
def _tiny_fp4(words, DTYPE: tl.constexpr):
    """Returns each code's value over 2**126.

    A multiplication makes two copies of a code: one has its sign in a bfloat16's place, and the other its other bits.
    """
    low = words.to(tl.uint32)
    high = low >> 8
    copies = (low & 0xF000F) * 0x1040, (low & 0xF000F0) * 0x104, (high & 0xF000F) * 0x1040, (high & 0xF000F0) * 0x104
    return _from_bfloat16(_in_order([each & 0x81C081C0 for each in copies]), DTYPE)


@triton.jit
def _in_order(pairs):
    """Turns [n, words] of pairs for each j into [n, inputs] of 16 bits each."""
    ROWS: tl.constexpr = pairs[0].shape[0]
    BLOCKS: tl.constexpr = pairs[0].shape[1] // 4
    by_j = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    by_h = tl.join(by_j.to(tl.uint16), (by_j >> 16).to(tl.uint16))
    return by_h.reshape(ROWS, BLOCKS, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, BLOCKS * 32)


@triton.jit
def _from_bfloat16(bits, DTYPE: tl.constexpr):
    """Reads the bits as bfloat16 values, and returns them in float32 unless DTYPE is bfloat16."""
    if DTYPE.is_bf16():
        return bits.to(tl.bfloat16, bitcast=True)
    else:
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _from_e4m3(byte):
    """Converts FP8 where the GPU cannot. A code's exponent and fraction, put in a float16, give its value over 256."""
    bits = byte.to(tl.uint16)
    return ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True) * 256.0
