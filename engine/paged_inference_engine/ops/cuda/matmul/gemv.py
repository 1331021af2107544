"""Products of one row with a matrix (GEMV), which need no tensor cores.

A *lane* is 16 consecutive bytes of a weight's row, which one thread loads with one instruction. A program takes a tile
of [rows, lanes] at a time, with a thread for each lane. That thread also loads the inputs which its lanes meet, so
nothing passes between threads until the end. Sums take few registers, so many warps fit and keep the memory busy.

Every load has one dimension, or two of which the last is consecutive in memory. For any other, Triton's releases lay
the threads out differently, and some would move each tile through shared memory.
"""

import triton
import triton.language as tl

from ..launch import HAS_PTX, await_inputs, await_inputs_first, drop_l1_cache, prefetch
from .epilogue import store_tile, tile_outputs, with_row_scales
from .four_bits import lane_sums
from .weight import as_floats, as_scales, codes_in_row, groups_in_row

FETCHERS = tl.constexpr(128)  # the first programs, which find room on the GPU while earlier kernels still run


@triton.jit(do_not_specialize=["ahead"])
def gemv(
    x, weight, gain, eps, inputs, ahead, result,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, PLACE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiplies one row by OUTPUTS rows of the weight, and applies an RMSNorm first if there is a `gain`.

    While earlier kernels still run, a program loads its first tile. Each of the FETCHERS also has the L2 cache fetch
    `ahead` bytes from each half of a gated weight.

    Of several products of one row, the "first" waits for it on behalf of all. The others run "beside" that one, and
    wait only before they store.
    """
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    rows = weight_rows[:, None]
    tile = load_lanes(weight, rows, 0, inputs, DEPTH)
    if OVERLAP and (ahead > 0) & (tl.program_id(0) < FETCHERS):
        for half in tl.static_range(result.HALVES):
            start = weight.codes + tl.cast(half * result.columns, tl.int64) * codes_in_row(weight, inputs)
            prefetch(start.to(tl.pointer_type(tl.int8)) + tl.program_id(0) * ahead, ahead)
    if PLACE == "alone":
        await_inputs(OVERLAP)
    if PLACE == "first":
        await_inputs_first(OVERLAP)
    if PLACE == "beside":
        drop_l1_cache(OVERLAP)
    out = multiply_row(x, weight, rows, tile, gain, eps, inputs, DEPTH, STAGES)
    if PLACE == "beside":
        await_inputs(OVERLAP)
    store_tile(with_row_scales(out, weight, weight_rows), result, 0, True, first_column, weight_rows)


@triton.constexpr_function
def inputs_in_lane(code_type: tl.dtype) -> int:
    """Returns how many inputs 16 bytes of codes stand for. An int32 holds eight four-bit codes."""
    return 32 if code_type.is_int32() else 128 // code_type.primitive_bitwidth


@triton.jit
def load_lanes(weight, rows, done, inputs, DEPTH: tl.constexpr):
    """Returns the tile of DEPTH inputs after the first `done`. Lanes past the end of a row are zero.

    A tile is its codes as int32 words, and the scale and the zero of each lane. A lane of NVFP4 has two groups, so
    those are given for the first half of a lane and for the second.
    """
    INPUTS_IN_LANE: tl.constexpr = inputs_in_lane(weight.codes.dtype.element_ty)
    LANES: tl.constexpr = DEPTH // INPUTS_IN_LANE
    length = codes_in_row(weight, inputs) // (32 // weight.codes.dtype.element_ty.primitive_bitwidth)
    starts = weight.codes.to(tl.pointer_type(tl.int32)) + rows.to(tl.int64) * length
    at = done // DEPTH * (LANES * 4) + tl.arange(0, LANES * 4)[None, :]
    words = tl.load(starts + at, at < length, 0, eviction_policy="evict_first")
    lane_rows = tl.broadcast_to(rows, (rows.shape[0], LANES)).ravel()
    first_input = done + tl.arange(0, rows.shape[0] * LANES) % LANES * INPUTS_IN_LANE
    first_half = _load_group(weight, lane_rows, first_input, inputs)
    if weight.GROUP < INPUTS_IN_LANE:
        second_half = _load_group(weight, lane_rows, first_input + INPUTS_IN_LANE // 2, inputs)
    else:
        second_half = first_half
    return words, first_half, second_half


@triton.jit
def _load_group(weight, rows, first_input, inputs):
    """Returns the stored scale and the zero of the group that holds each of those inputs."""
    scales = 1
    zeros = 8
    if weight.block_scales is not None:
        at = rows // 128 * (inputs // 128) + first_input // 128
        scales = tl.load(weight.block_scales + at, first_input < inputs, 0)
    elif weight.scales is not None:
        at = rows * groups_in_row(weight.scales, weight.GROUP, inputs) + first_input // weight.GROUP
        scales = tl.load(weight.scales + at, first_input < inputs, 0)
    if weight.zeros is not None:
        at = rows * groups_in_row(weight.zeros, weight.GROUP, inputs) + first_input // weight.GROUP
        zeros = tl.load(weight.zeros + at, first_input < inputs, 0)
    return scales, zeros


@triton.jit
def multiply_row(x, weight, rows, tile, gain, eps, inputs, DEPTH: tl.constexpr, STAGES: tl.constexpr):
    """Returns the products as [1, rows], given the weight's first `tile`. An RMSNorm's factor is applied last."""
    sums, squares = sum_by_lane(x, weight, rows, tile, gain, inputs, 1, DEPTH, STAGES)
    out = tl.sum(sums, 1)[None, :]
    if gain is not None:
        out *= tl.rsqrt(tl.sum(squares, 1) / inputs + eps)[:, None]
    return out


@triton.jit
def sum_by_lane(x, weight, rows, tile, gain, inputs, X_ROWS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr):
    """Goes along the weight's [n, 1] rows, and returns each lane's sum of products and its sum of x's squares.

    `x` is one pointer, or [X_ROWS, 1] of them which the weight's rows take in turn. The rows of one such turn lie side
    by side in the sums, which are [n / X_ROWS, X_ROWS * lanes].

    The compiler saves registers by putting a tile's loads off until the one before it is used up. With two STAGES it
    cannot, so a warp's arithmetic overlaps its own loads, but fewer warps fit.
    """
    LANES: tl.constexpr = DEPTH // inputs_in_lane(weight.codes.dtype.element_ty)
    sums = tl.zeros([rows.shape[0] // X_ROWS, X_ROWS * LANES], tl.float32)
    squares = tl.zeros([1, X_ROWS * LANES], tl.float32)
    for done in tl.range(0, inputs, DEPTH, num_stages=1):
        next_tile = load_lanes(weight, rows, done + DEPTH, inputs, DEPTH)
        if STAGES == 2:
            tl.debug_barrier()  # no load is moved past this
        if weight.codes.dtype.element_ty.is_int32():
            sums, squares = _add_four_bit_products(sums, squares, x, gain, weight, tile, done, inputs, DEPTH)
        else:
            sums, squares = _add_float_products(sums, squares, x, gain, weight, tile, done, inputs, DEPTH)
        tile = next_tile
    return sums, squares


@triton.jit
def _load_inputs(x, gain, squares, first, inputs, COUNT: tl.constexpr, STRIDE: tl.constexpr, DEPTH: tl.constexpr):
    """Returns COUNT values of x for each lane, times their gains, and adds their squares to `squares`.

    The first lane's start at `first`, and each next lane's lie STRIDE further on.
    """
    index = tl.arange(0, DEPTH // STRIDE * COUNT)[None, :]
    at = first + index // COUNT * STRIDE + index % COUNT
    values = tl.load(x + at, at < inputs, 0.0).to(tl.float32).reshape(1, squares.shape[1], COUNT)
    if gain is not None:
        squares += tl.sum(values * values, 2)
        values *= tl.load(gain + at, at < inputs, 0.0).reshape(values.shape)
    return values, squares


@triton.jit
def _add_float_products(sums, squares, x, gain, weight, tile, done, inputs, DEPTH: tl.constexpr):
    """Adds a tile of plain or FP8 codes. A lane of FP8 meets 32 bytes of x, which take two loads."""
    COUNT: tl.constexpr = inputs_in_lane(weight.codes.dtype.element_ty)
    words, group, _ = tile
    if COUNT == 16:
        first, squares = _load_inputs(x, gain, squares, done, inputs, 8, 16, DEPTH)
        second, squares = _load_inputs(x, gain, squares, done + 8, inputs, 8, 16, DEPTH)
        values = tl.join(first, second).permute(0, 1, 3, 2).reshape(1, sums.shape[1], 16)
    else:
        values, squares = _load_inputs(x, gain, squares, done, inputs, COUNT, COUNT, DEPTH)
    weights = _unpack_floats(words, weight.codes.dtype.element_ty).reshape(sums.shape[0], sums.shape[1], COUNT)
    products = tl.sum(weights * values, 2)
    if weight.scales is not None:
        products *= group[0].to(tl.float32).reshape(sums.shape)
    return sums + products, squares


@triton.jit
def _unpack_floats(words, DTYPE: tl.constexpr):
    """Returns the floats of that type which int32 words hold, in order, as float32."""
    if DTYPE.is_fp32():
        return words.to(tl.float32, bitcast=True)
    elif DTYPE.is_bf16():
        return tl.join(words << 16, words & -65536).to(tl.float32, bitcast=True)
    elif DTYPE.is_fp8() and HAS_PTX:  # Triton's own cast would first take the bytes apart, at twice the cost
        first, second, third, fourth = tl.inline_asm_elementwise(
            """{ .reg .b16 low, high, a, b, c, d; .reg .b32 first_pair, second_pair;
            mov.b32 {low, high}, $4;
            cvt.rn.f16x2.e4m3x2 first_pair, low; cvt.rn.f16x2.e4m3x2 second_pair, high;
            mov.b32 {a, b}, first_pair; mov.b32 {c, d}, second_pair;
            cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }""",
            "=f,=f,=f,=f,r", [words], dtype=(tl.float32, tl.float32, tl.float32, tl.float32), is_pure=True, pack=1,
        )  # fmt: skip
        return tl.join(tl.join(first, third), tl.join(second, fourth))
    else:
        bits = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        if DTYPE.primitive_bitwidth == 8:
            bits = tl.join(bits.to(tl.uint8), (bits >> 8).to(tl.uint8))
        return as_floats(bits.to(DTYPE, bitcast=True)).to(tl.float32)


@triton.jit
def _add_four_bit_products(sums, squares, x, gain, weight, tile, done, inputs, DEPTH: tl.constexpr):
    words, first_group, second_group = tile
    first_8, squares = _load_inputs(x, gain, squares, done, inputs, 8, 32, DEPTH)
    second_8, squares = _load_inputs(x, gain, squares, done + 8, inputs, 8, 32, DEPTH)
    third_8, squares = _load_inputs(x, gain, squares, done + 16, inputs, 8, 32, DEPTH)
    fourth_8, squares = _load_inputs(x, gain, squares, done + 24, inputs, 8, 32, DEPTH)
    values = first_8, second_8, third_8, fourth_8
    zeros = first_group[1]
    if weight.zeros is not None:
        zeros = zeros.reshape(sums.shape)
    words = words.reshape(sums.shape[0], sums.shape[1], 4)
    first, second = lane_sums(words, values, zeros, weight.FORMAT, weight.GROUP == 16)
    sums += first * as_scales(first_group[0], weight).reshape(sums.shape)
    if weight.GROUP == 16:
        sums += second * as_scales(second_group[0], weight).reshape(sums.shape)
    return sums, squares
