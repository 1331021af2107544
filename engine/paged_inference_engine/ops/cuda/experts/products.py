"""Products with the experts' weights: three kernels for one row, and two for a batch that `routing.py` has grouped."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import await_inputs, await_inputs_first, prefetch
from ..matmul.dequantize import multiply_dequantized
from ..matmul.epilogue import store_tile, tile_outputs, with_row_scales
from ..matmul.gemm import add_product, by_rows, empty_sums
from ..matmul.gemv import load_lanes, multiply_row, sum_by_lane
from ..matmul.weight import load_codes
from .routing import choose, is_held


class Ahead(NamedTuple):
    """Says which bytes of its expert a program of `one_row_up` has the L2 cache fetch. All are multiples of 16."""

    half_bytes: int  # of half of one expert's first matrix, which is its gates if it has any
    piece_bytes: int  # or 0 to fetch nothing
    down: Tensor  # the codes of the second matrices
    down_bytes: int  # of one expert's
    down_piece_bytes: int  # or 0 to fetch only from the first matrix


@triton.jit
def one_row_up(
    x, logits, weight, gain, eps, inputs, ahead, result, routing,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The result has a row for each choice. Every program routes for itself, in less time than a kernel takes."""
    choice = tl.program_id(1)
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    await_inputs_first(OVERLAP)
    experts, _, _ = choose(logits, tl.zeros([1, 1], tl.int32), routing)
    expert = tl.sum(tl.where(tl.arange(0, routing.PADDED_CHOSEN)[None, :] == choice, experts, 0))
    if routing.HELD < routing.EXPERTS:
        if not is_held(expert, routing):  # Its row of the result stays unwritten, and `one_row_down` leaves it out.
            return
        expert -= routing.FIRST_HELD
    stack_rows = expert * result.HALVES * result.columns + weight_rows
    rows = stack_rows[:, None]
    tile = load_lanes(weight, rows, 0, inputs, DEPTH)
    if OVERLAP and ahead.piece_bytes > 0:
        _fetch_ahead(ahead, weight, expert)
    out = multiply_row(x, weight, rows, tile, gain, eps, inputs, DEPTH, STAGES)
    store_tile(with_row_scales(out, weight, stack_rows), result, choice, True, first_column, stack_rows)


@triton.jit
def _fetch_ahead(ahead, up, expert):
    """The programs of an expert each take a piece of its gates, of what they gate, and perhaps of its second matrix."""
    piece = tl.program_id(0).to(tl.int64)
    expert = expert.to(tl.int64)
    for half in tl.static_range(2):
        start = up.codes.to(tl.pointer_type(tl.int8)) + (2 * expert + half) * ahead.half_bytes
        prefetch(start + piece * ahead.piece_bytes, ahead.piece_bytes)
    if ahead.down_piece_bytes > 0:
        start = ahead.down.to(tl.pointer_type(tl.int8)) + expert * ahead.down_bytes
        prefetch(start + piece * ahead.down_piece_bytes, ahead.down_piece_bytes)


