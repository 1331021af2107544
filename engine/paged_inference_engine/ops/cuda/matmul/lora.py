"""Adds LoRA adapters to a product. `shrink` multiplies a row by its adapter's A (`down`), and `expand` by B (`up`).

Both kernels come after the product and never touch its weight, so they work on any format. Rows need no sorting by
adapter: a tile multiplies by each adapter that one of its rows has, and masks the others' results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ....spec.activation import Activation, halves
from ...records import Linear
from ..launch import await_inputs, constant, launch
from .dispatch import lets_next_kernel_read_early, linear
from .epilogue import result_in, store_tile
from .weight import Matrix

# Up to this many, rows are mostly decodes that each have an adapter of their own. Among more, neighbours share one.
FEW_ROWS = 256


class Sizes(NamedTuple):
    MATRICES: tl.constexpr
    ADAPTERS: tl.constexpr
    RANK: tl.constexpr
    SPLITS: tl.constexpr  # So many programs share the inputs (split-K). Each leaves its own sum, so none is atomic.


class Tiling(NamedTuple):
    rows: int
    splits: int
    down_bytes: int  # `shrink` reads this much of `down` at a time.
    outputs: int
    ranks: int  # `expand` reads this many ranks of `up` at a time, from as many adapters as that takes.


FEW = Tiling(rows=16, splits=4, down_bytes=2**13, outputs=128, ranks=128)
MANY = Tiling(rows=32, splits=2, down_bytes=2**12, outputs=128, ranks=16)


def adapted(
    x: Tensor, layer: Linear[Matrix], adapters: Tensor, *, activation: Activation | None, add_to: Tensor | None
) -> Tensor:
    """Multiplies by a layer, adds each row's adapter, and applies the activation. See `Ops.adapted`."""
    y = linear(x, layer, add_to=add_to)
    low_rank = layer.low_rank
    assert low_rank
    rows, outputs = y.shape
    matrices, count, rank, inputs = low_rank.down.shape
    tiling = FEW if rows <= FEW_ROWS or rank > 64 else MANY  # High ranks leave no room for many rows.
    sizes = Sizes(
        MATRICES=constant(matrices), ADAPTERS=constant(count), RANK=constant(rank), SPLITS=constant(tiling.splits)
    )
    shrunk = x.new_empty(rows, matrices, tiling.splits, rank, dtype=torch.float32)
    row_tiles = cdiv(rows, tiling.rows)
    launch(
        shrink, grid=(matrices * tiling.splits, count, row_tiles),
        x=x, down=low_rank.down, adapters=adapters, shrunk=shrunk, rows=rows, sizes=sizes,
        INPUTS=inputs, ROWS=tiling.rows, DEPTH=max(16, tiling.down_bytes // (rank * x.itemsize)),
        EARLY=lets_next_kernel_read_early(x, layer),
    )  # fmt: skip
    result = y.new_empty(rows, outputs // 2) if halves(activation) == 2 else y
    tile_outputs = tiling.outputs if rank <= 128 else 32
    launch(
        expand, grid=(cdiv(outputs, tile_outputs), row_tiles),
        y=y, shrunk=shrunk, up=low_rank.up, matrices=low_rank.matrices, adapters=adapters, rows=rows,
        result=result_in(result, activation=activation), sizes=sizes,
        ROWS=tiling.rows, OUTPUTS=tile_outputs, TOGETHER=max(1, tiling.ranks // rank),
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["rows"])
def shrink(
    x, down, adapters, shrunk, rows, sizes,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiplies one adapter's rows in a tile by one split of one matrix of `down`.

    If EARLY, `x` is ready while the layer's own product still runs, so only the store waits for that.
    """
    SPLIT_INPUTS: tl.constexpr = (INPUTS + sizes.SPLITS * DEPTH - 1) // (sizes.SPLITS * DEPTH) * DEPTH
    matrix = tl.program_id(0) // sizes.SPLITS
    split = tl.program_id(0) % sizes.SPLITS
    adapter = tl.program_id(1)
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    rank = tl.arange(0, sizes.RANK)
    own = tl.load(adapters + row, row < rows, -1) == adapter
    wanted = tl.max(own.to(tl.int32)) > 0
    inputs = split * SPLIT_INPUTS + tl.arange(0, DEPTH)[None, :]
    x += row.to(tl.int64) * INPUTS + inputs
    down += ((matrix * sizes.ADAPTERS + adapter) * sizes.RANK + rank[:, None]).to(tl.int64) * INPUTS + inputs
    weights = tl.load(down, wanted & (inputs < INPUTS), 0.0)
    if not EARLY:
        await_inputs(OVERLAP)
    sums = tl.zeros([ROWS, sizes.RANK], tl.float32)
    if wanted:
        values = tl.load(x, own & (inputs < INPUTS), 0.0, cache_modifier=".cg")  # This reads past the L1 cache.
        sums = tl.dot(values, weights.T, input_precision="ieee")
        for done in range(DEPTH, SPLIT_INPUTS, DEPTH):
            inside = done + inputs < INPUTS
            values = tl.load(x + done, own & inside, 0.0, cache_modifier=".cg")
            sums = tl.dot(values, tl.load(down + done, inside, 0.0).T, sums, input_precision="ieee")
    if EARLY:
        await_inputs(OVERLAP)
    tl.store(_shrunk_at(shrunk, row, matrix, split, sizes) + rank[None, :], sums, own)


@triton.jit(do_not_specialize=["rows"])
def expand(
    y, shrunk, up, matrices, adapters, rows, result, sizes,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, TOGETHER: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiplies the shrunk rows by `up`, TOGETHER adapters at a time, and adds that to a tile of `y`.

    For a gated activation, the tile's first half holds gates, and its second half holds what they gate.
    """
    HALVES: tl.constexpr = result.HALVES
    COLUMNS: tl.constexpr = OUTPUTS // HALVES
    first_column = tl.program_id(0) * COLUMNS
    place = tl.arange(0, OUTPUTS)
    column = first_column + place % COLUMNS
    output = column + place // COLUMNS * result.columns
    exists = column < result.columns
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    adapter = tl.load(adapters + row, row < rows, -1)
    matrix_of = tl.load(matrices + output, exists, 0)
    first = _next_adapter(adapter, 0, sizes)
    weights = _load_up(up, output, exists, first=first, sizes=sizes, TOGETHER=TOGETHER)
    first_matrix = tl.min(tl.where(exists, matrix_of, sizes.MATRICES))
    last_matrix = tl.max(matrix_of)
    await_inputs(OVERLAP)
    products = y + row.to(tl.int64) * HALVES * result.columns + output[None, :]
    base = tl.load(products, (row < rows) & exists[None, :], 0.0)
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    while first < sizes.ADAPTERS:
        own = (adapter - first)[:, :, None] == tl.arange(0, TOGETHER)[None, :, None]
        for matrix in tl.range(first_matrix, last_matrix + 1, num_stages=1):
            values = _load_shrunk(shrunk, row, adapter >= 0, matrix, sizes).to(weights.dtype)
            # Each row's values go under the ranks of its own adapter, and zeros go under those of the others.
            spread = tl.where(own, values[:, None, :], 0.0).reshape(ROWS, TOGETHER * sizes.RANK)
            own_weights = tl.where(matrix_of[:, None] == matrix, weights, 0.0) if sizes.MATRICES > 1 else weights
            sums = tl.dot(spread, own_weights.T, sums, input_precision="ieee")
        first = _next_adapter(adapter, first + TOGETHER, sizes)
        if first < sizes.ADAPTERS:
            weights = _load_up(up, output, exists, first=first, sizes=sizes, TOGETHER=TOGETHER)
    store_tile(base + sums, result, row, row < rows, first_column, None)


@triton.jit
def _next_adapter(adapter, least, sizes):
    """Returns the first adapter from `least` on that some row has. If there is none, it returns ADAPTERS."""
    return tl.min(tl.where(adapter >= least, adapter, sizes.ADAPTERS))


@triton.jit
def _load_up(up, output, exists, first, sizes, TOGETHER: tl.constexpr):
    """Reads the ranks of TOGETHER adapters from `first` on, as [output, rank]."""
    WIDTH: tl.constexpr = sizes.ADAPTERS * sizes.RANK
    ranks = first * sizes.RANK + tl.arange(0, TOGETHER * sizes.RANK)[None, :]
    return tl.load(up + output[:, None].to(tl.int64) * WIDTH + ranks, exists[:, None] & (ranks < WIDTH), 0.0)


@triton.jit
def _load_shrunk(shrunk, row, live, matrix, sizes):
    """Reads what `shrink` has left for one matrix, and adds up its splits."""
    sums = tl.zeros([row.shape[0], sizes.RANK], tl.float32)
    rank = tl.arange(0, sizes.RANK)[None, :]
    for split in tl.static_range(sizes.SPLITS):
        sums += tl.load(_shrunk_at(shrunk, row, matrix, split, sizes) + rank, live, 0.0)
    return sums


@triton.jit
def _shrunk_at(shrunk, row, matrix, split, sizes):
    return shrunk + ((row * sizes.MATRICES + matrix) * sizes.SPLITS + split) * sizes.RANK
