"""Chooses and launches the kernels for a mixture of experts. Buffers' sizes depend only on the number of rows.

The tilings are the fastest found on an H100 for Qwen3-30B-A3B. Up to a few hundred rows they read at 3.1 TB/s.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from ..records import Experts, Norm
from ..weight import Weight
from .expert_products import combine, grouped, one_row_down, one_row_up
from .launch import architecture, launch
from .linear import Tiling, describe_weight, multiply_one_row, result_in, suits_tma
from .pointwise import normalize
from .products import Result
from .routing import Choices, Groups, Routing, group, route, score
from .weight import matrix_of

ONE_ROW_ROUTER = Tiling(rows=1, outputs=1, depth=2048, warps=4)
ONE_ROW_UP = Tiling(rows=1, outputs=4, depth=1024, warps=1)
ONE_ROW_DOWN = Tiling(rows=1, outputs=2, depth=2048, warps=2)  # the chosen experts share this depth
COMBINED = 512  # columns for each program


def mix(x: Tensor, experts: Experts[Weight], *, norm: Norm, slots: Tensor | None, add_to: Tensor | None) -> Tensor:
    y = torch.empty_like(x) if add_to is None else add_to
    if len(x) == 1:
        _mix_one_row(x, experts, norm, y, add_to)
    else:
        _mix_batch(x, experts, norm, slots, y, add_to)
    return y


def _mix_one_row(x: Tensor, experts: Experts[Weight], norm: Norm, y: Tensor, add_to: Tensor | None) -> None:
    (count, hidden), width, routing = experts.router.shape, experts.down.inputs, _routing(experts)
    logits, wide = x.new_empty(1, count, dtype=torch.float32), x.new_empty(routing.CHOSEN.value, width)
    multiply_one_row(
        x,
        Weight(experts.router),
        experts.router_norm or norm,
        result_in(logits, bias=experts.router_bias),
        ONE_ROW_ROUTER,
    )
    tiling = ONE_ROW_UP
    launch(
        one_row_up, grid=(cdiv(2 * width, tiling.outputs), len(wide)), num_warps=tiling.warps,
        x=x, logits=logits, weight=matrix_of(experts.up), gain=norm.gain, eps=norm.eps,
        result=result_in(wide, bias=experts.up_bias, activation=experts.activation), routing=routing,
        INPUTS=hidden, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip
    tiling = ONE_ROW_DOWN._replace(depth=ONE_ROW_DOWN.depth // routing.PADDED_CHOSEN.value)
    launch(
        one_row_down, grid=(cdiv(hidden, tiling.outputs),), num_warps=tiling.warps,
        wide=wide, logits=logits, weight=matrix_of(experts.down), bias=experts.down_bias,
        result=result_in(y, add_to=add_to), routing=routing,
        INPUTS=width, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip


def _mix_batch(
    x: Tensor, experts: Experts[Weight], norm: Norm, slots: Tensor | None, y: Tensor, add_to: Tensor | None
) -> None:
    given, x = x, normalize(x, norm)
    routed = normalize(given, experts.router_norm) if experts.router_norm else x
    (count, hidden), width, routing = experts.router.shape, experts.down.inputs, _routing(experts)
    pairs = len(x) * routing.CHOSEN.value
    tiling = _grouped_tiling(pairs / count, x.itemsize)
    if tiling.rows > 64 and (experts.up.group or experts.down.group):  # decoding takes registers too
        tiling = tiling._replace(outputs=128)
    choices, groups = _route(routed, experts, slots, routing, tiling.rows)
    wide, by_pair = x.new_empty(groups.pairs.numel(), width), x.new_empty(pairs, hidden)
    activated = result_in(wide, bias=experts.up_bias, activation=experts.activation)
    _multiply(x, experts.up, activated, groups, routing, tiling, up=True)
    _multiply(wide, experts.down, result_in(by_pair, bias=experts.down_bias), groups, routing, tiling, up=False)
    launch(
        combine, grid=(cdiv(hidden, COMBINED), len(x)), num_warps=2,
        by_pair=by_pair, choices=choices, result=result_in(y, add_to=add_to), routing=routing, COLUMNS=COMBINED,
    )  # fmt: skip


def _route(
    x: Tensor, experts: Experts[Weight], slots: Tensor | None, routing: Routing, tile_rows: int
) -> tuple[Choices, Groups]:
    (rows, hidden), count = x.shape, len(experts.router)
    tiling = _router_tiling(tile_rows, x.itemsize)
    run, pairs = tiling.rows, rows * routing.CHOSEN.value
    runs, tiles = cdiv(rows, run), pairs // tile_rows + min(count, pairs)  # each expert's last may be partly empty

    def integers(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.int32)

    logits, shares = x.new_empty(rows, count, dtype=torch.float32), x.new_empty(pairs, dtype=torch.float32)
    choices = Choices(experts=integers(pairs), shares=shares, counts=integers(runs * run, routing.PADDED_EXPERTS.value))
    groups = Groups(used=integers(1), experts=integers(tiles), sizes=integers(tiles), pairs=integers(tiles, tile_rows))
    launch(
        score, grid=(runs, cdiv(count, tiling.outputs)), num_warps=tiling.warps, num_stages=tiling.stages,
        x=x, router=experts.router, bias=experts.router_bias, logits=logits, rows=rows, routing=routing,
        INPUTS=hidden, ROWS=run, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip
    launch(
        route, grid=(runs,), num_warps=8,
        logits=logits, slots=slots, rows=rows, choices=choices, routing=routing, RUN=run,
    )  # fmt: skip
    launch(group, grid=(runs,), rows=rows, choices=choices, groups=groups, routing=routing, RUN=run, TILE=tile_rows)
    return choices, groups


def _multiply(
    x: Tensor, weight: Weight, result: Result, groups: Groups, routing: Routing, tiling: Tiling, *, up: bool
) -> None:
    outputs, inputs = weight.outputs, weight.inputs
    by_tma = tiling.rows >= 64 and weight.scales is None and suits_tma(weight.codes)  # no faster for smaller tiles
    launch(
        grouped, grid=(len(groups.experts) * cdiv(outputs, tiling.outputs),),
        num_warps=tiling.warps, num_stages=tiling.stages,
        descriptor=describe_weight(weight.codes, result, tiling) if by_tma else None,
        x=x, weight=matrix_of(weight), groups=groups, result=result, routing=routing, UP=up,
        INPUTS=inputs, ROWS=tiling.rows, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip


def _grouped_tiling(rows_each: float, itemsize: int) -> Tiling:
    """By the mean rows for each expert. While memory is the limit, nearly every expert's rows should fit one tile."""
    if itemsize == 4:
        return Tiling(rows=16, outputs=64, depth=32, warps=4, stages=2)
    if rows_each <= 8:
        return Tiling(rows=16, outputs=64, depth=128, warps=4, stages=4)
    if rows_each <= 24:
        return Tiling(rows=32, outputs=64, depth=128, warps=4, stages=4)
    if rows_each <= 64 or architecture() not in (0, 90):  # other GPUs lack the shared memory for the largest
        return Tiling(rows=64, outputs=128, depth=64, warps=4, stages=3)
    return Tiling(rows=128, outputs=256, depth=64, warps=8, stages=4)


def _router_tiling(tile_rows: int, itemsize: int) -> Tiling:
    """Its rows are also the length of a run."""
    if tile_rows <= 32:
        return Tiling(rows=16, outputs=16, depth=512 // itemsize, warps=4, stages=4)
    return Tiling(rows=64, outputs=64, depth=64, warps=4, stages=4)


def _routing(experts: Experts[Weight]) -> Routing:
    shared = 1 if experts.shared else 0
    return Routing(
        share_scales=experts.share_scales,
        EXPERTS=constexpr(len(experts.router)),
        PADDED_EXPERTS=constexpr(max(16, next_power_of_2(len(experts.router)))),
        CHOSEN=constexpr(experts.chosen + shared),
        PADDED_CHOSEN=constexpr(next_power_of_2(experts.chosen + shared)),
        RENORMALIZE=constexpr(experts.renormalize),
        SCALE=constexpr(experts.scale),
        SHARED=constexpr(shared),
    )