@triton.jit
def one_row_down(
    activated, logits, weight, bias, inputs, result, routing,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """This product sums over the choices too. It starts reading while `one_row_up`, which had the logits, runs."""
    CHOICES: tl.constexpr = routing.PADDED_CHOSEN
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    experts, shares, _ = choose(logits, tl.zeros([1, 1], tl.int32), routing)
    if routing.HELD < routing.EXPERTS:
        held = is_held(experts, routing) & (tl.arange(0, CHOICES)[None, :] < routing.CHOSEN)
        experts = tl.where(held, experts - routing.FIRST_HELD, 0)
        experts = tl.where(held, experts, tl.max(experts, 1, keep_dims=True))  # The others are read as padding is.
    # A padding choice has no share. It reads a chosen expert again, which the cache already holds.
    experts = tl.where(tl.arange(0, CHOICES)[None, :] < routing.CHOSEN, experts, tl.max(experts, 1, keep_dims=True))
    stack_rows = weight_rows[:, None] + experts * result.columns  # [output, choice]
    factors = shares
    if weight.row_scales is not None:
        factors = factors * tl.load(weight.row_scales + stack_rows)
    rows = stack_rows.reshape(OUTPUTS * CHOICES, 1)
    tile = load_lanes(weight, rows, 0, inputs, DEPTH)
    await_inputs(OVERLAP)
    x = activated + tl.minimum(tl.arange(0, CHOICES), routing.CHOSEN - 1)[:, None] * inputs
    sums, _ = sum_by_lane(x, weight, rows, tile, None, inputs, CHOICES, DEPTH, STAGES)
    by_choice = tl.sum(sums.reshape(OUTPUTS, CHOICES, sums.shape[1] // CHOICES), 2) * factors
    if bias is not None:
        by_choice += tl.load(bias + stack_rows) * shares
    if routing.HELD < routing.EXPERTS:
        by_choice = tl.where(held, by_choice, 0.0)
    store_tile(tl.sum(by_choice, 1)[None, :], result, 0, True, first_column, weight_rows)


@triton.jit
def one_choice_down(
    activated, logits, weight, bias, inputs, result, routing,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Does what `one_row_down` does, but leaves a row for each choice. That allows programs of one warp."""
    choice = tl.program_id(1)
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    experts, shares, _ = choose(logits, tl.zeros([1, 1], tl.int32), routing)
    is_own = tl.arange(0, routing.PADDED_CHOSEN)[None, :] == choice
    expert = tl.sum(tl.where(is_own, experts, 0))
    share = tl.sum(tl.where(is_own, shares, 0.0))
    if routing.HELD < routing.EXPERTS:
        if not is_held(expert, routing):
            await_inputs(OVERLAP)
            store_tile(tl.zeros([1, OUTPUTS], tl.float32), result, choice, True, first_column, weight_rows)
            return
        expert -= routing.FIRST_HELD
    stack_rows = expert * result.columns + weight_rows
    rows = stack_rows[:, None]
    tile = load_lanes(weight, rows, 0, inputs, DEPTH)
    biases = 0.0 if bias is None else tl.load(bias + stack_rows)[None, :]
    await_inputs(OVERLAP)
    out = multiply_row(activated + choice * inputs, weight, rows, tile, None, 0.0, inputs, DEPTH, STAGES)
    out = (with_row_scales(out, weight, stack_rows) + biases) * share
    store_tile(out, result, choice, True, first_column, weight_rows)


@triton.jit
def grouped(
    x, x_scales, weight, descriptor, groups, result, routing, UP: tl.constexpr,
    ACROSS: tl.constexpr, SERIES: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiplies one tile of pairs by a SERIES of tiles of its expert's outputs. A TMA `descriptor` may read them.

    Going up, it gathers the batch's rows and leaves its result in tiles. Going down, it reads those tiles and leaves a
    row for each pair. So sorting copies nothing.
    """
    HALVES: tl.constexpr = result.HALVES
    tile = tl.program_id(0) // ACROSS
    row = tl.arange(0, ROWS)[:, None]
    await_inputs(OVERLAP)
    used = tl.load(groups.used)
    expert = tl.load(groups.experts + tile) - routing.FIRST_HELD
    size = tl.load(groups.sizes + tile)
    if tile >= used:
        return
    place = tile * ROWS + row
    live = row < size
    pair = tl.load(groups.pairs + place, live, 0)
    x_rows = pair // routing.CHOSEN if UP else place
    for index in tl.range(SERIES, flatten=SERIES > 1):
        first_column, weight_rows = tile_outputs(tl.program_id(0) % ACROSS * SERIES + index, result, OUTPUTS)
        stack_rows = expert * HALVES * result.columns + weight_rows
        if weight.FORMAT != "float":
            steps = (INPUTS + DEPTH - 1) // DEPTH
            out = multiply_dequantized(
                x, x_scales, x_rows, live, weight, stack_rows, 0, steps, INPUTS, DEPTH, INPUTS % DEPTH == 0
            )
        else:
            first_tile = expert * HALVES, first_column
            out = _multiply_floats(x, x_rows, live, weight, stack_rows, descriptor, first_tile, INPUTS, DEPTH)
        store_tile(out, result, place if UP else pair, live, first_column, stack_rows)


@triton.jit
def _multiply_floats(
    x, x_rows, live, weight, stack_rows, descriptor, first_tile, INPUTS: tl.constexpr, DEPTH: tl.constexpr
):
    """Returns [rows, outputs]. A `descriptor` finds the `stack_rows` by `first_tile`: their matrix, and a row of it."""
    ROWS: tl.constexpr = x_rows.shape[0]
    OUTPUTS: tl.constexpr = stack_rows.shape[0]
    x_starts = x + x_rows.to(tl.int64) * INPUTS
    sums = empty_sums(ROWS, OUTPUTS)
    for done in range(0, INPUTS, DEPTH):
        inputs = done + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x_starts + inputs, live & (inputs < INPUTS) if INPUTS % DEPTH else live, 0.0)
        if descriptor is not None:
            weights = descriptor.load([first_tile[0], first_tile[1], done]).reshape(OUTPUTS, DEPTH)
        else:
            weights = load_codes(weight, stack_rows.to(tl.int64)[:, None], done, INPUTS, DEPTH)
        sums = add_product(sums, values, weights)
    return by_rows(sums, ROWS)


@triton.jit
def combine(by_pair, choices, result, routing, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr):
    """Adds up a row's pairs, each weighted by its share."""
    first_column = tl.program_id(0) * COLUMNS
    row = tl.program_id(1).to(tl.int64)
    choice = tl.arange(0, routing.PADDED_CHOSEN)[:, None]
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    pair = row * routing.CHOSEN + choice
    real = choice < routing.CHOSEN
    await_inputs(OVERLAP)
    if routing.HELD < routing.EXPERTS:
        real &= tl.load(choices.experts + pair, real, -1) >= 0
    values = tl.load(by_pair + pair * result.columns + columns, real & (columns < result.columns), 0.0)
    out = tl.sum(values.to(tl.float32) * tl.load(choices.shares + pair, real, 0.0), 0)[None, :]
    store_tile(out, result, row, True, first_column, None)
