"""A weight as the kernels read it. They decode a quantised one tile by tile, in registers.

Four-bit codes lie in int32 words, four to a *block* of 32 inputs. Input 8j + 2t + h of a block is in word t, at bit
16h + 4j. So a shift and a mask give two neighbours as 16-bit floats, in the very thread whose tensor core wants them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from ...records import Code
from ...weight import Weight
from ..launch import architecture

FP8_MAX = 448.0
BLOCK_BYTES = 16
REORDERED_ROWS = 2**14  # at a time, which bounds the memory that it takes


class Matrix(NamedTuple):
    """A `Weight`, prepared. To a kernel, a stack is one tall matrix."""

    codes: Tensor
    scales: Tensor | None  # a row is padded to whole words, since Triton prefetches nothing narrower
    zeros: Tensor | None  # likewise
    row_scales: Tensor | None
    block_scales: Tensor | None  # of fp8 in whole blocks of 128 by 128, one for each
    FORMAT: tl.constexpr
    GROUP: tl.constexpr

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def has_four_bits(self) -> bool:
        return self.codes.dtype == torch.int32

    @property
    def is_fp8_in_blocks(self) -> bool:
        return self.FORMAT.value == "fp8" and self.scales is not None

    @property
    def suits_one_row(self) -> bool:
        """Those kernels sum 16 four-bit codes before they scale. Only an odd split among ranks has smaller groups."""
        return not self.has_four_bits or self.GROUP.value >= 16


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
        FORMAT=constexpr(weight.format),
        GROUP=constexpr(weight.group),
    )


def _block_scales(weight: Weight) -> Tensor | None:
    scales, in_blocks = weight.scales, (weight.format, weight.group) == ("fp8", 128)
    if scales is None or not in_blocks or architecture() != 90 or weight.outputs % 128 or weight.inputs % 512:
        return None
    by_block = scales.reshape(-1, 128, scales.shape[-1])
    uniform = weight.row_scales is None and bool((by_block == by_block[:, :1]).all())
    return by_block[:, 0].float().contiguous() if uniform else None


def _in_words(pairs: Tensor) -> Tensor:
    padded = _padded(pairs, BLOCK_BYTES)
    for rows in padded.view(-1, padded.shape[-1]).split(REORDERED_ROWS):
        even, odd = rows.view(-1, 2, 2, 4).unbind(2)  # by j. Each is [block, j // 2, t], and a byte holds both h
        by_h = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], 1)
        rows.view(-1, 4, 2, 2).copy_(by_h.permute(0, 3, 1, 2))
    return padded.view(torch.int32)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    """A copy, whose rows take a multiple of so many bytes."""
    return F.pad(rows, (0, -rows.shape[-1] % (multiple // rows.itemsize))).contiguous()


@triton.jit
def load_tile(starts, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """DEPTH inputs of each of the [n, 1] rows that `starts` points at.

    With `done` added last, the tiles of an unrolled loop share their address registers. Otherwise long rows spill.
    """
    inputs = tl.arange(0, DEPTH)[None, :]
    return tl.load(starts + inputs + done, done + inputs < INPUTS, 0.0)


@triton.jit
def load_codes(weight, rows, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """Likewise for [n, 1] rows of a `Matrix`."""
    if weight.codes.dtype.element_ty.is_int32():
        WORDS: tl.constexpr = (INPUTS + 31) // 32 * 4
        return load_tile(weight.codes + rows * WORDS, done // DEPTH * (DEPTH // 8), WORDS, DEPTH // 8)
    else:
        return load_tile(weight.codes + rows * INPUTS, done, INPUTS, DEPTH)


@triton.jit
def load_weights(weight, rows, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """The values of those codes, but for their row scales.

    Only loads and constants go into them. With a range or a scalar too, Triton would decode in another layout than the
    product's, and convert through shared memory.
    """
    codes = load_codes(weight, rows, done, INPUTS, DEPTH)
    if weight.FORMAT == "int4":
        quarters = _int4_quarters(codes, DTYPE)
        zeros = 8 if weight.zeros is None else _load_groups(weight.zeros, weight.GROUP, rows, done, INPUTS, DEPTH)
        values = _grouped(quarters, weight.GROUP) - (tl.cast(zeros, tl.float32) / 4).to(DTYPE)
        values *= (load_scales(weight, rows, done, INPUTS, DEPTH) * 4).to(DTYPE)
    elif weight.scales is not None:
        values = _grouped(
            _as_floats(codes).to(tl.float32) if weight.FORMAT == "fp8" else _fp4(codes, DTYPE), weight.GROUP
        )
        values *= load_scales(weight, rows, done, INPUTS, DEPTH).to(values.dtype)
    else:
        values = _as_floats(codes)
    return values.to(DTYPE).reshape(rows.shape[0], DEPTH)


@triton.jit
def _as_floats(codes):
    return _from_e4m3(codes) if codes.dtype.is_uint8() else codes


@triton.jit
def load_scales(weight, rows, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """float32 [n, groups, 1]"""
    return as_scales(_load_groups(weight.scales, weight.GROUP, rows, done, INPUTS, DEPTH), weight)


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


@triton.constexpr_function
def words_in_row(inputs: int, group: int, in_word: int) -> int:
    """Of the scales or the zeros."""
    return -(-inputs // (group * in_word))


@triton.jit
def _load_groups(table, GROUP: tl.constexpr, rows, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """A tile's scales or zeros as [n, groups, 1], read in whole words."""
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    IN_WORD: tl.constexpr = 32 // BITS
    IN_ROW: tl.constexpr = words_in_row(INPUTS, GROUP, IN_WORD)
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    starts, first = table.to(tl.pointer_type(tl.uint32)) + rows * IN_ROW, done // GROUP
    if GROUPS >= IN_WORD:
        bits = load_tile(starts, first // IN_WORD, IN_ROW, GROUPS // IN_WORD)
    else:  # one of these loads takes place
        bits = tl.zeros(rows.shape, tl.uint32)
        for place in tl.static_range(0, IN_WORD, GROUPS):
            bits |= tl.load(starts + first // IN_WORD, (first % IN_WORD == place) & (done < INPUTS), 0) >> place * BITS
    if IN_WORD == 4 and GROUPS >= 4:
        bits = tl.join(bits, bits >> 16)
    if IN_WORD >= 2 and GROUPS >= 2:
        bits = tl.join(bits, bits >> BITS)
    bits = bits.to(tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32)
    return bits.to(table.dtype.element_ty, bitcast=True).reshape(rows.shape[0], GROUPS, 1)


@triton.jit
def _int4_quarters(words, DTYPE: tl.constexpr):
    """A quarter of each code. With no other bit set, a float is in proportion to its low bits."""
    if DTYPE.is_fp16():
        pairs = [each & 0x07800780 for each in (words << 7, words << 3, words >> 1, words >> 5)]
        return _in_order(pairs).to(tl.float16, bitcast=True) * 2.0**15
    else:
        pairs = [each & 0x00F000F0 for each in (words << 4, words, words >> 4, words >> 8)]
        return _from_bfloat16(_in_order(pairs), DTYPE) * 2.0**127


@triton.jit
def _fp4(words, DTYPE: tl.constexpr):
    """A product makes two copies of a code: one has its sign in a bfloat16's place, and the other its other bits."""
    low, high = words.to(tl.uint32), words.to(tl.uint32) >> 8
    copies = (low & 0xF000F) * 0x1040, (low & 0xF000F0) * 0x104, (high & 0xF000F) * 0x1040, (high & 0xF000F0) * 0x104
    return _from_bfloat16(_in_order([each & 0x81C081C0 for each in copies]), DTYPE) * 2.0**126


@triton.jit
def _in_order(pairs):
    """From [n, words] of pairs for each j, to [n, inputs] of 16 bits."""
    ROWS: tl.constexpr = pairs[0].shape[0]
    BLOCKS: tl.constexpr = pairs[0].shape[1] // 4
    by_j = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    by_h = tl.join(by_j.to(tl.uint16), (by_j >> 16).to(tl.uint16))
    return by_h.reshape(ROWS, BLOCKS, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, BLOCKS * 32)


@triton.jit
def _from_bfloat16(bits, DTYPE: tl.constexpr):
    """In float32, unless that type is wanted."""
    if DTYPE.is_bf16():
        return bits.to(tl.bfloat16, bitcast=True)
    else:
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _from_e4m3(byte):
    """Its exponent and fraction, put in float16, give its value over a power of two."""
    bits = byte.to(tl.uint16)
    return ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True) * 256.0
