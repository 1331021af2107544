"""These kernels do a row's work before and after attention: they store its latent, and multiply its heads.

To them a layer is attention with one KV head, whose values are the leading channels of its keys. A tile's sides must be
powers of two, which 512 + 64 is not, so the latent and the shared key are always two tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..attention.kv import LARGEST_KV, HeadPrep, block_table, cache_row, load_heads, rope_positions, unpadded
from ..launch import await_inputs

ROTATED_HEADS = tl.constexpr(32)  # A row's queries are rotated this many at a time.
PRODUCT_ROWS = tl.constexpr(16)  # A program of a product by head takes this many rows.


class NewRows(NamedTuple):
    """Holds what the projections have made of a batch's rows, and says how to finish it."""

    latents: Tensor  # [rows, latent and then shared key]
    queries: Tensor  # [rows, head, plain and then rotated channels]
    rotated: Tensor  # [rows, head, rotated channels]. It gets those channels of the queries, after RoPE.
    slots: Tensor
    positions: Tensor
    latent_prep: HeadPrep
    rope_prep: HeadPrep
    LATENTS_STRIDE: tl.constexpr
    QUERIES_STRIDE: tl.constexpr
    PLAIN_DIM: tl.constexpr


class HeadProduct(NamedTuple):
    """Describes the product of [row, head, inputs] with [head, inputs, outputs]. Its result is contiguous."""

    x: Tensor
    matrices: Tensor
    out: Tensor
    X_ROW_STRIDE: tl.constexpr
    X_HEAD_STRIDE: tl.constexpr
    MATRIX_STRIDE: tl.constexpr
    INPUT_STRIDE: tl.constexpr
    OUTPUT_STRIDE: tl.constexpr
    HEADS: tl.constexpr
    INPUTS: tl.constexpr
    PADDED_INPUTS: tl.constexpr
    OUTPUTS: tl.constexpr
    TILE_OUTPUTS: tl.constexpr


@triton.jit
def kept_at(cache, blocks, position, heads, rope_heads):
    """Returns a pointer to a position's latent, which its shared key follows."""
    row = cache_row(cache, (blocks, 0), position)
    return cache.data + row.to(tl.int64) * (heads.DIM + rope_heads.DIM)


@triton.jit(do_not_specialize=["rows"])
def store_latents(new, absorption, rows, cache, heads, rope_heads, OVERLAP: tl.constexpr):
    """Stores the rows' latents, and rotates their queries. Each of the first `rows` programs takes one.

    Any further programs compute the `absorption` of the queries' plain channels, which saves a small step a kernel.
    """
    program = tl.program_id(0)
    if program < rows:
        _store_row(new, program.to(tl.int64), cache, heads, rope_heads, OVERLAP)
    elif absorption is not None:
        _multiply_tile(absorption, program - rows, rows, OVERLAP)


@triton.jit(do_not_specialize=["rows"])
def multiply_by_head(product, rows, OVERLAP: tl.constexpr):
    _multiply_tile(product, tl.program_id(0), rows, OVERLAP)


@triton.jit
def _store_row(new, row, cache, heads, rope_heads, OVERLAP: tl.constexpr):
    """If the cache cannot hold one of the row's values, it gets 0, and both pieces of the first query get a NaN."""
    slot = tl.load(new.slots + row)
    position = tl.load(new.positions + row)
    rotated_as = rope_positions(new.rope_prep, row, position)
    target = kept_at(cache, block_table(cache, tl.maximum(slot, 0)), position, heads, rope_heads)
    await_inputs(OVERLAP)
    if slot >= 0:
        live = tl.full([1, 1], True, tl.int1)
        source = new.latents + row * new.LATENTS_STRIDE
        queries = new.queries + row * new.QUERIES_STRIDE
        latent = load_heads(source, live, position, new.latent_prep, heads)
        key = load_heads(source + heads.DIM, live, rotated_as, new.rope_prep, rope_heads)
        overflowed = _any_out_of_range(latent) | _any_out_of_range(key)
        for first in tl.static_range(0, heads.QUERIES, ROTATED_HEADS):
            head = first + tl.arange(0, ROTATED_HEADS)[:, None]
            starts = queries + head * (new.PLAIN_DIM + rope_heads.DIM) + new.PLAIN_DIM
            rotated = load_heads(starts, head < heads.QUERIES, rotated_as, new.rope_prep, rope_heads)
            rotated = tl.where(overflowed & (head == 0), float("nan"), rotated)
            _store(
                new.rotated + (row * heads.QUERIES + head) * rope_heads.DIM, rotated, head < heads.QUERIES, rope_heads
            )
        _store(target, _zero_if_out_of_range(latent), live, heads)
        _store(target + heads.DIM, _zero_if_out_of_range(key), live, rope_heads)
        tl.store(queries, float("nan"), overflowed)


@triton.jit
def _any_out_of_range(values):
    return tl.min((tl.abs(values) <= LARGEST_KV).to(tl.int32)) == 0


@triton.jit
def _zero_if_out_of_range(values):
    return tl.where(tl.abs(values) <= LARGEST_KV, values, 0.0)


@triton.jit
def _store(starts, values, live, heads):
    tl.store(starts + tl.arange(0, heads.PADDED_DIM)[None, :], values, unpadded(live, heads))


@triton.jit
def _multiply_tile(product, tile, rows, OVERLAP: tl.constexpr):
    """Computes some outputs of one head for a few rows. It reads its weights while earlier kernels still run."""
    ACROSS: tl.constexpr = (product.OUTPUTS + product.TILE_OUTPUTS - 1) // product.TILE_OUTPUTS
    output = tile % ACROSS * product.TILE_OUTPUTS + tl.arange(0, product.TILE_OUTPUTS)[None, :]
    head = tile // ACROSS % product.HEADS
    row = tile // (ACROSS * product.HEADS) * PRODUCT_ROWS + tl.arange(0, PRODUCT_ROWS)[:, None]
    channel = tl.arange(0, product.PADDED_INPUTS)
    has_input = channel < product.INPUTS
    has_output = output < product.OUTPUTS
    matrix = product.matrices + head * product.MATRIX_STRIDE
    places = channel[:, None] * product.INPUT_STRIDE + output * product.OUTPUT_STRIDE
    weights = tl.load(matrix + places, has_input[:, None] & has_output, 0.0)
    await_inputs(OVERLAP)
    starts = product.x + row * product.X_ROW_STRIDE + head * product.X_HEAD_STRIDE
    x = tl.load(starts + channel[None, :], (row < rows) & has_input[None, :], 0.0)
    result = tl.dot(x, weights.to(x.dtype), input_precision="ieee")
    tl.store(product.out + (row * product.HEADS + head) * product.OUTPUTS + output, result, (row < rows) & has_output)
