"""Products with the experts' weights: two kernels for one row, and two for a batch that `routing.py` has grouped."""

import triton
import triton.language as tl

from .launch import await_inputs, await_inputs_first
from .products import add_product, by_rows, empty_sums, load_tile, multiply_row, store_tile, tile_outputs
from .routing import choose


@triton.jit
def one_row_up(
    x, logits, weight, row_scales, gain, eps, result, routing,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The result has a row for each choice. Every program routes for itself, in less time than a kernel takes."""
    choice = tl.program_id(1)
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    await_inputs_first(OVERLAP)
    experts, _, _ = choose(logits, tl.zeros([1, 1], tl.int32), routing)
    expert = tl.sum(tl.where(tl.arange(0, routing.PADDED_CHOSEN)[None, :] == choice, experts, 0))
    stack_rows = expert * 2 * result.COLUMNS + weight_rows
    starts = weight + stack_rows.to(tl.int64)[:, None] * INPUTS
    out = multiply_row(x, starts, load_tile(starts, 0, INPUTS, DEPTH), gain, eps, INPUTS)
    if row_scales is not None:
        out *= tl.load(row_scales + stack_rows)[None, :]
    store_tile(out, result, choice, True, first_column, weight_rows)


@triton.jit
def one_row_down(
    wide, logits, weight, row_scales, result, routing,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Sums over the choices too. It starts reading while `one_row_up` runs, which has waited for the logits."""
    CHOICES: tl.constexpr = routing.PADDED_CHOSEN
    first_column, weight_rows = tile_outputs(tl.program_id(0), result, OUTPUTS)
    experts, shares, _ = choose(logits, tl.zeros([1, 1], tl.int32), routing)
    stack_rows = experts.reshape(CHOICES, 1) * result.COLUMNS + weight_rows[None, :]
    factors = shares.reshape(CHOICES, 1)
    if row_scales is not None:
        factors = factors * tl.load(row_scales + stack_rows)
    starts = weight + stack_rows.to(tl.int64)[:, :, None] * INPUTS
    choice, inputs = tl.arange(0, CHOICES)[:, None, None], tl.arange(0, DEPTH)[None, None, :]
    tile = tl.load(starts + inputs, (choice < routing.CHOSEN) & (inputs < INPUTS), 0.0)
    await_inputs(OVERLAP)
    sums = tl.zeros(tile.shape, tl.float32)
    for done in tl.static_range(0, INPUTS, DEPTH):
        inside = (choice < routing.CHOSEN) & (done + inputs < INPUTS)
        if done:
            tile = tl.load(starts + done + inputs, inside, 0.0)
        sums += tile.to(tl.float32) * tl.load(wide + choice * INPUTS + done + inputs, inside, 0.0)
    out = tl.sum(tl.sum(sums, 2) * factors, 0)[None, :]
    store_tile(out, result, 0, True, first_column, weight_rows)


@triton.jit
def grouped(
    x, weight, descriptor, row_scales, groups, result, routing, UP: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One tile of pairs times some outputs of its expert. With a TMA `descriptor` of the weight, that reads it.

    Going up, it gathers the batch's rows and leaves its result in tiles. Going down, it reads those tiles and leaves a
    row for each pair. So sorting copies nothing.
    """
    HALVES: tl.constexpr = 2 if UP else 1
    ACROSS: tl.constexpr = (HALVES * result.COLUMNS + OUTPUTS - 1) // OUTPUTS
    tile, row = tl.program_id(0) // ACROSS, tl.arange(0, ROWS)[:, None]
    first_column, weight_rows = tile_outputs(tl.program_id(0) % ACROSS, result, OUTPUTS)
    await_inputs(OVERLAP)
    used, expert, size = tl.load(groups.used), tl.load(groups.experts + tile), tl.load(groups.sizes + tile)
    if tile >= used:
        return
    place, live = tile * ROWS + row, row < size
    pair = tl.load(groups.pairs + place, live, 0)
    stack_rows = expert * HALVES * result.COLUMNS + weight_rows
    x_starts = x + (pair // routing.CHOSEN if UP else place).to(tl.int64) * INPUTS
    weight_starts = weight + stack_rows.to(tl.int64)[:, None] * INPUTS
    sums = empty_sums(ROWS, OUTPUTS)
    for done in range(0, INPUTS, DEPTH):
        inputs = done + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x_starts + inputs, live & (inputs < INPUTS) if INPUTS % DEPTH else live, 0.0)
        if descriptor is not None:
            weights = descriptor.load([expert * HALVES, first_column, done]).reshape(OUTPUTS, DEPTH)
        else:
            weights = load_tile(weight_starts, done, INPUTS, DEPTH)
        sums = add_product(sums, values, weights)
    out = by_rows(sums, ROWS)
    if row_scales is not None:
        out *= tl.load(row_scales + stack_rows)[None, :]
    store_tile(out, result, place if UP else pair, live, first_column, weight_rows)


@triton.jit
def combine(by_pair, choices, result, routing, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr):
    """Add up a row's pairs, each by its share."""
    first_column, row = tl.program_id(0) * COLUMNS, tl.program_id(1).to(tl.int64)
    choice, columns = tl.arange(0, routing.PADDED_CHOSEN)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    pair, real = row * routing.CHOSEN + choice, choice < routing.CHOSEN
    await_inputs(OVERLAP)
    values = tl.load(by_pair + pair * result.COLUMNS + columns, real & (columns < result.COLUMNS), 0.0)
    out = tl.sum(values.to(tl.float32) * tl.load(choices.shares + pair, real, 0.0), 0)[None, :]
    store_tile(out, result, row, True, first_column, None)
